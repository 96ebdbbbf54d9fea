"""What the engine needs from a projector, which turns images into inputs for the model.

An image takes the place of some tokens in a prompt: one or more *tiles*, which the projector
encodes to an embedding for each KV cell, and the marker tokens around them.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from common.protocol.images import Image
from worker.backend.protocol import Span

Embeddings = NDArray[np.float32]  # a row for each cell


class ImageError(ValueError):
    """An image that the projector cannot take."""


class Grid(NamedTuple):
    """The M-RoPE positions of a tile's cells: four rows, with a column for each cell."""

    offsets: NDArray[np.int32]  # if the tile began at position 0
    moves: NDArray[np.int32]  # 1 where the tile's own position is added, and otherwise 0


class Tile(NamedTuple):
    cells: int
    positions: int  # by which it advances the sequence; fewer than its cells under M-RoPE
    is_causal: bool = True  # if not, all its cells attend to each other, and need one pass
    grid: Grid | None = None


Layout = list[int | Tile]  # an image's marker tokens and tiles


class Encoding(Protocol):
    """Work on an image's tiles. It goes on only during `advance`, so it never competes with a pass
    of the model."""

    def advance(self, seconds: float) -> Embeddings | None:
        """Works for about so long. Returns the next tile as soon as that is done. Raises
        `ImageError`."""

    def close(self) -> None:
        """Abandons the rest."""


class Projector(Protocol):
    def lay_out(self, images: Sequence[Image]) -> list[Layout]:
        """Lays out a prompt's images from their sizes alone. Raises `ImageError`."""

    def encode(self, images: Sequence[Image], tiles: Collection[int]) -> Encoding:
        """Begins to encode these tiles of the last image, in order. The others are those before it
        in the prompt. Only one encoding may be open at a time."""

    def decode(self, span: Span, tile: Tile, first: int, embeddings: Embeddings) -> None:
        """Runs one pass of the model on a tile's cells from `first` on. The span's position is the
        tile's plus `first`."""
