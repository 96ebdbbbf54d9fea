"""Runs a draft model's passes, for a worker's own drafter and for `paceline drafter` alike."""

from collections.abc import Callable, Sequence

from worker.backend.protocol import Logits
from worker.costs.average import MovingAverage
from worker.kv.cache import CacheHit, PrefixCache
from worker.kv.sequence import Feed, KvSequence

# A request gets a sequence only with room to grow by this much, so that its prefill is not wasted.
HEADROOM_CELLS = 64


class DraftRunner:
    def __init__(self, cache: PrefixCache) -> None:
        self.cache, self.pool = cache, cache.pool
        self.overhead = MovingAverage(0.1)  # for each draft token, outside the model's pass

    @property
    def max_tokens(self) -> int:
        """The most tokens that the next pass can take."""
        return min(self.pool.model.max_batch_size, self.pool.free_cells)

    def open(self, scope: str, context: list[int], hit: CacheHit, room: int) -> KvSequence | None:
        """Returns a sequence with the cached prefix, or None if `room` cells are too few."""
        fits = len(context) - hit.pinned_length <= room
        return self.cache.open(scope, context, hit, room) if fits else None

    def run(
        self, feeds: Sequence[Feed], sample: Callable[[list[Logits]], None], started_at: float
    ) -> None:
        """Runs one pass, and gives each feed's logits to `sample`. All other time since
        `started_at` counts as overhead."""
        self.cache.make_room(sum(len(feed.tokens) for feed in feeds))
        before = self.pool.clock()
        logits = self.pool.run(feeds)
        pass_seconds = self.pool.clock() - before
        sample(logits)
        if tokens := sum(feed.outputs for feed in feeds):
            seconds = (self.pool.clock() - started_at - pass_seconds) / tokens
            self.overhead.add_seconds(seconds)
