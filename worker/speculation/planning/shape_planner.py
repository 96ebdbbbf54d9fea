"""The planner for a GPU on which a repeated shape, or equal spans, make a pass cheaper. It also
plans for recurrent models on any device, among the equal shapes alone.

Graph replay starts only with a shape's third pass, so no single step gains by settling on one. This
planner therefore keeps each shape's *regret*: the time that it would lately have lost in a step,
against the best plan for that step. If a replay saves more than the least regret, it holds that
shape, and leaves it only for a gain that pays for the two slow passes on the way back.
"""

from collections.abc import Callable, Iterator

import numpy as np

from worker.costs.average import MovingAverage
from worker.costs.curve import CostCurve
from worker.costs.load import Streak
from worker.speculation.drafters.base import Drafter
from worker.speculation.planning.acceptance_rates import AcceptanceRates
from worker.speculation.planning.planner import Ask, CostPlanner, Prices
from worker.speculation.planning.search import Search, Table, table_of
from worker.speculation.planning.shapes import Replays, ShapedPlans, ShapePrices, Shapes
from worker.speculation.proposal import DraftBatch

_MEMORY_STEPS = 32  # that a regret is averaged over, and that a change of shape must repay in


class _Regrets:
    """The regret of each shape for one number of slots, and the shape to hold."""

    def __init__(self, shapes: Shapes) -> None:
        self.seconds, self.best, self._steps = np.zeros(shapes.total), 0, 0

    def add(self, seconds: Table, switch_seconds: float) -> None:
        self._steps = min(self._steps + 1, _MEMORY_STEPS)
        self.seconds += (seconds - self.seconds) / self._steps
        least = int(self.seconds.argmin())
        if (self.seconds[self.best] - self.seconds[least]) * _MEMORY_STEPS > switch_seconds:
            self.best = least

    @property
    def held_seconds(self) -> float:
        return float(self.seconds[self.best]) if self._steps else np.inf


