"""Times passes of a model that is not serving yet."""

import statistics
from collections.abc import Iterator, Sequence

from worker.backend.protocol import Model, Span
from worker.costs.curve import Clock

MIN_ROUNDS, _MAX_ROUNDS = 3, 7
MIN_TIMED_BYTES = 2**20  # a smaller copy's time says little about the bandwidth
_MEASURING_SECONDS = 2.0
_STALL_FACTOR = 3  # a pass so much slower than the quickest of its kind is left out


def rounds(clock: Clock) -> Iterator[int]:
    """Counts the rounds of a measurement. A quick model gets more of them."""
    start = clock()
    for done in range(_MAX_ROUNDS):
        if done >= MIN_ROUNDS and clock() - start > _MEASURING_SECONDS:
            return
        yield done


def usual(samples: Sequence[float]) -> float:
    """Returns the mean of the quicker half, since load on the host only ever adds time."""
    quicker = sorted(samples)[: (len(samples) + 1) // 2]
    return statistics.fmean(each for each in quicker if each <= _STALL_FACTOR * quicker[0])


def time_pass(model: Model, size: int, clock: Clock) -> float:
    """Returns the seconds of a pass of `size` tokens with no context."""
    tokens = [index % model.vocabulary_size for index in range(size)]
    return time_spans(model, [Span(0, 0, tokens, min(size, model.max_outputs))], clock)


def time_spans(model: Model, spans: Sequence[Span], clock: Clock) -> float:
    """Returns the seconds of a pass, and rolls its tokens back."""
    start = clock()
    model.decode(spans)
    seconds = clock() - start
    for span in spans:
        model.memory.truncate(span.sequence, span.position)
    return seconds
