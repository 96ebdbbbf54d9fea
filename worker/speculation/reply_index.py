"""Counts which token follows each n-gram in a worker's recent replies, for each scope apart.

Replies that share a shape agree for a while and then part, as at each value of a form. Counts show
where that happens, which a single earlier match cannot.
"""

import hashlib
import mmap
import struct
from collections.abc import Sequence

# The lengths of the n-grams, each with the weight of the shorter ones' estimate, in sightings.
_ORDERS = ((1, 4.0), (2, 2.0), (4, 1.5), (8, 1.0), (16, 1.0))
CONTEXT_LENGTH = _ORDERS[-1][0]
# Each sighting of an n-gram shrinks its earlier ones by this factor, so a new habit soon wins.
_DECAY = 0.9
# An n-gram's hash, its owner, its likeliest next token, that token's sightings, and all sightings.
_ENTRY = struct.Struct("qqiff4x")


def owner_of(scope: str) -> int:
    """Returns the number that marks a scope's entries."""
    return int.from_bytes(hashlib.sha256(scope.encode()).digest()[:8], signed=True)


class ReplyIndex:
    """A hash table of a fixed size, in which a new entry replaces the one in its place. The default
    takes 32 MiB once it is full, and an entry outlasts about 200,000 later tokens."""

    def __init__(self, entries: int = 2**20) -> None:
        self._entries = entries
        self._table = mmap.mmap(-1, entries * _ENTRY.size, mmap.MAP_PRIVATE)

    def add(self, owner: int, context: Sequence[int], token: int) -> None:
        """Records that `token` came after `context`."""
        table, ngram = self._table, tuple(context)
        for length, _ in _ORDERS:
            key = hash((owner, length, ngram[-length:]))
            offset = key % self._entries * _ENTRY.size
            its_key, its_owner, leader, hits, seen = _ENTRY.unpack_from(table, offset)
            if its_key != key or its_owner != owner:
                hits = seen = 0.0
            hits = hits * _DECAY + (leader == token)
            if hits < 1:
                leader, hits = token, 1.0
            _ENTRY.pack_into(table, offset, key, owner, leader, hits, seen * _DECAY + 1)

    def predict(self, owner: int, ngram: tuple[int, ...]) -> tuple[int, float] | None:
        """Returns the likeliest token after `ngram` and its chance, which is below 1. Each longer
        n-gram that is known refines the estimate of the shorter ones."""
        best, chance = -1, 0.0
        for length, weight in _ORDERS:
            key = hash((owner, length, ngram[-length:]))
            offset = key % self._entries * _ENTRY.size
            its_key, its_owner, leader, hits, seen = _ENTRY.unpack_from(self._table, offset)
            if its_key != key or its_owner != owner:
                break
            if leader == best:
                chance = (hits + weight * chance) / (seen + weight)
            elif hits >= weight * chance:
                best, chance = leader, hits / (seen + weight)
            else:
                chance = weight * chance / (seen + weight)
        return (best, chance) if chance else None
