"""Plays back a real model's recorded tokens, and moves a clock on by what its passes took."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from worker.backend.protocol import Logits, Span
from worker.simulation.no_memory import NoMemory
from worker.simulation.traces import Trace

MAX_BATCH_SIZE = 512
# Ids below this stand for no token: they name a trace, or hold a draft's spare probability.
RESERVED_IDS = 256
_RIVALS = 32

TokenAt = Callable[[Trace, int], tuple[int, float]]  # a reply's nth token, with a confidence


@dataclass
class SimulatedClock:
    now: float = 0.0

    def __call__(self) -> float:
        return self.now


def compact(traces: Sequence[Trace]) -> tuple[list[Trace], int]:
    """Returns the traces over a vocabulary of only their own tokens, and its size. Each prompt's
    first token is replaced by the trace's number."""
    ids: dict[int, int] = {}

    def new(token: int) -> int:
        return ids.setdefault(token, RESERVED_IDS + len(ids))

    renumbered = [
        Trace(
            [number, *map(new, trace.prompt[1:])],
            list(map(new, trace.reply)),
            [(new(token), confidence) for token, confidence in trace.drafted],
        )
        for number, trace in enumerate(traces[:RESERVED_IDS])
    ]
    return renumbered, RESERVED_IDS + len(ids)


class Playback:
    """A `Model` whose logits depend only on the position. After a wrong draft token, it gives the
    one recorded for the true text: that is rejected either way, and only its confidence counts."""

    cells, memory = 2**20, NoMemory()
    max_batch_size = max_outputs = MAX_BATCH_SIZE

    def __init__(
        self,
        traces: Sequence[Trace],
        vocabulary_size: int,
        token_at: TokenAt,
        seconds: Callable[[Sequence[Span]], float],
        clock: SimulatedClock,
    ) -> None:
        self.vocabulary_size = vocabulary_size
        self._traces = traces
        self._token_at = token_at
        self._seconds = seconds
        self._clock = clock
        self._trace_of: dict[int, Trace] = {}

    def decode(self, spans: Sequence[Span]) -> Logits:
        for span in spans:
            if span.position == 0:
                self._trace_of[span.sequence] = self._traces[span.tokens[0]]
        self._clock.now += self._seconds(spans)
        return self.logits(spans, self._token_at)

    def logits(self, spans: Sequence[Span], token_at: TokenAt) -> Logits:
        """Returns the spans' outputs, for this model's sequences. It takes no time."""
        picks = []
        for span in spans:
            trace = self._trace_of[span.sequence]
            last = span.position + len(span.tokens) - len(trace.prompt)
            positions = range(last - span.outputs + 1, last + 1)
            picks += [token_at(trace, min(max(n, 0), len(trace.reply) - 1)) for n in positions]
        logits = np.full((len(picks), self.vocabulary_size), -np.inf, np.float32)
        for row, (token, confidence) in zip(logits, picks, strict=True):
            confidence = max(confidence, 1 / _RIVALS)
            row[:_RIVALS] = math.log(max(1 - confidence, 1e-9) / _RIVALS)
            row[token] = math.log(confidence)
        return logits


def reply_token(trace: Trace, position: int) -> tuple[int, float]:
    return trace.reply[position], 1.0


def draft_token(trace: Trace, position: int) -> tuple[int, float]:
    return trace.drafted[position]
