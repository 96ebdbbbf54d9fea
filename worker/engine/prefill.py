"""Sizes the batch of a step that prefills, by how long its pass would take."""

from collections.abc import Sequence

from worker.costs.curve import CostCurve
from worker.kv.pool import KvPool

# Beside decoding slots, such a step takes as long as this many plain steps at the prompt's
# context. Their readers feel it as a pause.
_STEPS_WITH_DECODES = 5
# The tokens of a chunk share the load of each KV cell, so a lone token pays at least this many
# times as much for a cell. This stands in until the worker has decoded after a long context.
_LONE_TOKEN_FACTOR = 3
# With no slot decoding, only a cancel or a new request waits for the step to end. It then takes 1x
# to 2x this time, or this many plain steps if that is longer.
_SECONDS_ALONE, _STEPS_ALONE = 0.5, 4
# Matrix kernels work on tiles of tokens, and a tile that is partly filled may cost a whole one.
_TILE = 4
# Below this batch size, prefill on a CPU is markedly slower. A step with no slot decoding grows
# to it, if it then takes no longer than this.
_EFFICIENT_SIZE, _LONGEST_SECONDS = 64, 2.5
# A GPU's large pass may have a large fixed cost: copying the weights that are in host memory, or
# filling a pipeline of several GPUs. A chunk then grows until its tokens take this many times that
# cost, with slots decoding and without, if that makes prefill at least so much faster.
_WORK_WITH_DECODES, _WORK_ALONE, _MIN_SPEEDUP = 1, 3, 1.25


def size_with_decodes(
    context: int, waiting: int, decode_contexts: Sequence[int], pool: KvPool
) -> int:
    """Returns the batch size for a prompt of which `context` tokens are prefilled, with the
    decoding slots' tokens and drafts included. All prompts together have `waiting` tokens left."""
    costs = pool.prefill_costs
    plain = pool.costs.plain_step_seconds(decode_contexts)
    plain += context * max(pool.costs.per_decode_cell, _LONE_TOKEN_FACTOR * costs.per_attended_cell)
    size = costs.tokens_within(_STEPS_WITH_DECODES * plain, context)
    size = max(size + _TILE // 2, len(decode_contexts) + _TILE) // _TILE * _TILE
    size, tokens = min(size, costs.max_batch_size), waiting + len(decode_contexts)
    return _amortized_size(size, tokens, context, _WORK_WITH_DECODES, costs) or size


def size_alone(context: int, tokens_left: int, waiting: int, pool: KvPool) -> int:
    """Returns the batch size for such a prompt while no request decodes."""
    costs = pool.prefill_costs
    size = costs.tokens_within(max(_STEPS_ALONE * costs.seconds(1), _SECONDS_ALONE), context)
    may_grow = pool.costs.seconds(_EFFICIENT_SIZE) <= _LONGEST_SECONDS
    size = min(max(size, _EFFICIENT_SIZE if may_grow else 2 * _TILE), costs.max_batch_size)
    if amortized := _amortized_size(size, waiting, context, _WORK_ALONE, costs):
        return amortized
    # A prompt's chunks are equal, since a short last one would cost a whole load of the weights.
    largest = max(costs.tokens_within(_LONGEST_SECONDS, context), size)
    return _equal_chunk(max(tokens_left, size), size, largest)


def _amortized_size(size: int, tokens: int, context: int, work: int, costs: CostCurve) -> int:
    """Returns a batch size above `size` that spreads a large fixed cost, or 0 if none pays."""
    wanted = min(work * costs.device.break_even_size, costs.max_batch_size) if costs.device else 0
    if min(wanted, tokens) <= size:
        return 0
    chunk = _equal_chunk(tokens, min(wanted, tokens), costs.max_batch_size)
    speedup = costs.seconds(size, context) / size * chunk / costs.seconds(chunk, context)
    return chunk if speedup >= _MIN_SPEEDUP else 0


def _equal_chunk(tokens: int, least: int, most: int) -> int:
    """Returns the size of equal chunks that have `least` tokens or more, if `most` allows that."""
    chunks = max(tokens // least, -(-tokens // most))
    return -(-tokens // chunks)
