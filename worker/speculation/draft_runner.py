"""Runs a draft model's passes, for a worker's own drafter and for `paceline drafter` alike."""

from collections.abc import Callable, Sequence

from worker.backend.protocol import Logits
from worker.costs.average import MovingAverage
from worker.kv.cache import Match, PrefixCache
from worker.kv.pool import Feed, KvSequence

# A request gets a sequence only with room to grow by this much, so that its prefill is not wasted.
HEADROOM_CELLS = 64
# One sample may double the host's time, or raise it by this much, so that a stall does little.
_LEAST_RISE_SECONDS = 0.0001


class DraftRunner:
    def __init__(self, cache: PrefixCache) -> None:
        self.cache, self.pool = cache, cache.pool
        self.host_seconds = MovingAverage(0.1)  # for each draft token, outside the model's pass

    @property
    def max_tokens(self) -> int:
        """The most tokens that the next pass can take."""
        return min(self.pool.model.max_batch_size, self.pool.free_cells)

    def open(self, scope: str, text: list[int], match: Match, room: int) -> KvSequence | None:
        """Returns a sequence with the text's cached prefix, if the text fits in `room` cells."""
        fits = len(text) - match.pinned_length <= room
        return self.cache.open(scope, text, match, room) if fits else None

    def run(
        self, feeds: Sequence[Feed], sample: Callable[[list[Logits]], None], started_at: float
    ) -> None:
        """Runs one pass, and gives each feed's logits to `sample`. All other time since
        `started_at` counts as the host's."""
        self.cache.make_room(sum(len(feed.tokens) for feed in feeds))
        before = self.pool.clock()
        logits = self.pool.run(feeds)
        pass_seconds = self.pool.clock() - before
        sample(logits)
        if tokens := sum(feed.outputs for feed in feeds):
            seconds = (self.pool.clock() - started_at - pass_seconds) / tokens
            most_rise = max(self.host_seconds.value, _LEAST_RISE_SECONDS)
            self.host_seconds.add(seconds, most_rise=most_rise)
