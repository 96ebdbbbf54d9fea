"""Plays back a trained head's recorded tokens, and moves the clock on by what its passes took."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from worker.backend.head import Block, HeadSpan, States
from worker.backend.protocol import Logits, Span
from worker.simulation.no_memory import NoMemory
from worker.simulation.playback import MAX_BATCH_SIZE, Playback, draft_token


class _NoCells(NoMemory):
    def length(self, sequence: int) -> int:
        return 0


class _HeadPlayback:
    name, max_batch_size, memory = "head", MAX_BATCH_SIZE, _NoCells()

    def __init__(
        self, target: Playback, max_length: int, run: Callable[[Sequence[Span]], None]
    ) -> None:
        """`run` lets the time of a pass go by."""
        self.max_length, self._target, self._run = max_length, target, run

    def tap(self, is_on: bool) -> None:
        pass

    def target_states(self, spans: Sequence[Span]) -> States:
        return _states(sum([len(span.tokens) for span in spans]))


class ChainPlayback(_HeadPlayback):
    def decode(self, spans: Sequence[HeadSpan]) -> tuple[Logits, States]:
        plain = _without_states(spans)
        self._run(plain)
        logits = self._target.logits(plain, draft_token)
        return logits, _states(len(logits))


class BlockPlayback(_HeadPlayback):
    def write(self, spans: Sequence[HeadSpan]) -> None:
        self._run(_without_states(spans))

    def rows(self, length: int) -> int:
        return 1 + length

    def draft(self, anchors: Sequence[HeadSpan], length: int) -> list[Block]:
        rows = self.rows(length)
        self._run([Span(each.sequence, each.position, [0] * rows, rows) for each in anchors])
        return [partial(self._next, anchor) for anchor in anchors]

    def _next(self, anchor: HeadSpan, drafted: Sequence[int]) -> tuple[Logits, None]:
        span = Span(anchor.sequence, anchor.position + len(drafted), anchor.tokens, 1)
        return self._target.logits([span], draft_token)[0], None


def _without_states(spans: Sequence[HeadSpan]) -> list[Span]:
    return [Span(each.sequence, each.position, each.tokens, each.outputs) for each in spans]


def _states(count: int) -> States:
    return np.zeros((count, 1), np.float32)
