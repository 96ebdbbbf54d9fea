"""Keeps cached sequences from slowing running ones, on backends whose attention is *dense*: every
token attends to all cells up to the highest in use, whichever sequences hold them.

Clearing the pool has a price too, and a short reply may end before that pays. So idle cells stay
until they have cost as much as clearing them would, which at worst doubles the best possible cost.
"""

from worker.backend.protocol import CELL_STEP
from worker.kv.cache import PrefixCache
from worker.kv.host import LONGEST_COPY_SECONDS
from worker.kv.sequence import KvSequence


class IdleSweeper:
    def __init__(self, cache: PrefixCache) -> None:
        self._cache, self._pool, self._host = cache, cache.pool, cache.host
        self._price, self._priced_at = 0.0, 0

    def sweep(self, *, may_compact: bool = True) -> None:
        """Evicts all cached sequences and moves the running ones to the lowest cells, if that is
        due. Call it between steps, when no draft is waiting to be rolled back."""
        cache, pool = self._cache, self._pool
        if not (pool.idle_seconds and pool.idle_cells > CELL_STEP and (running := cache.running)):
            return
        if pool.idle_seconds < self._price and self._priced_at == cache.changes:
            return  # pricing scans the whole pool, so it is not done at every step
        sizes = {each: pool.model.memory.state_size(each.id) for each in running}
        moving = sum(self._host.seconds_out_and_back(pool, *each) for each in sizes.items())
        self._price = min(moving, LONGEST_COPY_SECONDS) + sum(map(self._loss, cache.cached))
        self._priced_at = cache.changes
        if pool.idle_seconds < self._price:
            return
        cache.evict_for(LONGEST_COPY_SECONDS)
        if cache.cached:
            return  # the next step goes on with them
        can_move = moving <= LONGEST_COPY_SECONDS and self._host.has_spare(sum(sizes.values()))
        if may_compact and can_move and pool.idle_cells > CELL_STEP:
            pool.compact(running)
        pool.idle_seconds = 0.0

    def _loss(self, sequence: KvSequence) -> float:
        """The seconds that evicting a sequence would cost, if it is then wanted again."""
        pool = self._pool
        own_tokens = sequence.length - pool.pinned_length(sequence)
        prefill = own_tokens * pool.prefill_costs.token_seconds
        size = pool.model.memory.state_size(sequence.id)
        # Under --swa-full a saved sequence keeps only its last window, so a regenerate is lost.
        loses_windows = not pool.windows and sequence.length > pool.limits.window > 0
        if size > self._host.capacity or loses_windows:
            return prefill
        return min(prefill, self._host.seconds_out_and_back(pool, sequence, size))
