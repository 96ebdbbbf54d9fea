"""How images appear among a sequence's tokens, so that the prompt cache compares them as it does
text. Every cell of a tile has the same negative id, which follows from the image's content.

A sequence is cut and shared only at a tile's edges. Under M-RoPE all of a tile's cells have one
position, and llama.cpp names cells by position.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence

from common.protocol.images import IMAGE_WEIGHT, Image
from worker.backend.vision import Tile


class Marker(int):
    """A token that the projector has put around a tile."""


class TileId(int):
    tile: Tile
    stand_in: int | None  # its image's id in prefix hashes, if it is the image's last tile

    @classmethod
    def of(cls, image: Image, index: int, tile: Tile, *, is_last: bool) -> "TileId":
        digest = hashlib.sha256(f"{image.hash} {index} {tile.cells}".encode()).digest()
        made = cls(-1 - int.from_bytes(digest[:16]))
        made.tile, made.stand_in = tile._replace(grid=None), image.stand_in if is_last else None
        return made


class Positions:
    """Maps a sequence's cells to their positions, where tiles take fewer positions than cells."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._ends: list[int] = []  # of whole tiles, in cells
        self._lags = [0]  # cells less positions: before the first of those, and after each
        at = 0
        while at < len(tokens):
            if isinstance(token := tokens[at], TileId):
                at += token.tile.cells
                if at <= len(tokens):
                    self._ends.append(at)
                    self._lags.append(self._lags[-1] + token.tile.cells - token.tile.positions)
            else:
                at += 1

    def after(self, length: int) -> int:
        """The position that follows so many cells. Inside a tile, each cell counts as one."""
        return length - self._lags[bisect_right(self._ends, length)]

    def truncate(self, length: int) -> None:
        kept = bisect_right(self._ends, length)
        del self._ends[kept:], self._lags[kept + 1 :]


def to_edge(tokens: Sequence[int], length: int) -> int:
    """Returns the greatest length up to `length` that does not end inside a tile."""
    while 0 < length < len(tokens) and tokens[length - 1] == tokens[length] < 0:
        length -= 1
    return length


def as_routed(tokens: list[int]) -> list[int]:
    """Returns a sequence as a gateway sees it for prefix hashes, which knows no tile or marker."""
    if min(tokens, default=0) >= 0:
        return tokens
    routed, at = list[int](), 0
    while at < len(tokens):
        token = tokens[at]
        at += token.tile.cells if isinstance(token, TileId) else 1
        if isinstance(token, TileId):
            routed += [token.stand_in] * IMAGE_WEIGHT if token.stand_in else []
        elif not isinstance(token, Marker):
            routed.append(token)
    return routed
