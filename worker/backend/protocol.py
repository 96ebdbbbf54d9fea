"""What the engine needs from a model. llama.cpp implements it, and so do the tests' fakes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
SequenceState = NDArray[np.uint8]  # a sequence, copied to host memory


class Span(NamedTuple):
    """A sequence's part of a batch. Only the last `outputs` tokens need logits."""

    sequence: int
    position: int
    tokens: Sequence[int]
    outputs: int


class Limits(NamedTuple):
    """What a model's KV cache allows."""

    sequences: int  # the number of sequence ids
    # For a recurrent state: how many tokens of the last pass can be rolled back. None for a model
    # that has a cell for each token, and can roll back any number.
    max_rollback: int | None = None
    window: int = 0  # of sliding-window attention, or 0
    can_shift: bool = True

    @property
    def is_recurrent(self) -> bool:
        return self.max_rollback is not None


class Memory(Protocol):
    """A model's KV cells. Sequences may hold the same cells, which live while any holds them."""

    limits: Limits

    def truncate(self, sequence: int, length: int) -> None:
        """Drops a sequence's cells from position `length` on."""

    def clear(self) -> None:
        """Drops all sequences and zeroes the cells, since even a free cell's NaN can spread."""

    def drop_before(self, sequence: int, position: int) -> None: ...

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """Gives `target` the cells of `source` at these positions. Nothing is copied."""

    def shift(self, sequence: int, distance: int) -> None:
        """Adds `distance` to the positions of a sequence's cells, also for sequences that share
        them. The next pass applies the shift to the keys, and until then they cannot be saved."""

    def min_position(self, sequence: int) -> int:
        """The first position that every layer still has, or -1."""

    def state_size(self, sequence: int) -> int: ...

    def save(self, sequence: int) -> SequenceState: ...

    def restore(self, sequence: int, state: SequenceState) -> None:
        """Loads a saved state into an empty sequence, in new cells."""


class Model(Protocol):
    vocabulary_size: int
    cells: int  # of the KV cache, which all sequences share
    max_batch_size: int  # the most tokens in one forward pass
    max_outputs: int  # the most rows of logits from one pass

    @property
    def memory(self) -> Memory: ...

    def decode(self, spans: Sequence[Span]) -> Logits:
        """Runs one pass. Returns a row of logits per output, valid until the next pass."""
