"""Decides how far to draft, and which drafted tokens to verify.

`CostPlanner` aims at the most tokens per second over the whole batch. It prices time at the rate
that it has lately reached. A plan of no drafts is always among those compared.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from worker.costs.curve import CostCurve
from worker.speculation.drafters.model import DraftModel
from worker.speculation.planning.acceptance_rates import AcceptanceRates
from worker.speculation.planning.probe import Probe
from worker.speculation.planning.search import ABSENT, Plans, Prices, Table, table_of
from worker.speculation.proposal import Batch, Forecast, Proposal

# How many draft steps ahead to look. One is too few: a row may pay only with those after it.
_LOOKAHEAD = 8
_SPEEDUP_DECAY = 0.95
# A shape that has held for n steps gives way to one that may hold as long, so the cost of changing
# is spread over n times this share of steps. Otherwise a poor shape could be kept for ever.
_SHAPE_PATIENCE = 0.25
_MOST_MOMENTS = 24  # at which a wait might end, of those that are compared
_NOTHING_COMING = Forecast(0.0, 0.0, 0.0)


class Planner(Protocol):
    least_survival: float  # below this, a guess is not worth making

    def worth_waiting(
        self, batch: Batch, forecasts: Mapping[Proposal, Forecast]
    ) -> tuple[dict[Proposal, int], float]:
        """How many remote guesses for each proposal repay a wait, and the longest wait."""

    def draft_steps(self, batch: Batch) -> Iterator[list[Proposal]]:
        """The open proposals that get a draft step, again after each step until drafting ends."""

    def to_verify(self, batch: Batch, waited: float) -> list[int]:
        """How many guesses of each proposal go into the target pass."""


class FixedPlanner:
    """Drafts and verifies all that a proposal's limit and the room allow."""

    least_survival = 0.0

    def __init__(self, shortest: int) -> None:
        self._shortest = shortest

    def worth_waiting(
        self, batch: Batch, forecasts: Mapping[Proposal, Forecast]
    ) -> tuple[dict[Proposal, int], float]:
        return {}, 0.0

    def draft_steps(self, batch: Batch) -> Iterator[list[Proposal]]:
        while True:
            left = max(batch.room - sum(proposal.head for proposal in batch.proposals), 0)
            growing = [proposal for proposal in batch.proposals if proposal.is_open][:left]
            if not growing:
                return
            yield growing

    def to_verify(self, batch: Batch, waited: float) -> list[int]:
        counts, room = [], batch.room
        for proposal in batch.proposals:
            count = min(len(proposal.survival), room)
            counts.append(count if count >= self._shortest else 0)
            room -= counts[-1]
        return counts


