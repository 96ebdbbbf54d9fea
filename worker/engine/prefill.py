"""Sizes the batch of a step that prefills, by how long its pass would take."""

from collections.abc import Sequence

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


def size_with_decodes(context: int, decode_contexts: Sequence[int], pool: KvPool) -> int:
    """Returns the batch size for a prompt of which `context` tokens are prefilled, with the
    decoding slots' tokens and drafts included."""
    costs = pool.prefill_costs
    plain = pool.costs.plain_step_seconds(decode_contexts)
    plain += context * max(pool.costs.per_decode_cell, _LONE_TOKEN_FACTOR * costs.per_attended_cell)
    size = costs.tokens_within(_STEPS_WITH_DECODES * plain, context)
    size = max(size + _TILE // 2, len(decode_contexts) + _TILE) // _TILE * _TILE
    return min(size, costs.max_batch_size)


def size_alone(context: int, tokens_left: int, pool: KvPool) -> int:
    """Returns the batch size for such a prompt while no request decodes."""
    costs = pool.prefill_costs
    size = costs.tokens_within(max(_STEPS_ALONE * costs.seconds(1), _SECONDS_ALONE), context)
    may_grow = pool.costs.seconds(_EFFICIENT_SIZE) <= _LONGEST_SECONDS
    size = min(max(size, _EFFICIENT_SIZE if may_grow else 2 * _TILE), costs.max_batch_size)
    # A prompt's chunks are equal, since a short last one would cost a whole load of the weights.
    tokens = max(tokens_left, size)
    largest = max(costs.tokens_within(_LONGEST_SECONDS, context), size)
    chunks = max(tokens // size, -(-tokens // largest))
    return -(-tokens // chunks)
