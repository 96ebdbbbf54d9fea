"""The cache's second tier: copies of sequences in host memory, for target and draft alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from worker.backend.protocol import State
from worker.kv.pool import KvPool, KvSequence
from worker.kv.token_lists import agree_at, common_length

_FIRST_BYTES_A_SECOND = 2e9
_SPEED_TRACKING = 0.3
_LEAST_TIMED_BYTES = 2**20


@dataclass(eq=False, frozen=True)
class Saved:
    pool: KvPool
    scope: str
    tokens: list[int]
    least_length: int
    state: State
    hashes: list[str]


class HostTier:
    def __init__(self, capacity: float, spare_bytes: Callable[[], float] | None = None) -> None:
        """`spare_bytes` tells what the host can give at the moment, whatever the capacity."""
        self.size = 0
        self.changes = 0
        self.capacity = capacity
        self._spare_bytes = spare_bytes
        self._saved: dict[Saved, None] = {}  # least recently used first
        self._seconds_a_byte = 1 / _FIRST_BYTES_A_SECOND

    def entries(self, pool: KvPool, scope: str | None = None) -> list[Saved]:
        return [s for s in self._saved if s.pool is pool and scope in (None, s.scope)]

    def save(self, pool: KvPool, scope: str, sequence: KvSequence, hashes: list[str]) -> None:
        """Unless reading its own cells again would be quicker than a copy each way."""
        size = pool.model.memory.state_size(sequence.id) if self.capacity else 0
        # A running state is its own, whatever tokens it has in common with others.
        own = sequence.length - (pool.shared_length(sequence) if pool.limits.undo is None else 0)
        if not (0 < size <= self.capacity and self.is_quicker(pool, own, 2 * size)):
            return
        least = pool.least_length(sequence, once_saved=True)
        for older in self.entries(pool, scope):
            length = len(older.tokens)
            is_likely = length >= least and agree_at(older.tokens, sequence.tokens, length - 1)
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
            self._saved[Saved(pool, scope, list(sequence.tokens), least, state, hashes)] = None
            self.size += state.nbytes
            self.changes += 1

    def restore(self, saved: Saved) -> KvSequence:
        if saved in self._saved:
            self._saved[saved] = self._saved.pop(saved)
        with self._timing(saved.pool, saved.state.nbytes):
            return saved.pool.restore(saved.state, saved.tokens)

    def is_quicker(self, pool: KvPool, tokens: int, size: int) -> bool:
        """Whether copying so many bytes beats reading so many tokens."""
        return size * self._seconds_a_byte < tokens * pool.prefill_costs.token_seconds

    def forget(self, pool: KvPool, scope: str) -> None:
        for saved in self.entries(pool, scope):
            self._drop(saved)

    def _drop(self, saved: Saved) -> None:
        del self._saved[saved]
        self.size -= saved.state.nbytes
        self.changes += 1

    @contextmanager
    def _timing(self, pool: KvPool, size: int) -> Iterator[None]:
        start = pool.clock()
        yield
        if size >= _LEAST_TIMED_BYTES:
            # One stall must not make copies look so dear that none is ever timed again.
            measured = min((pool.clock() - start) / size, 2 * self._seconds_a_byte)
            self._seconds_a_byte += _SPEED_TRACKING * (measured - self._seconds_a_byte)
