"""What the scheduler needs from a model. llama.cpp implements it, and so can a test's script."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Span(NamedTuple):
    """Tokens to append to a sequence, of which the last `outputs` need logits."""

    sequence: int
    position: int
    tokens: Sequence[int]
    outputs: int


class Model(Protocol):
    @property
    def vocabulary_size(self) -> int: ...

    @property
    def cells(self) -> int:
        """The KV cells that all sequences share."""

    @property
    def max_rows(self) -> int:
        """The most tokens in one pass."""

    @property
    def max_outputs(self) -> int:
        """The most rows of logits from one pass."""

    def decode(self, spans: Sequence[Span]) -> Logits:
        """Runs one pass. Returns a row of logits per output, valid until the next pass."""

    def truncate(self, sequence: int, length: int) -> None:
        """Frees a sequence's cells from position `length` on."""
