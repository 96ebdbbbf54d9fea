"""Times a head's passes at start-up. That takes a moment, so nothing is stored."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from common.errors import SetupError
from worker.backend.head import ChainHead, Head, HeadSpan, States
from worker.backend.protocol import Model, Span
from worker.costs.curve import Clock, CostCurve
from worker.costs.timing import MIN_ROUNDS, usual

_DRAFT_SIZES = 1, 2, 4, 8, 16, 64, 256  # in slots
_SHORT_BLOCKS = 1, 3, 7
_UPKEEP_SIZES = 1, 4, 16


class HeadCosts(NamedTuple):
    drafts: CostCurve  # by the rows of a pass, with a block's anchor
    upkeep: CostCurve  # by the cells that it writes for the target's tokens


def measure_head(target: Model, head: Head, clock: Clock, slots: int) -> HeadCosts:
    """Takes an empty target whose states are tapped, and leaves it empty."""
    first = [Span(sequence, 0, [0], 1) for sequence in range(slots)]
    try:
        target.decode(first)
        trial = _Trial(head, head.target_states(first)[:1], clock)
        counts = sorted({min(size, slots) for size in _DRAFT_SIZES})
        shapes = {count: (count, 1) for count in counts}  # by the rows of the pass
        if not isinstance(head, ChainHead):
            length = min(head.max_length, head.max_batch_size - 1)
            shapes = {head.rows(short): (1, short) for short in _SHORT_BLOCKS if short < length}
            shapes |= {n * head.rows(length): (n, length) for n in counts}
        drafts = {
            rows: trial.seconds(partial(trial.draft, *shape))
            for rows, shape in shapes.items()
            if rows <= trial.most
        }
        sizes = [size for size in _UPKEEP_SIZES if size <= trial.most and head.memory]
        upkeep = {size: trial.seconds(partial(trial.write, 1, size)) for size in sizes}
    finally:
        for span in first:
            target.memory.truncate(span.sequence, 0)
    return HeadCosts(CostCurve(drafts, trial.most), CostCurve(upkeep or {1: 0.0}, trial.most))


class _Trial:
    """Runs a head on one token of the target's, with the same state for every row."""

    def __init__(self, head: Head, state: States, clock: Clock) -> None:
        self._head, self._state, self._clock = head, state, clock
        self.most = head.max_batch_size

    def seconds(self, run: Callable[[], float]) -> float:
        samples = []
        for _ in range(MIN_ROUNDS + 1):  # the first pages the weights in, and does not count
            samples.append(run())
            if memory := self._head.memory:
                memory.truncate(0, 1)  # so a head that cannot take a token back fails now
                memory.clear(zeroes=False)
        return usual(samples[1:])

    def write(self, count: int, size: int) -> float:
        states, head = self._state.repeat(size, axis=0), self._head
        run = head.decode if isinstance(head, ChainHead) else head.write
        start = self._clock()
        run([HeadSpan(each, 0, [0] * size, states) for each in range(count)])
        return self._clock() - start

    def draft(self, count: int, length: int) -> float:
        head, anchors = self._head, [HeadSpan(n, 1, [0], self._state, 1) for n in range(count)]
        if isinstance(head, ChainHead):
            start = self._clock()
            logits = head.decode(anchors)[0][0]
        else:
            self.write(count, 1)
            start = self._clock()
            logits = head.draft(anchors, length)[0](())[0]
        seconds = self._clock() - start
        if not np.isfinite(logits.max()):
            raise SetupError("its logits are not numbers")
        return seconds
