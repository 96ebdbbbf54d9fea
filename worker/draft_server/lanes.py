"""The KV of one request's tree: a few sequences that share its text's cells, each along a branch.

A lane holds a beginning of the text, or all of it and then a path.
"""

from collections.abc import Container, Sequence

from worker.kv.cache import Match, PrefixCache
from worker.kv.pool import Feed, KvSequence
from worker.kv.token_lists import common_length

MOST_LANES = 12


class Lanes:
    def __init__(
        self, cache: PrefixCache, scope: str, text: list[int], first: KvSequence, most: int
    ) -> None:
        self._cache, self._pool = cache, cache.pool
        self._scope = scope
        self._text = text
        self._most = most
        self._worth = {first: 0.0}  # of the guess that each last made

    @property
    def unread(self) -> int:
        return max(len(self._text) - self._longest.length, 0)

    def reading(self, rows: int) -> Feed:
        lane = self._longest
        return Feed(lane, self._text[lane.length : lane.length + rows], 0)

    def feed(
        self, path: list[int], outputs: int, worth: float, busy: Container[KvSequence]
    ) -> Feed | None:
        """Makes a lane ready to read up to the end of a path, unless all are busy."""
        end = len(self._text)
        lengths = {lane: self._agreement(lane, end, path) for lane in self._worth}
        shared = min(max(lengths.values()), end + len(path) - outputs)
        sources = [lane for lane, length in lengths.items() if length >= shared]
        ending_there = (each for each in sources if each.length == shared and each not in busy)
        lane = next(ending_there, None) or self._spare(busy)
        if lane is None:
            return None
        if lane in sources:
            self._pool.roll_back(lane, shared)
        else:
            self._pool.follow(lane, sources[0], shared)
        self._worth[lane] = worth
        return Feed(lane, self._text[shared:] + path[max(shared - end, 0) :], outputs)

    def extend(self, tokens: list[int]) -> None:
        """Adds to the text, and frees the cells of branches that it has not taken."""
        end = len(self._text)
        self._text += tokens
        for lane in self._worth:
            if (length := self._agreement(lane, end, tokens)) < len(self._text):
                self._pool.roll_back(lane, length)
                self._worth[lane] = 0.0

    def close(self, *, keep: bool) -> None:
        longest = self._longest
        self._pool.roll_back(longest, len(self._text))
        for lane in self._worth:
            self._cache.close(lane, keep=keep and lane is longest)

    @property
    def _longest(self) -> KvSequence:
        return max(self._worth, key=lambda lane: lane.length)

    @staticmethod
    def _agreement(lane: KvSequence, end: int, after: Sequence[int]) -> int:
        """How far a lane agrees with the text's first `end` tokens, and then these."""
        return min(lane.length, end) + common_length(lane.tokens[end:], list(after))

    def _spare(self, busy: Container[KvSequence]) -> KvSequence | None:
        free = [lane for lane in self._worth if lane not in busy]
        lane = min(free, key=self._worth.__getitem__, default=None)
        if (lane is None or self._worth[lane]) and len(self._worth) < self._most:
            return self._cache.open(self._scope, [], Match(), 0)
        return lane
