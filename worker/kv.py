"""Keeps the accounts of one model's KV pool: which sequences exist, and the cells they hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from worker.costs import Clock, CostCurve, Load
from worker.model import Logits, Model, Span


@dataclass(eq=False)
class KvSequence:
    id: int
    length: int = 0


class Feed(NamedTuple):
    """Tokens to append to a sequence, of which the last `outputs` need logits."""

    sequence: KvSequence
    tokens: Sequence[int]
    outputs: int


class KvPool:
    """Every pass and every change to the model's memory goes through here, so neither the
    accounts nor the cost curve can drift."""

    def __init__(self, model: Model, sequence_count: int, costs: CostCurve, clock: Clock) -> None:
        self.model = model
        self.costs = costs
        self.clock = clock
        self.free_cells = model.cells
        self._free_ids = list(reversed(range(sequence_count)))
        self._last_shape = 0, 0

    def open(self) -> KvSequence:
        return KvSequence(self._free_ids.pop())

    def run(self, feeds: Sequence[Feed]) -> list[Logits]:
        """One pass over all feeds. Returns each one's logits, valid until the next pass."""
        spans = [Span(f.sequence.id, f.sequence.length, f.tokens, f.outputs) for f in feeds]
        start = self.clock()
        logits = self.model.decode(spans)
        seconds = self.clock() - start
        load = Load.of(spans)
        shape = load.rows, len(logits)
        if all(feed.outputs for feed in feeds):  # the curve is not about chunks of a prompt
            self.costs.observe(load._replace(repeats_shape=shape == self._last_shape), seconds)
        self._last_shape = shape
        by_feed, row = [], 0
        for feed in feeds:
            feed.sequence.length += len(feed.tokens)
            self.free_cells -= len(feed.tokens)
            by_feed.append(logits[row : row + feed.outputs])
            row += feed.outputs
        return by_feed

    def roll_back(self, sequence: KvSequence, length: int) -> None:
        if length < sequence.length:
            self.model.truncate(sequence.id, length)
            self.free_cells += sequence.length - length
            sequence.length = length

    def release(self, sequence: KvSequence) -> None:
        self.roll_back(sequence, 0)
        self._free_ids.append(sequence.id)
