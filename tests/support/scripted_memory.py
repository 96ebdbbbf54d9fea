"""A KV memory that works as llama.cpp's unified one does, and fails on any misuse."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from worker.backend.protocol import Limits


@dataclass(eq=False)
class Cell:
    token: int
    position: int
    holders: int = 0


class ScriptedMemory:
    def __init__(self, cells, ids=256):
        self.limits = Limits(ids)
        self.used = 0
        self.held = defaultdict(list)  # by sequence id, in the order of their positions
        self._capacity = cells
        self._moving = set()

    def tokens(self, sequence):
        return [cell.token for cell in self.held[sequence]]

    def run(self, spans):
        """Returns the sizes of the batch's micro-batches."""
        for span in spans:
            self.extend(span)
        return [sum(len(span.tokens) for span in spans)]

    def extend(self, span):
        cells = self.held[span.sequence]
        assert span.position == len(cells)
        assert not cells or cells[-1].position == len(cells) - 1, "the sequence has a hole"
        self._moving.clear()
        self._hold(span.sequence, [Cell(t, at) for at, t in enumerate(span.tokens, span.position)])

    def truncate(self, sequence, length):
        cells = self.held[sequence]
        while cells and cells[-1].position >= length:
            self._let_go(cells.pop())

    def clear(self, *, zeroes=True):
        assert not self.used, "a sequence was still open"

    def drop_before(self, sequence, position):
        cells = self.held[sequence]
        while cells and cells[0].position < position:
            self._let_go(cells.pop(0))

    def share(self, source, target, start, end):
        cells = [cell for cell in self.held[source] if start <= cell.position < end]
        assert len(cells) == end - start
        assert not any(start <= cell.position < end for cell in self.held[target])
        self._hold(target, cells)
        self.held[target].sort(key=lambda cell: cell.position)

    def shift(self, sequence, distance):
        for cell in self.held[sequence]:
            assert cell.holders == 1, "a shared cell was shifted"
            cell.position += distance
            self._moving.add(cell)

    def min_position(self, sequence):
        return self.held[sequence][0].position if self.held[sequence] else -1

    def dense_cells(self):
        return 0

    def state_size(self, sequence, *, is_partial=False):
        return 4 * len(self.held[sequence])

    def save(self, sequence, *, is_partial=False, spare=0):
        assert self._moving.isdisjoint(self.held[sequence]), "no pass has completed the shift"
        return np.pad(np.array(self.tokens(sequence), np.int32).view(np.uint8), (0, spare))

    def restore(self, sequence, state):
        assert not self.held[sequence]
        self._hold(sequence, [Cell(t, at) for at, t in enumerate(state.view(np.int32).tolist())])

    def _hold(self, sequence, cells):
        assert 0 <= sequence < self.limits.sequences
        for cell in cells:
            self.used += not cell.holders
            cell.holders += 1
        self.held[sequence] += cells
        assert self.used <= self._capacity

    def _let_go(self, cell):
        cell.holders -= 1
        self.used -= not cell.holders
