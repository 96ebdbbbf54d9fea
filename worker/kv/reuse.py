"""`--cache-reuse`: finds chunks of a cached sequence later in a prompt, and shifts their cells.

The sequence's tail is *parked*: it waits under its own id while prefill advances to each chunk.
A shifted cell still reflects the text that used to precede it, so the result is approximate.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from typing import NamedTuple

from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.kv.sequence import KvSequence
from worker.kv.token_lists import common_length

# Chunks are found through an index of the prompt's n-grams. Only a few places of each are tried.
_NGRAM_TOKENS, _MAX_PLACES = 8, 8
_MAX_SOURCES = 16  # only the most recently used sequences are searched


class Chunk(NamedTuple):
    source: int  # its position in the earlier text
    position: int  # in the prompt
    length: int


class ChunkFinder:
    """Indexes a prompt's n-grams from `start` on. The last token is left out, to give logits."""

    def __init__(self, tokens: list[int], start: int, min_length: int) -> None:
        self._tokens, self._start, self._min_length = tokens[:-1], start, min_length
        self._ngram = min(min_length, _NGRAM_TOKENS)
        self._places = defaultdict[tuple[int, ...], list[int]](list)
        for position in range(start, len(tokens) - min_length):
            self._places[tuple(tokens[position : position + self._ngram])].append(position)

    def chunks_in(self, earlier: list[int], start: int) -> list[Chunk]:
        """Finds common chunks that are in the same order in both texts. `earlier` is probed at a
        stride short enough that any chunk of the minimum length covers a whole probe."""
        chunks: list[Chunk] = []
        floor, stride = self._start, max(self._min_length - self._ngram, 1)
        probe = start
        while probe + self._ngram <= len(earlier):
            places = self._places.get(tuple(earlier[probe : probe + self._ngram]), [])
            first = bisect_left(places, floor)
            found = (
                self._extend_match(earlier, probe, place, min(probe - start, place - floor))
                for place in places[first : first + _MAX_PLACES]
            )
            chunk = max(found, key=lambda chunk: chunk.length, default=None)
            if chunk and chunk.length >= self._min_length:
                chunks.append(chunk)
                start, floor = chunk.source + chunk.length, chunk.position + chunk.length
                probe = start
            else:
                probe += stride
        return chunks

    def _extend_match(self, earlier: list[int], probe: int, place: int, max_back: int) -> Chunk:
        tokens, back = self._tokens, 0
        while back < max_back and earlier[probe - back - 1] == tokens[place - back - 1]:
            back += 1
        ahead = common_length(earlier[probe:], tokens[place:])
        return Chunk(probe - back, place - back, back + ahead)


class ParkedTail:
    """The end of a cached sequence, whose chunks wait to be spliced into a request's sequence."""

    def __init__(self, pool: KvPool, sequence: KvSequence, chunks: list[Chunk]) -> None:
        self._pool, self._sequence = pool, sequence
        self._chunks = deque(chunks)

    @property
    def next_position(self) -> int | None:
        return self._chunks[0].position if self._chunks else None

    @property
    def pending_tokens(self) -> int:
        return sum(chunk.length for chunk in self._chunks)

    def splice_onto(self, sequence: KvSequence) -> int:
        """Appends every chunk that the sequence has reached. Returns the number of tokens added."""
        before = sequence.length
        while self.next_position == sequence.length:
            chunk = self._chunks.popleft()
            self._pool.splice(sequence, self._sequence, chunk.length)
            if self._chunks:
                gap = self._chunks[0].source - chunk.source - chunk.length
                self._pool.drop_front(self._sequence, gap)
        return sequence.length - before

    def release(self) -> None:
        self._pool.release(self._sequence)


def park_tail(
    cache: PrefixCache, scope: str, tokens: list[int], cached: int, min_length: int, room: int
) -> ParkedTail | None:
    """Parks the tail that has the most chunks of a prompt beyond its first `cached` tokens. The
    cells between the chunks are held unused meanwhile, and must fit in `room`."""
    pool, best = cache.pool, list[Chunk]()
    sources = cache.cached_in(scope)[-_MAX_SOURCES:]
    if len(tokens) - cached <= min_length or not sources:
        return None
    finder, source = ChunkFinder(tokens, cached, min_length), sources[0]
    for sequence in sources:
        if not pool.shortest_prefix(sequence):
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
