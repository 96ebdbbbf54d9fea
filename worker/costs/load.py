"""Describes a batch by what decides the cost of its pass."""

from collections.abc import Hashable, Sequence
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

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Load":
        batch_size = context = attended = 0
        for span in spans:
            batch_size += len(span.tokens)
            context += span.position
            attended += len(span.tokens) * span.position
        foreign = 0 if attention_slices(spans) > 1 else batch_size * context - attended
        return cls(batch_size, context, attended, foreign=foreign)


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
