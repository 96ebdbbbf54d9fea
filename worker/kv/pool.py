"""Tracks one model's KV pool: which sequences exist, and the reference-counted cells they hold.

Sequences share only prefixes, so reference counts never rise along a sequence, and can be bisected.
"""

import copy
from bisect import bisect_left
from collections.abc import Callable, Sequence

from worker.backend.protocol import CELL_STEP, Logits, Model, SequenceState, Span
from worker.costs.curve import Clock, CostCurve, DeviceCosts
from worker.costs.load import Load, Streak, attention_slices
from worker.kv.ref_counts import RefCounts
from worker.kv.runs import CellRuns
from worker.kv.sequence import Feed, KvSequence
from worker.kv.tiles import Positions, TileId
from worker.kv.token_lists import common_length
from worker.kv.windows import WindowPool


class KvPool:
    """Runs every pass and every change to the KV cache, so cell counts and costs cannot drift."""

    def __init__(self, model: Model, costs: CostCurve, clock: Clock) -> None:
        self.model = model
        self.limits = model.memory.limits
        self.costs = costs
        if self.limits.max_rollback is not None:
            costs.learn_states(self.limits.max_rollback)
        # Prefill computes few logits and runs other kernels, so it gets a cost curve of its own.
        self.prefill_costs = copy.deepcopy(costs)
        self.clock = clock
        self.pass_seconds = 0.0  # of all passes so far
        self._memory = model.memory
        self._free_ids = list(reversed(range(self.limits.sequences)))
        self._sequences: set[KvSequence] = set()
        self._used, self._pinned = RefCounts(), RefCounts()
        self._next_cell = 0
        self._has_short_tiles = False  # true once a tile has taken fewer positions than cells
        self._streak = Streak()
        self.idle_seconds = 0.0  # lost to idle cells, since a pass last had none
        self.windows = WindowPool(model.memory) if self.limits.window_cells else None
        self.device_costs = costs.device or DeviceCosts()
        self._runs = CellRuns() if self.device_costs.per_copied_run else None
        if self.limits.window:
            self._memory.keep_windows()

    @property
    def free_cells(self) -> int:
        """Cells that no request has pinned: the empty ones, and those that eviction could empty."""
        return self.model.cells - len(self._pinned)

    @property
    def empty_cells(self) -> int:
        return self.model.cells - len(self._used)

    @property
    def dense_cells(self) -> int:
        """The cells that every token of a pass attends to, or 0 if it attends only to its own."""
        return self._memory.dense_cells()

    @property
    def idle_cells(self) -> int:
        """Those of the dense cells that no request holds: cached ones, and holes."""
        needed = len(self._pinned)
        if self.windows:
            running = [each.id for each in self._sequences if each.is_pinned]
            windowed = min(sum(map(self.windows.count, running)), needed)
            needed += round(self.limits.window_share * (windowed - needed))
        return max(self.dense_cells - needed, 0)

    @property
    def free_ids(self) -> int:
        return len(self._free_ids)

    def open(self) -> KvSequence:
        self._sequences.add(sequence := KvSequence(self._free_ids.pop()))
        return sequence

    def run(self, feeds: Sequence[Feed]) -> list[Logits]:
        """Runs the feeds as one batch. Returns each one's logits, valid until the next pass."""
        spans = [Span(f.sequence.id, f.sequence.end, f.tokens, f.outputs) for f in feeds]
        load = Load.of(spans)
        if self.limits.max_rollback is not None:
            load = load.with_states(spans, self.limits.max_rollback)
        if self.windows:
            self.windows.trim(load.batch_size)
            if self.dense_cells:  # so cells that have left their windows would slow every pass
                self.windows.trim_all()
        if dense := self.dense_cells:
            load = load._replace(context=dense, attended=dense * load.batch_size, foreign=0)
        start = self.clock()
        logits = self.model.decode(spans)
        seconds = self.clock() - start
        self.pass_seconds += seconds
        shape = load.batch_size, len(logits), self.costs.device and attention_slices(spans)
        costs = self.costs if all(feed.outputs for feed in feeds) else self.prefill_costs
        costs.observe(load._replace(repeats=self._streak.add(shape)), seconds)
        self.costs.dense_cells = self.prefill_costs.dense_cells = dense
        if dense:
            self._count_idle(costs, load.batch_size)
        by_feed, row = [], 0
        for feed in feeds:
            self._add_computed(feed.sequence, feed.tokens, len(feeds) > 1)
            by_feed.append(logits[row : row + feed.outputs])
            row += feed.outputs
        return by_feed

    def run_tile(
        self, sequence: KvSequence, tokens: list[TileId], decode: Callable[[Span], None]
    ) -> None:
        """Appends cells of an image's tile, which `decode` computes in a pass of their own."""
        if self.windows:
            self.windows.trim(len(tokens))
        decode(Span(sequence.id, sequence.end, tokens, 0))
        self._streak = Streak()
        self._add_computed(sequence, tokens, False)
        self._has_short_tiles |= tokens[0].tile.positions != tokens[0].tile.cells
        self._map_positions(sequence)

    def checkpoint(self, sequence: KvSequence) -> None:
        """Keeps a recurrent state as it is now, for the next `roll_back`."""
        self._memory.checkpoint(sequence.id)
        sequence.checkpoints.append(sequence.length)

    def roll_back(self, sequence: KvSequence, length: int) -> None:
        """Shortens a sequence. If it has lost the window before that length, it is emptied. If it
        has checkpoints, it returns to the last within that length, and they are all dropped."""
        if sequence.checkpoints:
            if length < sequence.length:
                sequence.replay_end = length
                length = max((each for each in sequence.checkpoints if each <= length), default=0)
            self.truncate(sequence, length)
            self._memory.drop_checkpoints(sequence.id)
            sequence.checkpoints.clear()
        elif length < sequence.length:
            if self.windows and length < self.windows.shortest_prefix(sequence.id):
                length = 0
            self.truncate(sequence, length)
            sequence.rolled_back_to = length

    def truncate(self, sequence: KvSequence, length: int) -> None:
        """Shortens a sequence, whether or not it can be continued from there."""
        if length < sequence.length:
            self._memory.truncate(sequence.id, sequence.position(length))
            self._drop(sequence, slice(length, None))
            if sequence.positions:
                sequence.positions.truncate(length)
            if self.windows:
                self.windows.truncate(sequence.id, length)

    def release(self, sequence: KvSequence) -> None:
        self.roll_back(sequence, 0)
        self._sequences.remove(sequence)
        self._free_ids.append(sequence.id)

    def pin(self, sequence: KvSequence, is_pinned: bool) -> None:
        if is_pinned != sequence.is_pinned:
            sequence.is_pinned, sequence.replay_end = is_pinned, 0
            (self._pinned.add if is_pinned else self._pinned.drop)(sequence.cell_ids)

    def fork(self, source: KvSequence, length: int) -> KvSequence:
        """Opens a sequence that shares the first `length` cells of `source`, with no copy."""
        sequence = self.open()
        self._memory.share(source.id, sequence.id, 0, source.position(length))
        self._extend(sequence, source.tokens[:length], source.cell_ids[:length])
        self._map_positions(sequence)
        if self.windows:
            self.windows.share(source.id, sequence.id, length)
        return sequence

    def sync_to(self, sequence: KvSequence, source: KvSequence, length: int) -> None:
        """Turns `sequence` into a fork of `source`, replacing only the cells that differ."""
        assert not self.windows
        start = min(common_length(sequence.cell_ids, source.cell_ids), length)
        self.roll_back(sequence, start)
        if start < length:
            self._memory.share(source.id, sequence.id, start, length)
            self._extend(sequence, source.tokens[start:length], source.cell_ids[start:length])

    def share_prefix(self, sequence: KvSequence, source: KvSequence, length: int) -> None:
        """Replaces a sequence's first cells with those of `source`, which has the same tokens."""
        self._memory.drop_before(sequence.id, sequence.position(length))
        self._memory.share(source.id, sequence.id, 0, sequence.position(length))
        for counts in self._ref_counts(sequence):
            counts.drop(sequence.cell_ids[:length])
            counts.add(source.cell_ids[:length])
        self._free_runs(sequence, slice(length))
        sequence.cell_ids[:length] = source.cell_ids[:length]
        if self.windows:
            self.windows.share(source.id, sequence.id, length)

    def drop_front(self, parked: KvSequence, count: int) -> None:
        """Drops a sequence's first cells. What remains is a parked tail, which no pass may use."""
        parked.start += count
        self._memory.drop_before(parked.id, parked.start)
        self._drop(parked, slice(count))

    def splice(self, sequence: KvSequence, parked: KvSequence, count: int) -> None:
        """Moves the first cells of a parked tail to the end of a sequence."""
        assert not self.shared_length(parked)
        end = sequence.length
        if parked.start != end:
            self._memory.shift(parked.id, end - parked.start)
            parked.start = end
        self._memory.share(parked.id, sequence.id, end, end + count)
        self._extend(sequence, parked.tokens[:count], parked.cell_ids[:count])
        self.drop_front(parked, count)

    def restore(self, state: SequenceState, tokens: list[int]) -> KvSequence:
        sequence = self.open()
        self._memory.restore(sequence.id, state)
        self._extend(sequence, tokens, cells := self._new_cells(len(tokens)))
        self._map_positions(sequence)
        if self._runs:
            self._runs.add(cells, is_interleaved=False)
        if self.windows:  # a sequence is saved apart from its window
            self.windows.replace(sequence.id, len(tokens), [])
        return sequence

    def drop_window(self, sequence: KvSequence) -> None:
        """Frees a sequence's windowed cells. No pass may use it until `restore_window`."""
        assert self.windows
        self.windows.replace(sequence.id, sequence.length, [])
        self._memory.drop_window(sequence.id, sequence.length)

    def restore_window(
        self, sequence: KvSequence, state: SequenceState, shortest_prefix: int, end: int
    ) -> None:
        """Gives a sequence a saved window, which serves the lengths from `shortest_prefix` to
        `end`. The sequence's length is among those."""
        assert self.windows
        self._memory.restore(sequence.id, state, is_partial=True)
        start = shortest_prefix and shortest_prefix - self.limits.window + 1
        self.windows.replace(sequence.id, end, self._new_cells(end - start))
        self._memory.truncate(sequence.id, sequence.length)
        self.windows.truncate(sequence.id, sequence.length)

    def compact(self, sequences: list[KvSequence]) -> None:
        """Moves all sequences to the lowest cells, through host memory. Shared cells stay shared.
        It does nothing if others are open, or if a state that cannot be split is shared."""
        memory, limits = self._memory, self.limits
        if set(sequences) != self._sequences:
            return
        # Each sequence is saved without the cells that it shares with an earlier one, its parent.
        parents = [_parent(each, sequences[:at]) for at, each in enumerate(sequences)]
        if (limits.window or limits.is_recurrent) and any(shared for _, shared in parents):
            return
        pairs = zip(sequences, parents, strict=True)
        states = {sequence: self._take_out(sequence, shared) for sequence, (_, shared) in pairs}
        memory.clear(zeroes=False)  # which makes llama.cpp fill the pool from its start
        if self._runs:
            self._runs.clear()
        for sequence, (parent, shared) in zip(sequences, parents, strict=True):
            if (state := states.pop(sequence)) is not None:
                memory.restore(sequence.id, state)
            if shared:
                memory.share(parent.id, sequence.id, 0, sequence.position(shared))
            if self.windows:
                window = self._new_cells(min(self.windows.count(sequence.id), limits.window))
                self.windows.replace(sequence.id, sequence.length, window)

    def scatter_seconds(self, sequence: KvSequence, *, is_partial: bool = False) -> float:
        """How much longer a sequence takes to save than if its cells were adjacent."""
        if not self._runs:
            return 0.0
        cells = sequence.cell_ids[-self.limits.window :] if is_partial else sequence.cell_ids
        return self._runs.count(cells) * self.device_costs.per_copied_run

    def shortest_prefix(self, sequence: KvSequence, *, if_saved: bool = False) -> int:
        """The shortest length that a sequence can be rolled back to and continued from. That is 0
        with full attention, and the whole length for a recurrent state. With a sliding window,
        the window before that length must still be in the cache."""
        length, window = sequence.length, self.limits.window
        if self.limits.is_recurrent:
            return length
        if self.windows:
            saved = length - 1 if if_saved and length > window else 0
            return max(self.windows.shortest_prefix(sequence.id), saved)
        oldest = self._memory.min_position(sequence.id) if window else 0
        if if_saved and length > window > 0:  # llama.cpp saves no more than the window
            oldest = max(oldest, length - window)
        if oldest < 0:  # no position is left in all layers
            return length
        return min(oldest + window - 1, length) if oldest else 0

    def shared_length(self, sequence: KvSequence) -> int:
        """The length of the prefix whose cells another sequence holds too."""
        return bisect_left(sequence.cell_ids, True, key=lambda cell: self._used[cell] == 1)

    def pinned_length(self, sequence: KvSequence) -> int:
        """The length of the prefix whose cells some request holds."""
        return bisect_left(sequence.cell_ids, True, key=lambda cell: cell not in self._pinned)

    def _take_out(self, sequence: KvSequence, shared: int) -> SequenceState | None:
        """Empties a sequence in llama.cpp. Returns its cells from `shared` on, if it has any."""
        if shared:
            self._memory.drop_before(sequence.id, sequence.position(shared))
        state = self._memory.save(sequence.id) if shared < sequence.length else None
        self._memory.truncate(sequence.id, 0)
        return state

    def _count_idle(self, costs: CostCurve, batch_size: int) -> None:
        if (idle := self.idle_cells - batch_size) > CELL_STEP:
            each = costs.per_context_cell + batch_size * costs.per_attended_cell
            self.idle_seconds += idle * each
        else:
            self.idle_seconds = 0.0

    def _add_computed(self, sequence: KvSequence, tokens: Sequence[int], is_mixed: bool) -> None:
        self._extend(sequence, tokens, cells := self._new_cells(len(tokens)))
        if self.windows:
            self.windows.extend(sequence.id, cells)
        if self._runs:
            self._runs.add(cells, is_interleaved=is_mixed)

    def _map_positions(self, sequence: KvSequence) -> None:
        if self._has_short_tiles:
            sequence.positions = Positions(sequence.tokens)

    def _new_cells(self, count: int) -> range:
        self._next_cell += count
        return range(self._next_cell - count, self._next_cell)

    def _ref_counts(self, sequence: KvSequence) -> tuple[RefCounts, ...]:
        return (self._used, self._pinned) if sequence.is_pinned else (self._used,)

    def _extend(self, sequence: KvSequence, tokens: Sequence[int], cells: Sequence[int]) -> None:
        sequence.tokens += tokens
        sequence.cell_ids += cells
        for counts in self._ref_counts(sequence):
            counts.add(cells)

    def _drop(self, sequence: KvSequence, part: slice) -> None:
        for counts in self._ref_counts(sequence):
            counts.drop(sequence.cell_ids[part])
        self._free_runs(sequence, part)
        del sequence.tokens[part], sequence.cell_ids[part]

    def _free_runs(self, sequence: KvSequence, part: slice) -> None:
        if self._runs:
            self._runs.free(cell for cell in sequence.cell_ids[part] if cell not in self._used)


def _parent(sequence: KvSequence, others: list[KvSequence]) -> tuple[KvSequence, int]:
    """Returns the one of `others` that shares the most cells with a sequence, and how many."""
    shares = ((other, common_length(other.cell_ids, sequence.cell_ids)) for other in others)
    return max(shares, key=lambda share: share[1], default=(sequence, 0))
