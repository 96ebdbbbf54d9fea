"""A prompt with its images put in, as the target's KV cache holds it."""

from bisect import bisect_right
from typing import NamedTuple

from common.protocol.messages import Job
from worker.backend.vision import Layout, Tile
from worker.kv.tiles import Marker, TileId


class PlacedTile(NamedTuple):
    id: TileId
    tile: Tile
    start: int  # its first cell
    image: int  # its image's index in the job
    number: int  # among that image's tiles

    @property
    def end(self) -> int:
        return self.start + self.tile.cells


class ImagePrompt:
    def __init__(self, job: Job, layouts: list[Layout], context_limit: int) -> None:
        self.tokens: list[int] = []
        self.tiles: list[PlacedTile] = []
        start = 0
        for number, (image, layout) in enumerate(zip(job.images, layouts, strict=True)):
            self.tokens += job.prompt[start : image.at]
            start, index = image.at, 0
            count = sum(isinstance(part, Tile) for part in layout)
            for part in layout:
                if isinstance(part, Tile):
                    own = TileId.of(image, index, part, is_last=index == count - 1)
                    self.tiles.append(PlacedTile(own, part, len(self.tokens), number, index))
                    self.tokens += [own] * part.cells
                    index += 1
                else:
                    self.tokens.append(Marker(part))
        self.tokens += job.prompt[start:]
        self.room = context_limit - len(self.tokens)  # for the reply

    def tiles_after(self, length: int) -> list[PlacedTile]:
        """Returns the tiles that the first `length` cells do not wholly cover."""
        return self.tiles[bisect_right(self.tiles, length, key=lambda tile: tile.end) :]
