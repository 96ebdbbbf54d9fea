"""Describes a batch by what decides the cost of its pass."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from worker.backend.protocol import Span


class Load(NamedTuple):
    batch_size: int
    context: int = 0  # the cells that its sequences already have
    attended: int = 0  # those cells, counted once for each token that attends to them
    repeats: int = 0  # how many passes in a row before it had the same shape
    # llama.cpp gives each sequence its own slice of attention only if all spans are equally long.
    # Otherwise each token also goes over the other sequences' cells, masked. This counts those.
    foreign: int = 0
    states: int = 0  # see `extra_states`
    micro_batches: tuple[int, ...] = ()  # their sizes, if llama.cpp splits it

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Load":
        batch_size = context = attended = 0
        for span in spans:
            batch_size += len(span.tokens)
            context += span.position
            attended += len(span.tokens) * span.position
        foreign = 0 if attention_slices(spans) > 1 else batch_size * context - attended
        return cls(batch_size, context, attended, foreign=foreign)

    def with_states(self, spans: Sequence[Span], max_rollback: int) -> "Load":
        """Returns the load of these spans in a model with a recurrent state."""
        lengths = [len(span.tokens) for span in spans]
        states = extra_states(lengths, max_rollback)
        return self._replace(foreign=0, states=states, micro_batches=micro_batches(lengths))


def extra_states(lengths: Sequence[int], max_rollback: int) -> int:
    """Counts the recurrent states that spans of these lengths read and write, beyond those of one
    span with all their tokens, which start-up has timed. A span reads one state, and writes one for
    each of its last tokens."""
    written = [min(length, max_rollback + 1) for length in lengths]
    return len(lengths) - 1 + sum(written) - min(sum(lengths), max_rollback + 1)


def micro_batches(lengths: Sequence[int]) -> tuple[int, ...]:
    """Returns the sizes of a recurrent model's micro-batches. Each takes equally many tokens of
    all unfinished spans, and reads the weights again."""
    ends = sorted(set(lengths))
    return tuple(
        (end - start) * sum(length >= end for length in lengths)
        for start, end in pairwise([0, *ends])
    )


def attention_slices(spans: Sequence[Span]) -> int:
    return len(spans) if len({len(span.tokens) for span in spans}) == 1 else 1


class Streak:
    """Counts the passes in a row that had the same shape."""

    def __init__(self) -> None:
        self.shape: Hashable = None
        self.length = 0

    def add(self, shape: Hashable) -> int:
        """Records a pass, and returns how many before it had its shape."""
        self.length = self.length + 1 if shape == self.shape else 1
        self.shape = shape
        return self.length - 1
