"""What the engine needs from a model. llama.cpp implements it, and so can a test's script."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
State = NDArray[np.uint8]  # a sequence, copied to host memory


class Span(NamedTuple):
    """Tokens to append to a sequence, of which the last `outputs` need logits."""

    sequence: int
    position: int
    tokens: Sequence[int]
    outputs: int


class Limits(NamedTuple):
    """What a model's memory allows."""

    sequences: int  # ids
    # If a sequence is one running state, which cannot be cut: how many tokens of its last pass
    # can still be taken back. None if it has a cell for each token.
    undo: int | None = None
    window: int = 0  # if some layers see only so many tokens, and forget the rest
    can_shift: bool = True


class Memory(Protocol):
    """A model's KV cells. Sequences may hold the same cells, which live while any holds them."""

    @property
    def limits(self) -> Limits: ...

    def truncate(self, sequence: int, length: int) -> None:
        """Drops a sequence's cells from position `length` on."""

    def drop_before(self, sequence: int, position: int) -> None: ...

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """Gives `target` the cells of `source` at these positions. Nothing is copied."""

    def shift(self, sequence: int, distance: int) -> None:
        """Moves all of a sequence's cells, for every holder. The next pass completes it, and until
        then they cannot be saved."""

    def oldest(self, sequence: int) -> int:
        """The first position that every layer still has, or -1."""

    def state_size(self, sequence: int) -> int: ...

    def save(self, sequence: int) -> State: ...

    def restore(self, sequence: int, state: State) -> None:
        """Into an empty sequence, in cells of its own."""


class Model(Protocol):
    @property
    def memory(self) -> Memory: ...

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def cells(self) -> int:
        """The KV cells that all sequences share."""

    @property
    def max_batch_size(self) -> int:
        """The most tokens in one pass."""

    @property
    def max_outputs(self) -> int:
        """The most rows of logits from one pass."""

    def decode(self, spans: Sequence[Span]) -> Logits:
        """Runs one pass. Returns a row of logits per output, valid until the next pass."""
