"""Decides how much of which waiting prompts a step reads."""

from collections.abc import Collection, Sequence

from worker.costs.curve import CostCurve
from worker.kv.pool import KvPool
from worker.slots.slot import Slot

# A step that reads prompts beside running streams takes as long as this many plain steps at the
# prompt's context. Their readers feel it as a pause.
_PROMPT_STEPS = 5
# Rows of a chunk share the reading of each cell, so a lone row pays at least this many times what
# they do. That stands in for a worker that has yet to decode after a long text.
_LONE_ROW_FACTOR = 3
_PAUSE_STEPS = 4  # for the draft model's reading, and for a prompt that is read alone
# With no stream to disturb, only a cancel or a new request waits for the step to end. A step is
# one to two times as long as this.
_LONE_PROMPT_SECONDS = 0.5
# Matrix kernels work in tiles of rows, and a tile that is partly filled may cost a whole one.
_ROW_TILE = 4
# Below this many rows, prefill on a CPU is markedly slower. A step that disturbs no stream is
# stretched to them, if they take no longer than this.
_EFFICIENT_ROWS = 64
_STRETCHED_SECONDS = 2.5
# Short prompts go first, but the oldest gets a step after so many with no row.
_MOST_STEPS_PASSED_OVER = 3


def pause_seconds(costs: CostCurve, streams: int) -> float:
    """How long a step may spend on reading, beside the work for `streams` running replies."""
    return _PAUSE_STEPS * costs.seconds(streams)


def in_reading_order(slots: Collection[Slot]) -> list[Slot]:
    """Those with a prompt to read, of all slots, oldest first. One that others wait for is as
    urgent as they are."""
    reading = [slot for slot in slots if slot.sequence and not slot.is_decoding]
    if not reading:
        return []
    ranks = {slot: (slot.job.is_background, slot.lacking) for slot in reading}
    for slot in slots:
        if (leader := slot.leader) and leader in ranks:
            rank = slot.job.is_background, len(slot.tokens) - leader.cells
            ranks[leader] = min(ranks[leader], rank)
    starved = [s for s in reading[:1] if s.steps_passed_over >= _MOST_STEPS_PASSED_OVER]
    return starved + sorted(reading[len(starved) :], key=ranks.__getitem__)


def step_rows(reading: Sequence[Slot], decoding: Sequence[Slot], pool: KvPool) -> int:
    """The rows of a pass that reads prompts, those of the streams and their drafts included."""
    costs, context = pool.prefill_costs, reading[0].cells
    if decoding:
        plain = pool.costs.plain_step_seconds([slot.cells for slot in decoding])
        plain += context * max(
            pool.costs.per_plain_cell, _LONE_ROW_FACTOR * costs.per_attended_cell
        )
        rows = costs.tokens_within(_PROMPT_STEPS * plain, context)
        rows = max(rows + _ROW_TILE // 2, len(decoding) + _ROW_TILE) // _ROW_TILE * _ROW_TILE
        return min(rows, costs.max_batch_size)
    rows = costs.tokens_within(max(pause_seconds(costs, 1), _LONE_PROMPT_SECONDS), context)
    is_stretched = pool.costs.seconds(_EFFICIENT_ROWS) <= _STRETCHED_SECONDS
    rows = min(max(rows, _EFFICIENT_ROWS if is_stretched else 2 * _ROW_TILE), costs.max_batch_size)
    # A prompt's chunks are equal, since a short last one would cost a whole read of the weights.
    readable = max(reading[0].readable, rows)
    most = max(costs.tokens_within(_STRETCHED_SECONDS, context), rows)
    chunks = max(readable // rows, -(-readable // most))
    return -(-readable // chunks)


def prompt_chunks(reading: Sequence[Slot], rows: int) -> dict[Slot, int]:
    """How many unread tokens of each request go into so many rows."""
    chunks = {}
    for slot in reading:
        if rows > 0:
            chunks[slot] = min(slot.readable, rows)
            rows -= chunks[slot]
    return chunks