class CostPlanner:
    least_survival = 0.03

    def __init__(
        self, costs: CostCurve, acceptance: AcceptanceRates, model: DraftModel | None, shortest: int
    ) -> None:
        self._costs = costs
        self._acceptance = acceptance
        self._model = model
        self._probe = model and Probe(model, acceptance)
        self._shortest = shortest
        self._depths = np.arange(1 + max(_LOOKAHEAD, shortest))
        # By number of requests: recent tokens, and what plain decoding gives in the same time.
        self._recent: dict[int, tuple[float, float]] = {}
        self._drafting_seconds = 0.0
        self._last_rows = self._steps_in_shape = 0

    def worth_waiting(
        self, batch: Batch, forecasts: Mapping[Proposal, Forecast]
    ) -> tuple[dict[Proposal, int], float]:
        """Compares verifying what there is with waiting until each of the coming guesses is due."""
        proposals, prices = batch.proposals, self._prices(batch)
        coming = [forecasts.get(proposal, _NOTHING_COMING) for proposal in proposals]
        known, steps, hopes = self._outlook(proposals, [each.chance or None for each in coming])
        _, first, step = np.array(coming).T[:, :, None]
        is_hoped_for = (hopes > known) & (steps < len(self._depths))
        due = np.where(is_hoped_for, first + (steps - 1) * step, np.inf)
        moments = np.unique(due[is_hoped_for])
        moments = np.concatenate([[-1.0], moments[:: 1 + len(moments) // _MOST_MOMENTS]])

        plans = Plans(np.where(due <= moments[:, None, None], hopes, known), prices, self._shortest)
        best = int((plans.gains - prices.rate * np.maximum(moments, 0)).argmax())
        is_used = (due <= moments[best]) & (np.arange(due.shape[1]) < plans.counts(best)[:, None])
        patience = float(plans.gains[best] - plans.gains[0]) / prices.rate
        wanted = np.where(is_used, steps, 0).max(axis=1).tolist()
        return {
            p: int(count) for p, count in zip(proposals, wanted, strict=True) if count
        }, patience

    def draft_steps(self, batch: Batch) -> Iterator[list[Proposal]]:
        if not (self._model and self._probe):
            return
        prices = self._prices(batch)
        while growing := self._worth_extending(self._model, batch, prices):
            self._drafting_seconds += self._model.step_seconds(growing)
            yield growing
        if not self._drafting_seconds and (
            probed := self._probe.to_extend(batch.proposals, float(prices.by_size[0]))
        ):
            yield probed

    def to_verify(self, batch: Batch, waited: float) -> list[int]:
        proposals, prices = batch.proposals, self._prices(batch)
        lines = [proposal.survival for proposal in proposals]
        table = table_of(lines, max(1, self._shortest, *map(len, lines)))
        plan = Plans(table[None], prices, self._shortest).counts(0)
        counts: list[int] = plan.tolist()

        tokens = sum(1 + sum(line[:count]) for line, count in zip(lines, counts, strict=True))
        seconds = float(prices.by_size[sum(counts)] + plan @ prices.token_seconds[:, 0])
        tokens_so_far, plain_so_far = self._recent.get(batch.requests, (0.0, 0.0))
        self._recent[batch.requests] = (
            _SPEEDUP_DECAY * tokens_so_far + tokens,
            _SPEEDUP_DECAY * plain_so_far
            + (seconds + self._drafting_seconds + waited) * self._plain_rate(batch),
        )
        self._drafting_seconds = 0.0
        rows = batch.prefill_tokens + len(proposals) + sum(counts)
        self._steps_in_shape = self._steps_in_shape + 1 if rows == self._last_rows else 0
        self._last_rows = rows
        return counts

    def _plain_rate(self, batch: Batch) -> float:
        """Of decoding with no drafts, once all prompts are read."""
        context = sum(batch.contexts) / len(batch.contexts)
        per_request = context * self._costs.per_plain_cell
        rows = min(batch.requests, self._costs.max_batch_size)
        return rows / float(self._costs.optimistic_by_size[rows] + rows * per_request)

    def _prices(self, batch: Batch) -> Prices:
        """A pass that reads a prompt would run anyway, so replies pay only what they add to it."""
        costs, streams = self._costs, len(batch.proposals)
        contexts = np.array(batch.contexts, np.float64)[:, None]
        first = batch.prefill_tokens + streams
        room = min(batch.room, sum(proposal.limit for proposal in batch.proposals))
        curve = costs.by_size if batch.prefill_tokens else costs.optimistic_by_size
        by_size = curve[first : first + room + 1] + (
            sum(batch.contexts) * costs.per_plain_cell - curve[batch.prefill_tokens]
        )
        if not batch.prefill_tokens and 0 <= self._last_rows - first < len(by_size):
            spread = max(_SHAPE_PATIENCE * self._steps_in_shape, 1)
            by_size[self._last_rows - first] -= costs.reshaping / spread

        tokens, plain_tokens = self._recent.get(batch.requests, (1.0, 1.0))
        rate = self._plain_rate(batch) * (max(tokens / plain_tokens, 1.0) if plain_tokens else 1.0)
        # Time is worth no more than these proposals could give, were they all accepted.
        least_a_token = float((by_size / np.arange(streams, streams + len(by_size))).min())
        if not batch.prefill_tokens and rate * least_a_token > 1:
            rate = 1 / least_a_token
        return Prices(rate, by_size, contexts * costs.per_attended_cell)

    def _worth_extending(self, model: DraftModel, batch: Batch, prices: Prices) -> list[Proposal]:
        """Imagines more draft steps at each request's usual acceptance. Returns the proposals that
        gain from them in the best plan found, if that beats verifying what there is."""
        proposals = batch.proposals
        if not any(proposal.is_open for proposal in proposals):
            return []
        draft = model.prices(proposals)
        chances = [p.draft_chance if p.is_open else None for p in proposals]
        known, steps, hopes = self._outlook(proposals, chances)
        worth = hopes - prices.rate * draft.token_seconds
        steps[worth <= known] = len(self._depths)
        tables = np.where(steps <= self._depths[:, None, None], worth, known)

        plans = Plans(tables, prices, self._shortest)
        gains = plans.gains - prices.rate * draft.pass_seconds * self._depths
        depth = int(gains.argmax())
        if not depth:
            return []
        counts = plans.counts(depth)
        is_drafted = (steps <= depth) & (np.arange(steps.shape[1]) < counts[:, None])
        growing = np.flatnonzero(is_drafted.any(axis=1))
        saving = float(gains[depth] - gains[0]) / prices.rate
        if not self._drafting_seconds:
            # If its last guess is accepted, the draft model has one more token to read next time.
            saving -= draft.lag_seconds * float(hopes[growing, counts[growing] - 1].sum())
        if saving <= 0:
            return []
        chosen = []
        for index, count in zip(growing.tolist(), plans.counts(0)[growing].tolist(), strict=True):
            proposal = proposals[index]
            # Without the draft model, this saving is lost once in so many tokens.
            tokens = 1 + sum(proposal.survival[:count])
            if self._repays_reading(model, proposal, saving / len(growing) / tokens):
                chosen.append(proposal)
        return chosen

    def _repays_reading(
        self, model: DraftModel, proposal: Proposal, saving_per_token: float
    ) -> bool:
        """The draft model saves time only on tokens that copies do not cover, and to get at those
        it must read all the others too."""
        slot = proposal.slot
        catch_up = model.catch_up_seconds(slot)
        if not catch_up:
            return True
        to_come = self._acceptance.tokens_to_come(slot)
        covered = to_come * self._acceptance.share_covered_by_copies(slot)
        reading = catch_up + model.reading_seconds(slot, round(covered))
        return reading < saving_per_token * (to_come - covered)

    def _outlook(
        self, proposals: list[Proposal], chances: list[float | None]
    ) -> tuple[Table, Table, Table]:
        """For each position: its survival now, the further guesses that would reach it, and its
        survival then. `chances` has that of each further guess, or None if there will be none."""
        width = max(max(len(p.survival), p.head + len(self._depths)) for p in proposals)
        known = table_of([proposal.survival for proposal in proposals], width)
        head, limit, reach, chance = np.array(
            [
                (0, 0, 0, 0) if chance is None else (p.head, p.limit, p.head_survival, chance)
                for p, chance in zip(proposals, chances, strict=True)
            ],
            np.float64,
        ).T[:, :, None]
        steps = np.arange(1, width + 1) - head
        is_reachable = (steps >= 1) & (steps <= limit - head)
        return known, steps, np.where(is_reachable, reach * chance ** np.maximum(steps, 0), ABSENT)
