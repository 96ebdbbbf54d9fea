"""Tracks the cells of sliding-window layers, where those have a smaller pool than the others.

A sequence has windowed cells only for its last positions. Those that have left its window stay
until their room is needed, since they let it be rolled back, or shared, further from its end.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from worker.backend.protocol import Memory, rollback_margin
from worker.kv.ref_counts import RefCounts

# Trimming drops at least this many cells at a time, so that most passes trim nothing.
_MIN_TRIMMED_CELLS = 32


@dataclass
class _Window:
    start: int = 0  # the position of its first cell
    cell_ids: list[int] = field(default_factory=list)


class WindowPool:
    """Sequences are named by their ids. `KvPool` makes the changes that affect all layers."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._size, self._capacity = memory.limits.window, memory.limits.window_cells
        self._windows = defaultdict[int, _Window](_Window)
        self._used = RefCounts()

    @property
    def empty_cells(self) -> int:
        return self._capacity - len(self._used)

    def count(self, sequence: int) -> int:
        return len(self._windows[sequence].cell_ids)

    def shortest_prefix(self, sequence: int) -> int:
        """The shortest length whose window the sequence has. It is above its length if none."""
        start = self._windows[sequence].start
        return start + self._size - 1 if start else 0

    def extend(self, sequence: int, cells: Sequence[int]) -> None:
        self._windows[sequence].cell_ids += cells
        self._used.add(cells)

    def replace(self, sequence: int, end: int, cells: Sequence[int]) -> None:
        """Records that a sequence has only these cells, which end at position `end`."""
        self._used.drop(self._windows[sequence].cell_ids)
        self._windows[sequence] = _Window(end - len(cells))
        self.extend(sequence, cells)

    def share(self, source: int, target: int, length: int) -> None:
        window = self._windows[source]
        self.replace(target, length, window.cell_ids[: max(length - window.start, 0)])

    def truncate(self, sequence: int, length: int) -> None:
        window = self._windows[sequence]
        window.start = min(window.start, length)
        self._used.drop(window.cell_ids[length - window.start :])
        del window.cell_ids[length - window.start :]

    def drop_oldest(self, sequence: int, count: int) -> None:
        window = self._windows[sequence]
        window.start += count
        self._memory.drop_window(sequence, window.start)
        self._used.drop(window.cell_ids[:count])
        del window.cell_ids[:count]

    def trim(self, cells: int) -> bool:
        """Drops cells that have left their windows, from the sequences that have the most, until
        `cells` are empty. Returns whether they are."""
        while (lacking := cells - self.empty_cells) > 0:
            longest = max(self._windows, key=self.count)
            if (surplus := self._surplus(longest)) <= 0:
                return False
            self.drop_oldest(longest, min(surplus, max(lacking, _MIN_TRIMMED_CELLS)))
        return True

    def trim_all(self) -> None:
        """Drops cells that have left their windows, whether or not their room is needed."""
        for sequence in self._windows:
            if (surplus := self._surplus(sequence)) >= _MIN_TRIMMED_CELLS:
                self.drop_oldest(sequence, surplus)

    def _surplus(self, sequence: int) -> int:
        return self.count(sequence) - self._size - rollback_margin(self._size)
