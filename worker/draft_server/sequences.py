"""The KV of one request's tree: sequences that share the context's cells, each along a branch.

A sequence holds a prefix of the context, or all of it and then a path of the tree.
"""

from collections.abc import Container, Sequence

from worker.kv.cache import CacheHit, PrefixCache
from worker.kv.sequence import Feed, KvSequence
from worker.kv.token_lists import common_length

MAX_TREE_SEQUENCES = 12


class TreeSequences:
    def __init__(
        self, cache: PrefixCache, scope: str, context: list[int], first: KvSequence, most: int
    ) -> None:
        self._cache, self._pool = cache, cache.pool
        self._scope = scope
        self._context = context
        self._most = most
        self._worth = {first: 0.0}  # of the expansion that each sequence last served

    @property
    def uncomputed(self) -> int:
        return max(len(self._context) - self._longest.length, 0)

    def prefill(self, count: int) -> Feed:
        sequence = self._longest
        return Feed(sequence, self._context[sequence.length : sequence.length + count], 0)

    def feed(
        self, path: list[int], outputs: int, worth: float, busy: Container[KvSequence]
    ) -> Feed | None:
        """Prepares a sequence to compute the end of a path. Returns None if all are busy."""
        end = len(self._context)
        lengths = {sequence: self._agreement(sequence, end, path) for sequence in self._worth}
        shared = min(max(lengths.values()), end + len(path) - outputs)
        sources = [sequence for sequence, length in lengths.items() if length >= shared]
        ending_there = (each for each in sources if each.length == shared and each not in busy)
        sequence = next(ending_there, None) or self._spare(busy)
        if sequence is None:
            return None
        if sequence in sources:
            self._pool.roll_back(sequence, shared)
        else:
            self._pool.sync_to(sequence, sources[0], shared)
        self._worth[sequence] = worth
        return Feed(sequence, self._context[shared:] + path[max(shared - end, 0) :], outputs)

    def extend(self, tokens: list[int]) -> None:
        """Adds to the context, and frees the cells of branches that it has not taken."""
        end = len(self._context)
        self._context += tokens
        for sequence in self._worth:
            if (length := self._agreement(sequence, end, tokens)) < len(self._context):
                self._pool.roll_back(sequence, length)
                self._worth[sequence] = 0.0

    def close(self, *, keep: bool) -> None:
        longest = self._longest
        self._pool.roll_back(longest, len(self._context))
        for sequence in self._worth:
            self._cache.close(sequence, keep=keep and sequence is longest)

    @property
    def _longest(self) -> KvSequence:
        return max(self._worth, key=lambda sequence: sequence.length)

    @staticmethod
    def _agreement(sequence: KvSequence, end: int, after: Sequence[int]) -> int:
        """Returns how far a sequence agrees with `end` tokens of the context, and then `after`."""
        return min(sequence.length, end) + common_length(sequence.tokens[end:], list(after))

    def _spare(self, busy: Container[KvSequence]) -> KvSequence | None:
        """Returns an unused sequence, or else a new one, or else that of the least worth."""
        free = [sequence for sequence in self._worth if sequence not in busy]
        sequence = min(free, key=self._worth.__getitem__, default=None)
        if (sequence is None or self._worth[sequence]) and len(self._worth) < self._most:
            return self._cache.open(self._scope, [], CacheHit(), 0)
        return sequence
