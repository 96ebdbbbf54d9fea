"""Gives all passes of a draft model one shape, on a GPU that replays a repeated one.

Left alone, they alternate: a step's first pass has two tokens for a slot whose draft was accepted
whole, the others have one, and slots drop out. So every sequence gets a span of the same width in
every pass, made up with tokens that it has seen already and now computes again.
"""

from collections.abc import Collection, Iterable

from worker.costs.average import MovingAverage
from worker.costs.load import Streak
from worker.kv.pool import Feed, KvPool, KvSequence

# Each width, and the share of a replay's saving that its extra tokens may cost. The wider also
# holds a few tokens that another drafter got right.
_WIDTHS = (4, 0.25), (2, 0.75)
_STEPS_AT_WIDTH = 256  # a change of width is a change of shape, so it is seldom reconsidered


class SteadyPasses:
    def __init__(self, pool: KvPool) -> None:
        self.width = 0  # of every span, or 0 where that does not pay
        self.seconds = 0.0  # of a pass at that width
        self._pool, self._costs = pool, pool.costs
        self._replays = bool(pool.costs.device and pool.costs.device.replay_saving)
        self._steps, self._passes = Streak(), Streak()
        self._saving = MovingAverage(0.05, pool.costs.graph_reuse_seconds)

    def begin_step(self, sequences: Collection[KvSequence]) -> None:
        if not (self._replays and sequences):
            return
        costs, count = self._costs, len(sequences)
        context = sum(sequence.length for sequence in sequences)

        def seconds(width: int) -> float:
            per_cell = width * costs.per_attended_cell + costs.per_context_cell
            return costs.seconds(width * count) + context * per_cell

        if self._steps.add(count) % _STEPS_AT_WIDTH == 0:
            saving = costs.graph_reuse_seconds
            paying = (w for w, share in _WIDTHS if seconds(w) - seconds(1) < share * saving)
            self.width = next(paying, 0)
        self.seconds = seconds(self.width) - min(self._saving.value, costs.graph_reuse_seconds)

    def fill(self, feeds: list[Feed], sequences: Iterable[KvSequence]) -> list[Feed]:
        """Returns the feeds at the steady width, and then one for each other sequence. Where that
        cannot be, as in a prefill, it returns them as they are."""
        if not (width := self.width):
            return feeds
        fed = {feed.sequence for feed in feeds}
        idle = (Feed(each, [], 1) for each in sequences if each not in fed)
        batch = [*feeds, *filter(self._can_widen, idle)]
        room = min(self._pool.model.max_batch_size, self._pool.free_cells)
        fits = width * len(batch) <= room and all(map(self._can_widen, batch))
        repeats = self._passes.add(len(batch) if fits else object())
        self._saving.add(self._costs.saving(repeats))
        return [self._widen(feed) for feed in batch] if fits else feeds

    def _can_widen(self, feed: Feed) -> bool:
        """A sliding window limits how far a sequence can go back."""
        spare = feed.sequence.length - self._pool.shortest_prefix(feed.sequence)
        return feed.outputs > 0 and 0 <= self.width - len(feed.tokens) <= spare

    def _widen(self, feed: Feed) -> Feed:
        sequence = feed.sequence
        start = sequence.length + len(feed.tokens) - self.width
        tokens = [*sequence.tokens[start:], *feed.tokens]
        self._pool.roll_back(sequence, start)
        return Feed(sequence, tokens, feed.outputs)
