"""The prompt cache of one pool: a sequence outlives its request, until its cells are needed.

A new sequence shares the cells of the longest match among running and kept ones, or comes back
from host memory. Only sequences of one scope ever meet.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from common.protocol.prefixes import length_of, prefix_hashes
from worker.kv.host import HostTier, Saved
from worker.kv.pool import KvPool, KvSequence
from worker.kv.token_lists import agree_at, common_length

# A kept sequence loses at least this many cells at a time, so that most steps evict nothing.
_LEAST_CUT = 32


@dataclass
class _Kept:
    scope: str
    hashes: list[str]
    was_offered: bool = False  # to the host tier


class Match(NamedTuple):
    source: KvSequence | None = None
    length: int = 0
    pinned: int = 0  # of those cells: requests hold them already, so sharing takes no room
    # The longest prefix in common with any sequence, even if the model cannot go back to it.
    common: int = 0


class PrefixCache:
    def __init__(self, pool: KvPool, host: HostTier | None = None) -> None:
        self.pool = pool
        self.host = host or HostTier(0)
        self._running: dict[KvSequence, str] = {}  # with their scopes
        self._kept: dict[KvSequence, _Kept] = {}  # least recently used first
        self._shown: dict[KvSequence, list[str]] = {}  # the marks of some running ones
        self._changes = 0
        self._marks, self._marked_at = frozenset[str](), (0, 0)

    def find(self, scope: str, tokens: list[int]) -> Match:
        """A text's last token is never matched: its pass gives the logits."""
        best, longest = Match(), 0
        for sequence in (*self._running_in(scope), *self.kept_in(scope)):
            length = min(common_length(sequence.tokens, tokens), len(tokens) - 1)
            longest = max(longest, length)
            if length >= max(best.length, 1) and length >= self.pool.least_length(sequence):
                pinned = min(self.pool.pinned_length(sequence), length)
                if (length, pinned) > (best.length, best.pinned):
                    best = Match(sequence, length, pinned)
        return best._replace(common=longest)

    def open(self, scope: str, tokens: list[int], match: Match, room: int) -> KvSequence:
        """A sequence with as much of the text as is known. It may take `room` free cells."""
        saved, length = self._best_saved(scope, tokens, match.length, room)
        if saved:
            sequence = self._restore(saved, length)
        elif match.source:
            sequence = self._fork(match.source, match.length)
        else:
            self._free_an_id()
            sequence = self.pool.open()
        self._running[sequence] = scope
        return sequence

    def close(self, sequence: KvSequence, *, keep: bool = True) -> None:
        scope = self._running.pop(sequence)
        self._changes += self._shown.pop(sequence, None) is not None
        if keep and sequence.length:
            self._keep(scope, sequence)
        else:
            self.pool.release(sequence)

    def show(self, sequence: KvSequence) -> None:
        """Adds a running sequence to the marks, for a regenerate that comes before its Stop has
        taken effect."""
        self._shown[sequence] = prefix_hashes(self._running[sequence], sequence.tokens)
        self._changes += 1

    def snapshot(self, sequence: KvSequence) -> None:
        """Keeps a running sequence as it is now, for a model that cannot go back to it later."""
        if self._free_an_id():
            self._keep(self._running[sequence], self.pool.fork(sequence, sequence.length))

    def make_room(self, cells: int) -> None:
        """Evicts until so many cells are empty. A sequence loses its end first."""
        pool = self.pool
        while (lacking := cells - pool.empty_cells) > 0:
            oldest = next(iter(self._kept))
            length = oldest.length - max(lacking, _LEAST_CUT)
            if length > max(pool.shared_length(oldest), pool.least_length(oldest)):
                self._offer(oldest)
                pool.roll_back(oldest, length)
                kept = self._kept[oldest]
                kept.hashes = [mark for mark in kept.hashes if length_of(mark) <= length]
                self._changes += 1
            else:
                self._evict(oldest)

    def take_tail(self, sequence: KvSequence, start: int) -> None:
        """Takes a kept sequence out of the cache, with only its cells from `start` on, which no
        request may hold. Kept sequences that share any of those give them up."""
        cell = sequence.cells[start]
        for other in [other for other in self._kept if other is not sequence]:
            if other.length > start and other.cells[start] == cell:
                self._evict(other)
        self._take(sequence)
        self.pool.skip(sequence, start)

    def forget(self, scope: str) -> None:
        for sequence in self.kept_in(scope):
            self._remove(sequence)
        self.host.forget(self.pool, scope)

    def kept_in(self, scope: str) -> list[KvSequence]:
        return [sequence for sequence, kept in self._kept.items() if kept.scope == scope]

    def hashes(self) -> frozenset[str]:
        """Of all that it keeps, in either tier. The same object, until that changes."""
        if self._marked_at != (now := (self._changes, self.host.changes)):
            lists = [*self._shown.values(), *(kept.hashes for kept in self._kept.values())]
            lists += [saved.hashes for saved in self.host.entries(self.pool)]
            self._marks, self._marked_at = frozenset[str]().union(*lists), now
        return self._marks

    def _running_in(self, scope: str) -> Iterator[KvSequence]:
        return (sequence for sequence, its in self._running.items() if its == scope)

    def _best_saved(
        self, scope: str, tokens: list[int], to_beat: int, room: int
    ) -> tuple[Saved | None, int]:
        best, longest = None, to_beat
        for saved in self.host.entries(self.pool, scope):
            if not agree_at(saved.tokens, tokens, to_beat):
                continue
            length = min(common_length(saved.tokens, tokens), len(tokens) - 1)
            if (
                length > longest
                and length >= saved.least_length
                and max(len(saved.tokens), len(tokens)) <= room
                and self.host.is_quicker(self.pool, length - to_beat, saved.state.nbytes)
            ):
                best, longest = saved, length
        return best, longest

    def _restore(self, saved: Saved, length: int) -> KvSequence:
        pool = self.pool
        self.make_room(len(saved.tokens))
        self._free_an_id()
        sequence = self.host.restore(saved)
        pool.roll_back(sequence, length)
        # Its cells are its own, though the pool may have the first of them already.
        if not (saved.least_length or pool.limits.undo is not None):
            match = self.find(saved.scope, sequence.tokens)
            if match.source and not pool.least_length(match.source):
                pool.rebase(sequence, match.source, match.length)
        return sequence

    def _fork(self, source: KvSequence, length: int) -> KvSequence:
        if source in self._kept and length == source.length:
            self._touch(source)
        if self._free_an_id(sparing=source):
            return self.pool.fork(source, length)
        self._take(source)
        self.pool.roll_back(source, length)
        return source

    def _keep(self, scope: str, sequence: KvSequence) -> None:
        """Of two sequences, one that the other can be cut back to is needless."""
        pool = self.pool
        for other in self.kept_in(scope):
            common = common_length(other.tokens, sequence.tokens)
            if common == sequence.length and common >= pool.least_length(other):
                pool.release(sequence)
                return self._touch(other)
            if common == other.length and common >= pool.least_length(sequence):
                self._remove(other)
        pool.pin(sequence, False)
        self._kept[sequence] = _Kept(scope, prefix_hashes(scope, sequence.tokens))
        self._changes += 1
        return None

    def _free_an_id(self, sparing: KvSequence | None = None) -> bool:
        if not self.pool.free_ids and (others := [s for s in self._kept if s is not sparing]):
            self._evict(others[0])
        return self.pool.free_ids > 0

    def _touch(self, sequence: KvSequence) -> None:
        self._kept[sequence] = self._kept.pop(sequence)

    def _offer(self, sequence: KvSequence) -> None:
        kept = self._kept[sequence]
        if not kept.was_offered:
            kept.was_offered = True
            self.host.save(self.pool, kept.scope, sequence, kept.hashes)

    def _take(self, sequence: KvSequence) -> None:
        self._offer(sequence)
        del self._kept[sequence]
        self._changes += 1
        self.pool.pin(sequence, True)

    def _evict(self, sequence: KvSequence) -> None:
        self._offer(sequence)
        self._remove(sequence)

    def _remove(self, sequence: KvSequence) -> None:
        del self._kept[sequence]
        self._changes += 1
        self.pool.release(sequence)