class ShapePlanner(CostPlanner):
    """A step that also prefills has a ragged shape of its own, and is planned as on a CPU."""

    def __init__(
        self, costs: CostCurve, rates: AcceptanceRates, min_length: int, max_length: int
    ) -> None:
        super().__init__(costs, rates, min_length)
        self._width = min(max_length, costs.max_batch_size)
        self._regrets: dict[int, _Regrets] = {}
        self._streak = Streak()
        self._last_slots = self._last_shape = 0
        # The share of steps that could repeat the last shape: no prefill, and no slot came or went.
        self._calm = MovingAverage(0.02, 1.0)
        self._prices: ShapePrices | None = None
        self._local: list[tuple[Drafter, Callable[[], Prices]]] = []

    def skips(self, batch: DraftBatch) -> bool:
        return False  # it may pad a step with no drafts, to hold its shape

    def begin_step(self, batch: DraftBatch) -> None:
        self._last_size = 0  # a repeat is priced by `_discounts` alone
        super().begin_step(batch)
        slots = 0 if batch.prefill_tokens else len(batch.proposals)
        is_calm = slots == self._last_slots == batch.requests
        self._calm.add(is_calm)
        if not is_calm:
            self._streak = Streak()
        self._last_slots, self._local = slots, []

        equal, count = self._pass, len(batch.proposals)
        others = sum(each.slot.n_past for each in batch.proposals) * (1 - 1 / count)
        foreign = others * self._costs.per_foreign_cell * (count + np.arange(len(equal.by_size)))
        ragged = equal._replace(by_size=equal.by_size + foreign)
        if self._costs.max_rollback is not None:
            self._prices = self._recurrent_prices(slots, self._costs.max_rollback)
        elif slots:
            shapes = Shapes(slots, self._width, has_ragged=slots > 1)
            self._prices = ShapePrices(shapes, equal, ragged, self._discounts(shapes))
        else:
            self._prices, self._pass = None, ragged

    def asks(self, drafter: Drafter, ask_prices: Callable[[], Prices]) -> Iterator[Ask]:
        if drafter.kind == "local":
            self._local.append((drafter, ask_prices))
        return super().asks(drafter, ask_prices)

    def to_verify(self) -> list[int]:
        if not (prices := self._prices):
            return super().to_verify()
        if not (self._costs.device or any(each.survival for each in self._batch.proposals)):
            self._last_shape = 0  # on a CPU, no shape is worth a pass of padding alone
            self._streak.add(0)
            self._record(no_drafts := [0] * prices.shapes.slots, float(prices.equal.by_size[0]))
            return no_drafts
        plans = ShapedPlans(np.stack([self._known(), self._net_worth()]), prices, self._min_length)
        plan = plans.counts(0)
        counts: list[int] = plan.tolist()
        self._last_shape = prices.shapes.of(counts)
        by_size = (prices.equal if self._last_shape <= self._width else prices.ragged).by_size
        seconds = float(by_size[sum(counts)] + plan @ prices.equal.token_seconds[:, 0])
        if prices.replays and counts[0]:
            lost = prices.replays.losses(self._known()[None])[0, counts[0] - 1]
            seconds += float(lost) / prices.equal.rate
        saving = self._costs.saving(self._streak.add(self._last_shape))
        self._record(counts, max(seconds - saving, 0.0))

        # A shape for which there is no room counts as the worst of the others.
        gains = plans.by_shape[1]
        regrets = gains.max() - np.maximum(gains, gains[np.isfinite(gains)].min())
        regrets[np.isinf(gains)] += prices.equal.rate * self._costs.graph_reuse_seconds
        self._regrets[len(counts)].add(regrets / prices.equal.rate, self._warmth(2))
        return counts

    def _recurrent_prices(self, slots: int, max_rollback: int) -> ShapePrices:
        """Adds to the pass's prices the states that longer drafts write, and any replays."""
        costs, equal, replays = self._costs, self._pass, None
        by_length = equal.by_size[::slots]
        states = np.array([costs.state_seconds(slots, 1 + n) for n in range(len(by_length))])
        by_length += states - states[0]
        if len(by_length) > 1 + max_rollback:
            context = sum(each.slot.n_past for each in self._batch.proposals) // slots
            seconds = np.array([costs.seconds(2 + n, context) for n in range(self._width)])
            one = costs.seconds(1)
            replays = Replays(max_rollback, equal.rate * one, equal.rate * (seconds - one))
        shapes = Shapes(slots, self._width, has_ragged=False)
        return ShapePrices(shapes, equal, equal, self._discounts(shapes), replays)

    def _discounts(self, shapes: Shapes) -> Table:
        """Returns what each shape saves: in this pass, and if it is held, in those that follow."""
        if shapes.slots not in self._regrets:
            self._regrets[shapes.slots] = _Regrets(shapes)
        regrets, passes = self._regrets[shapes.slots], self._streak.length
        discounts = np.zeros(shapes.total)
        if passes:
            discounts[self._last_shape] = self._costs.saving(passes)
        calm, first, later = self._calm.value, self._costs.saving(1), self._costs.saving(2)
        if regrets.held_seconds < calm * (1 - calm) * first + calm**2 * later:
            passes = passes if regrets.best == self._last_shape else 0
            if not passes:  # staying at a shape that is not the best only puts off the change
                discounts[:] = 0.0
            discounts[regrets.best] += self._warmth(passes + 1)
        return discounts

    def _warmth(self, passes: int) -> float:
        """Returns what the next two steps save by following so many passes of their shape."""
        calm, saving = self._calm.value, self._costs.saving
        return calm * saving(passes) + calm**2 * (saving(2) - saving(1))

    def _net_worth(self) -> Table:
        """Returns what each position would have been worth with no shape to limit the drafting:
        its survival, known or forecast, less the time of a local model that drafts it."""
        proposals, rate, worth = self._batch.proposals, self._pass.rate, self._known()
        drafted = np.zeros(worth.shape, bool)
        for row, proposal in zip(drafted, proposals, strict=True):
            stem = proposal.tokens[: min(proposal.stem_length, self._width)]
            row[: len(stem)] = [each.model is not None for each in stem]
        if tokens := drafted.sum():
            worth = np.maximum(worth - drafted * (rate * self._drafting_seconds / tokens), 0.0)
        for drafter, ask_prices in self._local:
            if prices := ask_prices():
                seconds = np.zeros((len(proposals), 1))
                for row, proposal in zip(seconds, proposals, strict=True):
                    if price := prices.get(proposal):
                        row += price.step_seconds / len(prices) + price.token_seconds
                        if catch_up := drafter.catch_up_seconds(proposal.slot):
                            row += catch_up / max(self._rates.tokens_to_come(proposal.slot), 1)
                worth = np.maximum(worth, self._forecast(drafter, prices)[2] - rate * seconds)
        return worth

    def _search(self, tables: Table) -> Search:
        if self._prices:
            return ShapedPlans(tables, self._prices, self._min_length)
        return super()._search(tables)

    def _known(self) -> Table:
        if not self._prices:
            return super()._known()
        rows = [proposal.survival for proposal in self._batch.proposals]
        return np.maximum(table_of(rows, self._width), 0.0)

    def _most_tokens(self, batch: DraftBatch) -> int:
        if batch.prefill_tokens:
            return super()._most_tokens(batch)
        return len(batch.proposals) * self._width
