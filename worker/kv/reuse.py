"""`--cache-reuse`: finds chunks of an earlier text further on in a prompt, and moves their cells.

The earlier sequence's tail is parked under its own id while the prompt is read up to each chunk.
A moved cell still reflects the text that was before it, so the result is approximate.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from typing import NamedTuple

from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool, KvSequence
from worker.kv.token_lists import common_length

# Chunks are found by their first few tokens, at so many places at most for each.
_ANCHOR_TOKENS, _MOST_PLACES = 8, 8
_MOST_SOURCES = 16  # the latest kept sequences


class Chunk(NamedTuple):
    source: int  # its position in the earlier text
    position: int  # in the prompt
    length: int


class ChunkFinder:
    """Indexes a prompt from `start` on, but for its last token."""

    def __init__(self, tokens: list[int], start: int, least: int) -> None:
        self._tokens, self._start, self._least = tokens[:-1], start, least
        self._anchor = min(least, _ANCHOR_TOKENS)
        self._places = defaultdict[tuple[int, ...], list[int]](list)
        for position in range(start, len(tokens) - least):
            self._places[tuple(tokens[position : position + self._anchor])].append(position)

    def chunks_in(self, earlier: list[int], start: int) -> list[Chunk]:
        """In the order of both texts. Any chunk that is long enough covers one of the probes."""
        chunks: list[Chunk] = []
        floor, stride = self._start, max(self._least - self._anchor, 1)
        probe = start
        while probe + self._anchor <= len(earlier):
            places = self._places.get(tuple(earlier[probe : probe + self._anchor]), [])
            first = bisect_left(places, floor)
            found = (
                self._around(earlier, probe, place, min(probe - start, place - floor))
                for place in places[first : first + _MOST_PLACES]
            )
            chunk = max(found, key=lambda chunk: chunk.length, default=None)
            if chunk and chunk.length >= self._least:
                chunks.append(chunk)
                start, floor = chunk.source + chunk.length, chunk.position + chunk.length
                probe = start
            else:
                probe += stride
        return chunks

    def _around(self, earlier: list[int], probe: int, place: int, most_back: int) -> Chunk:
        tokens, back = self._tokens, 0
        while back < most_back and earlier[probe - back - 1] == tokens[place - back - 1]:
            back += 1
        ahead = common_length(earlier[probe:], tokens[place:])
        return Chunk(probe - back, place - back, back + ahead)


class ParkedTail:
    def __init__(self, pool: KvPool, sequence: KvSequence, chunks: list[Chunk]) -> None:
        self._pool, self._sequence = pool, sequence
        self._chunks = deque(chunks)

    @property
    def next_position(self) -> int | None:
        return self._chunks[0].position if self._chunks else None

    @property
    def tokens_to_come(self) -> int:
        return sum(chunk.length for chunk in self._chunks)

    def graft_onto(self, sequence: KvSequence) -> int:
        """Moves every chunk that the sequence has reached. Returns the tokens gained."""
        before = sequence.length
        while self.next_position == sequence.length:
            chunk = self._chunks.popleft()
            self._pool.graft(sequence, self._sequence, chunk.length)
            if self._chunks:
                self._pool.skip(
                    self._sequence, self._chunks[0].source - chunk.source - chunk.length
                )
        return sequence.length - before

    def release(self) -> None:
        self._pool.release(self._sequence)


def park_tail(
    cache: PrefixCache, scope: str, tokens: list[int], known: int, least: int, room: int
) -> ParkedTail | None:
    """For a prompt of which `known` tokens are in the pool. The cells between chunks are held
    for nothing meanwhile, and may number `room`."""
    pool, best = cache.pool, list[Chunk]()
    if len(tokens) - known <= least or not (sources := cache.kept_in(scope)[-_MOST_SOURCES:]):
        return None
    finder, source = ChunkFinder(tokens, known, least), sources[0]
    for sequence in sources:
        if not pool.least_length(sequence):
            chunks = finder.chunks_in(sequence.tokens, pool.pinned_length(sequence))
            if chunks and _total(chunks) >= _total(best) and _gaps(chunks) <= room:
                source, best = sequence, chunks
    if not best:
        return None
    cache.take_tail(source, best[0].source)
    pool.roll_back(source, _total(best) + _gaps(best))
    return ParkedTail(pool, source, best)


def _total(chunks: list[Chunk]) -> int:
    return sum(chunk.length for chunk in chunks)


def _gaps(chunks: list[Chunk]) -> int:
    return chunks[-1].source + chunks[-1].length - chunks[0].source - _total(chunks)
