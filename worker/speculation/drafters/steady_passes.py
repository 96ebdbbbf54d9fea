"""Gives a draft model's passes one shape, or at least equal spans, on a GPU where that is cheaper.

Left alone, they alternate: a step's first pass has two tokens for a slot whose draft was accepted
whole, the others have one, and slots drop out. So every sequence gets a span of the same width in
every pass, made up with tokens that it has seen already and now computes again.
"""

from collections.abc import Collection, Iterable, Sequence

from worker.costs.average import MovingAverage
from worker.costs.load import Streak
from worker.kv.pool import KvPool
from worker.kv.sequence import Feed, KvSequence

# Each width, and the share of a replay's saving that its extra tokens may cost. The wider also
# holds a few tokens that another drafter got right.
_WIDTHS = (4, 0.25), (2, 0.75)
_STEPS_AT_WIDTH = 256  # a change of width is a change of shape, so it is seldom reconsidered


class SteadyPasses:
    def __init__(self, pool: KvPool) -> None:
        self.width = 0  # of every span, or 0 where a steady shape does not pay
        self.seconds = 0.0  # of a pass at that width
        self.surcharge = MovingAverage(0.05)  # that unequal spans have lately added to a pass
        self._pool, self._costs = pool, pool.costs
        self._is_recurrent = pool.limits.is_recurrent  # so it cannot compute a token again
        self._replays_graphs = bool(pool.device_costs.replay_saving) and not self._is_recurrent
        self._steps, self._passes = Streak(), Streak()
        self._saving = MovingAverage(0.05, pool.costs.graph_reuse_seconds)

    def begin_step(self, sequences: Collection[KvSequence]) -> None:
        if not (self._replays_graphs and sequences):
            return
        saving = self._costs.graph_reuse_seconds
        if self._steps.add(len(sequences)) % _STEPS_AT_WIDTH == 0:
            least = self._seconds(sequences, 1)
            paying = (
                w for w, part in _WIDTHS if self._seconds(sequences, w) < least + part * saving
            )
            self.width = next(paying, 0)
        self.seconds = self._seconds(sequences, self.width) - min(self._saving.value, saving)

    def fill(self, feeds: list[Feed], sequences: Iterable[KvSequence]) -> list[Feed]:
        """Returns a batch that starts with these feeds, widened where that pays."""
        if self._is_recurrent and all(feed.outputs for feed in feeds):
            self.surcharge.add(self._costs.split_seconds([len(feed.tokens) for feed in feeds]))
        if self.width:
            fed = {feed.sequence for feed in feeds}
            idle = (Feed(each, [], 1) for each in sequences if each not in fed)
            batch = [*feeds, *(each for each in idle if self._can_widen([each], self.width))]
            fits = self._can_widen(batch, self.width)
            self._saving.add(self._costs.saving(self._passes.add(len(batch) if fits else object())))
            if fits:
                self.surcharge.add(0.0)
                return self._widen(batch, self.width)
        return self._equalize(feeds) if self._costs.per_foreign_cell else feeds

    def _equalize(self, feeds: list[Feed]) -> list[Feed]:
        """Widens the feeds to the longest, if that costs less than attending to foreign cells."""
        costs, sequences = self._costs, [feed.sequence for feed in feeds]
        lengths = [len(feed.tokens) for feed in feeds]
        size, width, context = sum(lengths), max(lengths), sum(s.length for s in sequences)
        foreign = size * context * (1 - 1 / len(feeds)) * costs.per_foreign_cell
        extra = self._seconds(sequences, width) - costs.seconds(size, context // len(feeds))
        if width == min(lengths):
            self.surcharge.add(0.0)
        elif extra < foreign and self._can_widen(feeds, width):
            self.surcharge.add(max(extra, 0.0))
            return self._widen(feeds, width)
        elif all(feed.outputs for feed in feeds):  # a prefill is priced as catching up
            self.surcharge.add(foreign)
        return feeds

    def _seconds(self, sequences: Collection[KvSequence], width: int) -> float:
        attention = self._costs.attention_seconds([each.length for each in sequences], width)
        return self._costs.seconds(width * len(sequences)) + attention

    def _can_widen(self, feeds: Sequence[Feed], width: int) -> bool:
        """A sliding window limits how far a sequence can go back."""
        pool = self._pool
        return width * len(feeds) <= min(pool.model.max_batch_size, pool.free_cells) and all(
            outputs and 0 <= width - len(tokens) <= each.length - pool.shortest_prefix(each)
            for each, tokens, outputs in feeds
        )

    def _widen(self, feeds: Sequence[Feed], width: int) -> list[Feed]:
        widened = []
        for sequence, tokens, outputs in feeds:
            start = sequence.length + len(tokens) - width
            widened.append(Feed(sequence, [*sequence.tokens[start:], *tokens], outputs))
            self._pool.roll_back(sequence, start)
        return widened
