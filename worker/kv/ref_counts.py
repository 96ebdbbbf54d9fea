"""Counts how many sequences hold each KV cell."""

from collections.abc import Iterable


class RefCounts(dict[int, int]):
    """The count of each cell that is held. Its length is the number of such cells."""

    def add(self, cells: Iterable[int]) -> None:
        for cell in cells:
            self[cell] = self.get(cell, 0) + 1

    def drop(self, cells: Iterable[int]) -> None:
        for cell in cells:
            if (count := self.pop(cell)) > 1:
                self[cell] = count - 1
