"""Estimates how scattered a sequence's cells are, for devices where that slows a copy.

llama.cpp copies each run of adjacent cells apart, in every layer, and over RPC each is a round
trip. Sequences that are decoded together take cells in turn, so they get a run for every pass.
"""

from collections.abc import Iterable, Sequence


class CellRuns:
    def __init__(self) -> None:
        self._starts: set[int] = set()  # the cells that do not follow their sequence's last one
        self._holes = 0  # left by freed runs; llama.cpp fills them first

    def add(self, cells: Sequence[int], *, is_interleaved: bool) -> None:
        """Records new cells. A hole is taken to have room for only one."""
        filled = min(len(cells), self._holes)
        self._holes -= filled
        self._starts.update(cells[: filled + is_interleaved])

    def free(self, cells: Iterable[int]) -> None:
        freed = self._starts.intersection(cells)
        self._starts -= freed
        self._holes = min(self._holes + len(freed), len(self._starts))  # adjacent holes join

    def clear(self) -> None:
        self._starts, self._holes = set(), 0

    def count(self, cells: Iterable[int]) -> int:
        return len(self._starts.intersection(cells))
