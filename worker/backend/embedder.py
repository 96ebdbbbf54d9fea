"""What the embedding engine needs from a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# An input's output, in rows: its vector, its score, or with no pooling a vector for each token.
Vectors = NDArray[np.float32]


class Piece(NamedTuple):
    """An input's part of a pass, which is all of it unless the model `can_split`."""

    sequence: int
    tokens: Sequence[int]
    position: int = 0
    is_last: bool = True
    query_length: int = 0  # of a cross-encoder's pair: the tokens before the document's


class Embedder(Protocol):
    vocabulary_size: int
    longest_input: int
    batch_size: int  # the most tokens in a pass, unless it has only one input that cannot be split
    max_sequences: int  # in a pass
    can_split: bool  # whether one input at a time may take several passes

    def embed(self, pieces: Sequence[Piece]) -> list[Vectors]:
        """Runs one pass, and returns each piece's output. Only an input's last piece has a
        meaningful one, and frees its sequence."""

    def clear(self) -> None:
        """Forgets the input that is under way, and any NaN that a pass has left behind."""
