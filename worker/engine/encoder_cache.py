"""Keeps encoded tiles, for an image that comes again after other text, or whose cells are gone."""

from worker.backend.vision import Embeddings


class EncoderCache:
    """As in the prompt cache, a tile is found only within its scope."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._tiles: dict[tuple[str, int], Embeddings] = {}  # least recently used first

    def get(self, scope: str, tile: int) -> Embeddings | None:
        if (found := self._tiles.pop((scope, tile), None)) is not None:
            self._tiles[scope, tile] = found
        return found

    def put(self, scope: str, tile: int, embeddings: Embeddings) -> None:
        if (scope, tile) not in self._tiles and embeddings.nbytes <= self._capacity:
            self._tiles[scope, tile] = embeddings
            self._size += embeddings.nbytes
        while self._size > self._capacity:
            self._size -= self._tiles.pop(next(iter(self._tiles))).nbytes

    def forget(self, scope: str) -> None:
        for key in [key for key in self._tiles if key[0] == scope]:
            self._size -= self._tiles.pop(key).nbytes
