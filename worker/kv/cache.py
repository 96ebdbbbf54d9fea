"""The prompt cache: a request's sequence stays in the pool afterwards, until its cells are needed.

A new request shares the cells of the longest matching prefix among running and cached sequences,
or restores one from host memory. It matches only within its scope, such as one API key's requests.
"""

from dataclasses import dataclass
from typing import NamedTuple

from common.protocol.prefixes import length_of, prefix_hashes
from worker.kv.host import HostTier, SavedSequence
from worker.kv.pool import KvPool, KvSequence
from worker.kv.token_lists import agree_at, common_length

# Eviction frees at least this many cells at a time, so that most steps evict nothing.
_MIN_EVICTED_CELLS = 32


@dataclass
class _Entry:
    scope: str
    hashes: list[str]
    was_offloaded: bool = False  # the host tier has seen it whole, and may have saved it


class CacheHit(NamedTuple):
    source: KvSequence | None = None
    length: int = 0
    pinned_length: int = 0  # of that, the cells that requests hold: sharing them takes no room
    # The longest prefix in common with any sequence, even if the model cannot roll back to it.
    common_length: int = 0


class PrefixCache:
    def __init__(self, pool: KvPool, host: HostTier | None = None) -> None:
        self.pool = pool
        self.host = host or HostTier(0)
        self._running: dict[KvSequence, str] = {}  # with their scopes
        self._cached: dict[KvSequence, _Entry] = {}  # least recently used first
        self._published: dict[KvSequence, list[str]] = {}  # prefix hashes of running ones
        self._changes = 0
        self._hashes, self._hashed_at = frozenset[str](), (0, 0)

    def find(self, scope: str, tokens: list[int]) -> CacheHit:
        """Finds the longest reusable prefix. The last token is left out, as it must give logits."""
        best, longest = CacheHit(), 0
        running = [sequence for sequence, its in self._running.items() if its == scope]
        for sequence in running + self.cached_in(scope):
            length = min(common_length(sequence.tokens, tokens), len(tokens) - 1)
            longest = max(longest, length)
            if length >= max(best.length, 1) and length >= self.pool.shortest_prefix(sequence):
                pinned = min(self.pool.pinned_length(sequence), length)
                if (length, pinned) > (best.length, best.pinned_length):
                    best = CacheHit(sequence, length, pinned)
        return best._replace(common_length=longest)

    def open(self, scope: str, tokens: list[int], hit: CacheHit, room: int) -> KvSequence:
        """Starts a sequence from `match`, or from a longer one in host memory that fits `room`."""
        saved, length = self._find_saved(scope, tokens, hit.length, room)
        if saved:
            sequence = self._restore(saved, length)
        elif hit.source:
            sequence = self._fork(hit.source, hit.length)
        else:
            self._ensure_free_id()
            sequence = self.pool.open()
        self._running[sequence] = scope
        return sequence

    def close(self, sequence: KvSequence, *, keep: bool = True) -> None:
        scope = self._running.pop(sequence)
        self._changes += self._published.pop(sequence, None) is not None
        if keep and sequence.length:
            self._keep(scope, sequence)
        else:
            self.pool.release(sequence)

    def add_hashes(self, sequence: KvSequence) -> None:
        """Adds a running sequence to `hashes`. A regenerate can be queued before the Stop of its
        predecessor takes effect, and should still be routed to this worker."""
        self._published[sequence] = prefix_hashes(self._running[sequence], sequence.tokens)
        self._changes += 1

    def snapshot(self, sequence: KvSequence) -> None:
        """Caches a copy of a running sequence, for a model that cannot roll back to this point."""
        if self._ensure_free_id():
            self._keep(self._running[sequence], self.pool.fork(sequence, sequence.length))

    def make_room(self, cells: int) -> None:
        """Empties `cells` cells by evicting the least recently used sequences, from their ends."""
        pool = self.pool
        while (lacking := cells - pool.empty_cells) > 0:
            oldest = next(iter(self._cached))
            length = oldest.length - max(lacking, _MIN_EVICTED_CELLS)
            if length > max(pool.shared_length(oldest), pool.shortest_prefix(oldest)):
                self._offload(oldest)
                pool.roll_back(oldest, length)
                entry = self._cached[oldest]
                entry.hashes = [each for each in entry.hashes if length_of(each) <= length]
                self._changes += 1
            else:
                self._evict(oldest)

    def take_tail(self, sequence: KvSequence, start: int) -> None:
        """Hands a cached sequence's cells from `start` on to the caller, who will shift them. No
        request may hold those cells, and cached sequences that share them are evicted."""
        cell = sequence.cell_ids[start]
        for other in [other for other in self._cached if other is not sequence]:
            if other.length > start and other.cell_ids[start] == cell:
                self._evict(other)
        self._take(sequence)
        self.pool.drop_front(sequence, start)

    def forget(self, scope: str) -> None:
        for sequence in self.cached_in(scope):
            self._remove(sequence)
        self.host.forget(self.pool, scope)

    def clear(self) -> None:
        """Forgets all that is cached, and zeroes the pool. No request may be running."""
        saved = self.host.entries(self.pool)
        for scope in {each.scope for each in self._cached.values()} | {s.scope for s in saved}:
            self.forget(scope)
        self.pool.model.memory.clear()

    def cached_in(self, scope: str) -> list[KvSequence]:
        return [sequence for sequence, entry in self._cached.items() if entry.scope == scope]

    def hashes(self) -> frozenset[str]:
        """The prefix hashes of both tiers, for routing. It is the same object until they change."""
        if self._hashed_at != (now := (self._changes, self.host.changes)):
            lists = [*self._published.values(), *(entry.hashes for entry in self._cached.values())]
            lists += [saved.hashes for saved in self.host.entries(self.pool)]
            self._hashes, self._hashed_at = frozenset[str]().union(*lists), now
        return self._hashes

    def _find_saved(
        self, scope: str, tokens: list[int], to_beat: int, room: int
    ) -> tuple[SavedSequence | None, int]:
        """Finds the host tier's longest match that is worth restoring, and its length."""
        best, longest = None, to_beat
        for saved in self.host.entries(self.pool, scope):
            if not agree_at(saved.tokens, tokens, to_beat):
                continue
            length = min(common_length(saved.tokens, tokens), len(tokens) - 1)
            if (
                length > longest
                and length >= saved.shortest_prefix
                and max(len(saved.tokens), len(tokens)) <= room
                and self.host.beats_prefill(self.pool, length - to_beat, saved.state.nbytes)
            ):
                best, longest = saved, length
        return best, longest

    def _restore(self, saved: SavedSequence, length: int) -> KvSequence:
        pool = self.pool
        self.make_room(len(saved.tokens))
        self._ensure_free_id()
        sequence = self.host.restore(saved)
        pool.roll_back(sequence, length)
        # A restore fills new cells. If the pool already has the prefix, that copy is shared.
        if not (saved.shortest_prefix or pool.limits.is_recurrent):
            hit = self.find(saved.scope, sequence.tokens)
            if hit.source and not pool.shortest_prefix(hit.source):
                pool.share_prefix(sequence, hit.source, hit.length)
        return sequence

    def _fork(self, source: KvSequence, length: int) -> KvSequence:
        if source in self._cached and length == source.length:
            self._touch(source)
        if self._ensure_free_id(sparing=source):
            return self.pool.fork(source, length)
        self._take(source)  # no id is left for a copy, so the request takes over the cached one
        self.pool.roll_back(source, length)
        return source

    def _keep(self, scope: str, sequence: KvSequence) -> None:
        """Caches a sequence, without duplicates: of two where one can be rolled back to the other,
        only the longer is kept."""
        pool = self.pool
        for other in self.cached_in(scope):
            common = common_length(other.tokens, sequence.tokens)
            if common == sequence.length and common >= pool.shortest_prefix(other):
                pool.release(sequence)
                return self._touch(other)
            if common == other.length and common >= pool.shortest_prefix(sequence):
                self._remove(other)
        pool.pin(sequence, False)
        self._cached[sequence] = _Entry(scope, prefix_hashes(scope, sequence.tokens))
        self._changes += 1
        return None

    def _ensure_free_id(self, sparing: KvSequence | None = None) -> bool:
        """Evicts the least recently used sequence if no id is free. Returns whether one is now."""
        if not self.pool.free_ids and (others := [s for s in self._cached if s is not sparing]):
            self._evict(others[0])
        return self.pool.free_ids > 0

    def _touch(self, sequence: KvSequence) -> None:
        self._cached[sequence] = self._cached.pop(sequence)

    def _offload(self, sequence: KvSequence) -> None:
        entry = self._cached[sequence]
        if not entry.was_offloaded:
            entry.was_offloaded = True
            self.host.save(self.pool, entry.scope, sequence, entry.hashes)

    def _take(self, sequence: KvSequence) -> None:
        self._offload(sequence)
        del self._cached[sequence]
        self._changes += 1
        self.pool.pin(sequence, True)

    def _evict(self, sequence: KvSequence) -> None:
        self._offload(sequence)
        self._remove(sequence)

    def _remove(self, sequence: KvSequence) -> None:
        del self._cached[sequence]
        self._changes += 1
        self.pool.release(sequence)
