"""Decides which requests hold KV cells, and how much of the waiting prompts a step reads."""

from collections.abc import Sequence

from worker.costs import CostCurve
from worker.kv import KvPool
from worker.slot import Slot

# A request starts only with room to grow by this much, so that it is not paused at once.
_HEADROOM_CELLS = 32

# Reading prompts may lengthen a step by this many plain steps. Readers feel it as a pause.
_PROMPT_STEPS = 4
# With no stream to disturb, only a cancel or a new request waits for the step to end.
_LONE_PROMPT_SECONDS = 1.0
# Matrix kernels work in tiles of rows, and a tile that is partly filled costs a whole one.
_ROW_TILE = 8
# On a CPU, attention is much faster from this many rows on. A step that disturbs no stream is
# stretched to whole such tiles, if one takes no longer than this.
_ATTENTION_TILE = 64
_STRETCHED_SECONDS = 2.5


def spare_cells(slots: Sequence[Slot], pool: KvPool) -> int:
    """The cells left once every running request has all of its present tokens in the pool."""
    return pool.free_cells - sum(slot.unread for slot in slots if slot.sequence)


def youngest_to_pause(slots: Sequence[Slot], pool: KvPool) -> Slot | None:
    """The request that must give up its cells for older ones to go on. `slots` are oldest first."""
    if spare_cells(slots, pool) >= 0:
        return None
    return next(slot for slot in reversed(slots) if slot.sequence)


def oldest_to_start(slots: Sequence[Slot], pool: KvPool) -> Slot | None:
    """The next request to get cells. None overtakes another, so a long one cannot starve."""
    slot = next((slot for slot in slots if slot.sequence is None), None)
    if slot is None:
        return None
    needed = len(slot.tokens) + min(slot.remaining, _HEADROOM_CELLS)
    return slot if needed <= spare_cells(slots, pool) else None


def pause_seconds(costs: CostCurve, streams: int) -> float:
    """How long a step may spend on reading, beside the work for `streams` running replies."""
    seconds = _PROMPT_STEPS * costs.seconds(max(streams, 1))
    return seconds if streams else max(seconds, _LONE_PROMPT_SECONDS)


def prompt_chunks(
    reading: Sequence[Slot], costs: CostCurve, streams: int, decode_rows: int
) -> dict[Slot, int]:
    """How many unread tokens of each request to add to a pass that has `decode_rows` already."""
    if not reading:
        return {}
    rows = costs.rows_within(costs.seconds(decode_rows) + pause_seconds(costs, streams))
    rows = max(rows, decode_rows + 1)
    is_stretched = not streams and costs.seconds(_ATTENTION_TILE) <= _STRETCHED_SECONDS
    tile = _ATTENTION_TILE if is_stretched else _ROW_TILE
    rows = min(rows + -rows % tile, costs.max_rows) - decode_rows
    if is_stretched and rows % tile == 0:
        # The odd rows go first, where there is least to attend to.
        rows -= -sum(slot.unread for slot in reading) % tile
    chunks = {}
    for slot in reading:
        if rows > 0:
            chunks[slot] = min(slot.unread, rows)
            rows -= chunks[slot]
    return chunks
