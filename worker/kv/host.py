"""The prompt cache's second tier: evicted sequences of target and draft, saved in host memory.

Where windowed layers have a pool of their own, a sequence's last window is saved apart from the
rest, as a *saved window*. It lets any sequence that has the same tokens be continued from there.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from worker.backend.protocol import SequenceState
from worker.costs.average import MovingAverage
from worker.costs.timing import MIN_TIMED_BYTES
from worker.kv.pool import KvPool
from worker.kv.sequence import KvSequence
from worker.kv.token_lists import agree_at, common_length

# Every reply waits for a copy, and a worker whose step takes a minute is taken to have hung.
LONGEST_COPY_SECONDS = 10.0

_INITIAL_BYTES_PER_SECOND = 2e9
_NO_STATE: SequenceState = np.empty(0, np.uint8)


@dataclass(eq=False, frozen=True)
class SavedSequence:
    pool: KvPool
    scope: str
    tokens: list[int]
    shortest_prefix: int
    state: SequenceState
    hashes: list[str]
    is_window: bool = False

    def covers(self, other: "SavedSequence") -> bool:
        """Whether the other is redundant, since this one can be rolled back to it."""
        length = len(other.tokens)
        return (
            other.is_window == self.is_window
            and length >= self.shortest_prefix
            and agree_at(other.tokens, self.tokens, length - 1)
            and common_length(other.tokens, self.tokens) == length
        )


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
        # A recurrent state is never shared, whatever tokens it has in common with others.
        own = sequence.length - (0 if pool.limits.is_recurrent else pool.shared_length(sequence))
        shortest = 0 if pool.windows else pool.shortest_prefix(sequence, if_saved=True)
        entry = SavedSequence(pool, scope, list(sequence.tokens), shortest, _NO_STATE, hashes)
        self._save(entry, sequence, own)

    def save_window(self, pool: KvPool, scope: str, sequence: KvSequence) -> bool:
        """Saves a sequence's last window. Returns whether the tier now has it."""
        tokens, shortest = list(sequence.tokens), pool.shortest_prefix(sequence, if_saved=True)
        known, _ = self.find_window(pool, scope, tokens, len(tokens) - 1, len(tokens))
        if known:
            self._touch(known)
            return True
        entry = SavedSequence(pool, scope, tokens, shortest, _NO_STATE, [], is_window=True)
        return self._save(entry, sequence, len(tokens))

    def find_window(
        self, pool: KvPool, scope: str, tokens: list[int], to_beat: int, most: int
    ) -> tuple[SavedSequence | None, int]:
        """Finds the saved window for the longest prefix of `tokens`, above `to_beat` and up to
        `most`. Returns it and that length, or None and `to_beat`."""
        best, longest = None, to_beat
        for saved in self.entries(pool, scope):
            if saved.is_window and agree_at(saved.tokens, tokens, longest):
                length = min(common_length(saved.tokens, tokens), most)
                if length > longest and length >= saved.shortest_prefix:
                    best, longest = saved, length
        return best, longest

    def restore(self, saved: SavedSequence) -> KvSequence:
        self._touch(saved)
        with self._timing(saved.pool, saved.state.nbytes):
            return saved.pool.restore(saved.state, saved.tokens)

    def restore_window(self, saved: SavedSequence, sequence: KvSequence) -> None:
        self._touch(saved)
        with self._timing(saved.pool, saved.state.nbytes):
            saved.pool.restore_window(
                sequence, saved.state, saved.shortest_prefix, len(saved.tokens)
            )

    def has_spare(self, size: int) -> bool:
        """Whether the host has so many bytes free, beside what the tier holds."""
        return not self._spare_bytes or size <= self._spare_bytes()

    def copy_seconds(self, pool: KvPool, size: int) -> float:
        return size * max(self._seconds_per_byte.value, pool.device_costs.per_copied_byte)

    def seconds_out_and_back(
        self, pool: KvPool, sequence: KvSequence, size: int, *, is_partial: bool = False
    ) -> float:
        """The time to save a sequence of `size` bytes and to restore it. It is infinite if saving
        would pause the worker for too long."""
        back = self.copy_seconds(pool, size)
        out = back + pool.scatter_seconds(sequence, is_partial=is_partial)
        return out + back if out <= LONGEST_COPY_SECONDS else math.inf

    def beats_prefill(self, pool: KvPool, tokens: int, size: int) -> bool:
        """Whether copying `size` bytes is quicker than prefilling `tokens` tokens."""
        return self.copy_seconds(pool, size) < tokens * pool.prefill_costs.token_seconds

    def forget(self, pool: KvPool, scope: str) -> None:
        for saved in self.entries(pool, scope):
            self._drop(saved)

    def _save(self, entry: SavedSequence, sequence: KvSequence, spared_tokens: int) -> bool:
        """Fills in an entry's state and keeps it, if there is room and the copies would pay."""
        pool, is_partial = entry.pool, entry.is_window
        memory = pool.model.memory
        size = memory.state_size(sequence.id, is_partial=is_partial) if self.capacity else 0
        seconds = self.seconds_out_and_back(pool, sequence, size, is_partial=is_partial)
        prefill = spared_tokens * pool.prefill_costs.token_seconds
        if not (0 < size <= self.capacity and seconds < prefill):
            return False
        for older in self.entries(pool, entry.scope):
            if entry.covers(older):
                self._drop(older)
        room = self.capacity
        if self._spare_bytes:
            room = min(room, self.size + self._spare_bytes())
        while self._saved and self.size + size > room:
            self._drop(next(iter(self._saved)))
        if size <= room:
            with self._timing(pool, size):
                state = memory.save(sequence.id, is_partial=is_partial)
            self._saved[replace(entry, state=state)] = None
            self.size += state.nbytes
            self.changes += 1
        return size <= room

    def _touch(self, saved: SavedSequence) -> None:
        if saved in self._saved:
            self._saved[saved] = self._saved.pop(saved)

    def _drop(self, saved: SavedSequence) -> None:
        del self._saved[saved]
        self.size -= saved.state.nbytes
        self.changes += 1

    @contextmanager
    def _timing(self, pool: KvPool, size: int) -> Iterator[None]:
        start = pool.clock()
        yield
        if size >= MIN_TIMED_BYTES:
            # One stall must not make copies look so slow that none is made, or timed, again.
            average = self._seconds_per_byte
            average.add((pool.clock() - start) / size, max_rise=average.value)
