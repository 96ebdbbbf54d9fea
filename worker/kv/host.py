"""The prompt cache's second tier: evicted sequences of target and draft, saved in host memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from worker.backend.protocol import SequenceState
from worker.costs.average import MovingAverage
from worker.kv.pool import KvPool, KvSequence
from worker.kv.token_lists import agree_at, common_length

_INITIAL_BYTES_PER_SECOND = 2e9
_MIN_TIMED_BYTES = 2**20  # a smaller copy's time says little about the bandwidth


@dataclass(eq=False, frozen=True)
class SavedSequence:
    pool: KvPool
    scope: str
    tokens: list[int]
    shortest_prefix: int
    state: SequenceState
    hashes: list[str]


class HostTier:
    def __init__(self, capacity: float, spare_bytes: Callable[[], float] | None = None) -> None:
        """`spare_bytes` returns the host's free memory, which may allow less than `capacity`."""
        self.size = 0
        self.changes = 0
        self.capacity = capacity
        self._spare_bytes = spare_bytes
        self._saved: dict[SavedSequence, None] = {}  # least recently used first
        self._seconds_per_byte = MovingAverage(weight=0.3, value=1 / _INITIAL_BYTES_PER_SECOND)

    def entries(self, pool: KvPool, scope: str | None = None) -> list[SavedSequence]:
        return [s for s in self._saved if s.pool is pool and scope in (None, s.scope)]

    def save(self, pool: KvPool, scope: str, sequence: KvSequence, hashes: list[str]) -> None:
        """Saves a sequence, unless prefilling its unshared tokens beats a copy out and back."""
        size = pool.model.memory.state_size(sequence.id) if self.capacity else 0
        # A recurrent state is never shared, whatever tokens it has in common with others.
        own = sequence.length - (0 if pool.limits.is_recurrent else pool.shared_length(sequence))
        if not (0 < size <= self.capacity and self.beats_prefill(pool, own, 2 * size)):
            return
        shortest = pool.shortest_prefix(sequence, if_saved=True)
        for older in self.entries(pool, scope):  # saved prefixes of this one become redundant
            length = len(older.tokens)
            is_likely = length >= shortest and agree_at(older.tokens, sequence.tokens, length - 1)
            if is_likely and common_length(older.tokens, sequence.tokens) == length:
                self._drop(older)
        room = self.capacity
        if self._spare_bytes:
            room = min(room, self.size + self._spare_bytes())
        while self._saved and self.size + size > room:
            self._drop(next(iter(self._saved)))
        if size <= room:
            with self._timing(pool, size):
                state = pool.model.memory.save(sequence.id)
            saved = SavedSequence(pool, scope, list(sequence.tokens), shortest, state, hashes)
            self._saved[saved] = None
            self.size += state.nbytes
            self.changes += 1

    def restore(self, saved: SavedSequence) -> KvSequence:
        if saved in self._saved:
            self._saved[saved] = self._saved.pop(saved)
        with self._timing(saved.pool, saved.state.nbytes):
            return saved.pool.restore(saved.state, saved.tokens)

    def beats_prefill(self, pool: KvPool, tokens: int, size: int) -> bool:
        """Whether copying `size` bytes is quicker than prefilling `tokens` tokens."""
        return size * self._seconds_per_byte.value < tokens * pool.prefill_costs.token_seconds

    def forget(self, pool: KvPool, scope: str) -> None:
        for saved in self.entries(pool, scope):
            self._drop(saved)

    def _drop(self, saved: SavedSequence) -> None:
        del self._saved[saved]
        self.size -= saved.state.nbytes
        self.changes += 1

    @contextmanager
    def _timing(self, pool: KvPool, size: int) -> Iterator[None]:
        start = pool.clock()
        yield
        if size >= _MIN_TIMED_BYTES:
            # One stall must not make copies look so slow that none is made, or timed, again.
            average = self._seconds_per_byte
            average.add((pool.clock() - start) / size, max_rise=average.value)
