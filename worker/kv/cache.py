"""The prompt cache: a request's sequence stays in the pool afterwards, until its cells are needed.

A new request shares the cells of the longest matching prefix among running and cached sequences,
or restores one from host memory. It matches only within its scope, such as one API key's requests.

Where windowed layers have a pool of their own, a prefix also needs its last window. So snapshots
hold the windows at likely places, and a cached sequence whose window must go saves it to the host.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from common.protocol.prefixes import length_of, prefix_hashes
from worker.kv.host import HostTier, SavedSequence
from worker.kv.pool import KvPool
from worker.kv.sequence import KvSequence
from worker.kv.tiles import as_routed, to_edge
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
    window: SavedSequence | None = None  # the window at `length`, if the source has lost it


def _reusable_length(cached: list[int], tokens: list[int]) -> int:
    return to_edge(tokens, min(common_length(cached, tokens), len(tokens) - 1))


class PrefixCache:
    def __init__(self, pool: KvPool, host: HostTier | None = None) -> None:
        self.pool = pool
        self.host = host or HostTier(0)
        self._running: dict[KvSequence, str] = {}  # with their scopes
        self._cached: dict[KvSequence, _Entry] = {}  # least recently used first
        self._published: dict[KvSequence, list[str]] = {}  # prefix hashes of running ones
        self._snapshots_due: dict[KvSequence, set[int]] = {}  # lengths, by running sequence
        self.changes = 0
        self._hashes, self._hashed_at = frozenset[str](), (0, 0)

    @property
    def running(self) -> list[KvSequence]:
        return list(self._running)

    @property
    def cached(self) -> list[KvSequence]:
        return list(self._cached)

    def find(self, scope: str, tokens: list[int]) -> CacheHit:
        """Finds the longest reusable prefix. The last token is left out, as it must give logits."""
        pool, matches = self.pool, self._matches(scope, tokens)
        longest = next(iter(matches), CacheHit())
        usable = (m for m in matches if m.source and m.length >= pool.shortest_prefix(m.source))
        best = next(usable, CacheHit())
        window, length = self._find_window(scope, tokens, best.length, longest.length)
        if window:
            pinned = min(longest.pinned_length, length)
            best = CacheHit(longest.source, length, pinned, window=window)
        return best._replace(common_length=longest.length)

    def open(self, scope: str, tokens: list[int], hit: CacheHit, room: int) -> KvSequence:
        """Starts a sequence from `hit`, or from a longer one in host memory that fits `room`."""
        saved, length = self._find_saved(scope, tokens, hit.length, room)
        window = hit.window
        if saved:
            window, _ = self._find_window(scope, tokens, hit.length, length)
            sequence = self._restore(saved, length)
        elif hit.source:
            sequence = self._fork(hit.source, hit.length)
        else:
            self._ensure_free_id()
            sequence = self.pool.open()
        self._running[sequence] = scope
        if window:
            self.pool.drop_window(sequence)
            self._make_window_room(min(len(window.tokens), self.pool.limits.window))
            self.host.restore_window(window, sequence)
        assert sequence.length >= self.pool.shortest_prefix(sequence)
        return sequence

    def close(self, sequence: KvSequence, *, keep: bool = True) -> None:
        if keep:
            self._take_due_snapshots()
        self._snapshots_due.pop(sequence, None)
        scope = self._running.pop(sequence)
        self.changes += self._published.pop(sequence, None) is not None
        if keep and sequence.length:
            self._keep(scope, sequence)
        else:
            self.pool.release(sequence)

    def add_hashes(self, sequence: KvSequence) -> None:
        """Adds a running sequence to `hashes`. A regenerate can be queued before the Stop of its
        predecessor takes effect, and should still be routed to this worker."""
        scope = self._running[sequence]
        self._published[sequence] = prefix_hashes(scope, as_routed(sequence.tokens))
        self.changes += 1

    def snapshot(self, sequence: KvSequence, length: int) -> None:
        """Caches a copy of a running sequence, for a model that cannot roll back to this point."""
        if self._ensure_free_id():
            self._keep(self._running[sequence], self.pool.fork(sequence, length))

    def hold_windows(self, sequence: KvSequence, lengths: Iterable[int]) -> None:
        """Has a running sequence snapshotted at these lengths, if it could lose its window there.
        That takes no pass of its own: the window is still whole after the pass that reaches it."""
        if self.pool.windows:
            due = self._snapshots_due.setdefault(sequence, set())
            due.update(length for length in lengths if length > sequence.length)

    def make_room(self, cells: int) -> None:
        """Empties `cells` cells by evicting the least recently used sequences, from their ends."""
        self._make_cell_room(cells)
        self._make_window_room(cells)

    def take_tail(self, sequence: KvSequence, start: int) -> None:
        """Hands a cached sequence's cells from `start` on to the caller, who will shift them. No
        request may hold those cells, and cached sequences that share them are evicted."""
        cell = sequence.cell_ids[start]
        for other in [other for other in self._cached if other is not sequence]:
            if other.length > start and other.cell_ids[start] == cell:
                self._evict(other)
        self._take(sequence)
        self.pool.drop_front(sequence, start)

    def evict_for(self, seconds: float) -> None:
        """Moves cached sequences to the host tier, until none is left or the time is up."""
        self._take_due_snapshots()
        deadline = self.pool.clock() + seconds
        while self._cached and self.pool.clock() < deadline:
            self._evict(next(iter(self._cached)))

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
        if self._hashed_at != (now := (self.changes, self.host.changes)):
            lists = [*self._published.values(), *(entry.hashes for entry in self._cached.values())]
            lists += [saved.hashes for saved in self.host.entries(self.pool)]
            self._hashes, self._hashed_at = frozenset[str]().union(*lists), now
        return self._hashes

    def _matches(self, scope: str, tokens: list[int]) -> list[CacheHit]:
        """Returns each sequence's common prefix: longest first, and then by pinned cells."""
        running = [sequence for sequence, its in self._running.items() if its == scope]
        matches = []
        for sequence in running + self.cached_in(scope):
            if length := _reusable_length(sequence.tokens, tokens):
                pinned = min(self.pool.pinned_length(sequence), length)
                matches.append(CacheHit(sequence, length, pinned))
        return sorted(matches, key=lambda match: (-match.length, -match.pinned_length))

    def _find_window(
        self, scope: str, tokens: list[int], to_beat: int, most: int
    ) -> tuple[SavedSequence | None, int]:
        """Finds the longest saved window that is worth restoring, and its length."""
        if self.pool.windows and most > to_beat:
            saved, length = self.host.find_window(self.pool, scope, tokens, to_beat, most)
            if saved and self.host.beats_prefill(self.pool, length - to_beat, saved.state.nbytes):
                return saved, length
        return None, to_beat

    def _find_saved(
        self, scope: str, tokens: list[int], to_beat: int, room: int
    ) -> tuple[SavedSequence | None, int]:
        """Finds the host tier's longest match that is worth restoring, and its length."""
        best, longest = None, to_beat
        for saved in self.host.entries(self.pool, scope):
            if saved.is_window or not agree_at(saved.tokens, tokens, to_beat):
                continue
            length = _reusable_length(saved.tokens, tokens)
            if self.pool.windows:
                _, length = self._find_window(scope, tokens, to_beat, length)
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
        self._make_cell_room(len(saved.tokens))
        self._ensure_free_id()
        sequence = self.host.restore(saved)
        pool.truncate(sequence, length)
        # A restore fills new cells. If the pool already has the prefix, that copy is shared.
        if not (saved.shortest_prefix or pool.limits.is_recurrent):
            for source, common, *_ in self._matches(saved.scope, sequence.tokens):
                if source and (pool.windows or not pool.shortest_prefix(source)):
                    pool.share_prefix(sequence, source, common)
                    break
        return sequence

    def _make_cell_room(self, cells: int) -> None:
        pool = self.pool
        while (lacking := cells - pool.empty_cells) > 0:
            oldest = next(iter(self._cached))
            length = to_edge(oldest.tokens, oldest.length - max(lacking, _MIN_EVICTED_CELLS))
            shortest = max(pool.shared_length(oldest), pool.shortest_prefix(oldest))
            if length > shortest and not pool.windows:
                self._offload(oldest)
                pool.roll_back(oldest, length)
                entry, kept = self._cached[oldest], len(as_routed(oldest.tokens))
                entry.hashes = [each for each in entry.hashes if length_of(each) <= kept]
                self.changes += 1
            else:
                self._evict(oldest)

    def _make_window_room(self, cells: int) -> None:
        """Empties windowed cells: those that have left their windows, and then the windows of the
        least recently used sequences. The pool is sized so that running ones always fit."""
        if not (windows := self.pool.windows):
            return
        self._take_due_snapshots()
        while not windows.trim(cells):
            oldest = next(each for each in self._cached if windows.count(each.id))
            is_saved = self._offload_window(oldest)
            if not is_saved or self.pool.shared_length(oldest) == oldest.length:
                self._evict(oldest)

    def _take_due_snapshots(self) -> None:
        for sequence, due in self._snapshots_due.items():
            for length in sorted(each for each in due if each <= sequence.length):
                due.remove(length)
                self.snapshot(sequence, length)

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
        # Of a windowed sequence, only what a saved window would have is sure to last.
        shortest = partial(pool.shortest_prefix, if_saved=pool.windows is not None)
        for other in self.cached_in(scope):
            common = common_length(other.tokens, sequence.tokens)
            if common == sequence.length and common >= shortest(other):
                pool.release(sequence)
                return self._touch(other)
            has_no_window = pool.windows and not pool.windows.count(other.id)
            if common == other.length and (has_no_window or common >= shortest(sequence)):
                self._remove(other)
        pool.pin(sequence, False)
        self._cached[sequence] = _Entry(scope, prefix_hashes(scope, as_routed(sequence.tokens)))
        self.changes += 1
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
            self._offload_window(sequence)
            self.host.save(self.pool, entry.scope, sequence, entry.hashes)

    def _offload_window(self, sequence: KvSequence) -> bool:
        """Moves a cached sequence's window, if it has one, to the host tier. Returns whether that
        has taken it."""
        pool = self.pool
        if not (pool.windows and pool.windows.count(sequence.id)):
            return False
        is_saved = self.host.save_window(pool, self._cached[sequence].scope, sequence)
        pool.drop_window(sequence)
        return is_saved

    def _take(self, sequence: KvSequence) -> None:
        self._offload(sequence)
        del self._cached[sequence]
        self.changes += 1
        self.pool.pin(sequence, True)

    def _evict(self, sequence: KvSequence) -> None:
        self._offload(sequence)
        self._remove(sequence)

    def _remove(self, sequence: KvSequence) -> None:
        del self._cached[sequence]
        self.changes += 1
        self.pool.release(sequence)
