"""Decides how many tokens to ask of each model drafter, and which draft tokens to verify.

`CostPlanner` aims at the most tokens a second over the whole batch. It prices time at the rate that
the worker has lately reached. A plan with no drafts is always among those that it compares.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from worker.costs.curve import CostCurve
from worker.speculation.drafters.base import Drafter, Price
from worker.speculation.planning.acceptance_rates import AcceptanceRates
from worker.speculation.planning.probe import Probe
from worker.speculation.planning.search import ABSENT, PassPrices, Plans, Search, Table, table_of
from worker.speculation.proposal import DraftBatch, Proposal

# How many more tokens a proposal is imagined to get. One is too few: where the cost curve has
# steps, a token may pay only together with those after it.
_LOOKAHEAD = 8
_SPEEDUP_DECAY = 0.95
# A new batch size costs a new graph. After n steps at one size, that cost is spread over n times
# this share of steps, since the new size may hold as long. Otherwise a poor size might stay.
_RESIZE_SPREAD = 0.25
_MAX_CUTOFFS = 24  # drafting times that are compared
_NO_PRICE = Price(0.0, 0.0)

Prices = Mapping[Proposal, Price]


class Ask(NamedTuple):
    """The arguments of `Drafter.draft`."""

    wanted: dict[Proposal, int]
    timeout: float = 0.0


class Planner(Protocol):
    min_survival: float  # a token with less chance to be accepted is not worth proposing

    def skips(self, batch: DraftBatch) -> bool:
        """Returns whether a step needs no plan. It then has no drafts, and gets no other call."""

    def begin_step(self, batch: DraftBatch) -> None: ...

    def asks(self, drafter: Drafter, ask_prices: Callable[[], Prices]) -> Iterator[Ask]:
        """Yields what a drafter should draft next, again after each round, while that pays."""

    def to_verify(self) -> list[int]:
        """Returns how many tokens of each proposal go into the target's pass. A count beyond a
        proposal's tokens asks for padding."""


class FixedPlanner:
    """Drafts and verifies all that the limits allow. It never waits for a remote drafter."""

    min_survival = 0.0

    def __init__(self, min_length: int) -> None:
        self._min_length = min_length

    def skips(self, batch: DraftBatch) -> bool:
        return False

    def begin_step(self, batch: DraftBatch) -> None:
        self._batch = batch

    def asks(self, drafter: Drafter, ask_prices: Callable[[], Prices]) -> Iterator[Ask]:
        while drafter.kind == "local":
            left = self._batch.room - sum(each.stem_length for each in self._batch.proposals)
            if not (growing := list(ask_prices())[: max(left, 0)]):
                return
            yield Ask({each: each.limit - each.stem_length for each in growing})

    def to_verify(self) -> list[int]:
        counts, room = [], self._batch.room
        for proposal in self._batch.proposals:
            count = min(len(proposal.survival), room)
            counts.append(count if count >= self._min_length else 0)
            room -= counts[-1]
        return counts


class EqualFixedPlanner(FixedPlanner):
    """Pads every draft to the longest, for a recurrent model. The limits leave room for that."""

    def to_verify(self) -> list[int]:
        proposals = self._batch.proposals
        length = max(len(each.survival) for each in proposals)
        return [length if length >= self._min_length else 0] * len(proposals)


class CostPlanner:
    min_survival = 0.03

    def __init__(self, costs: CostCurve, rates: AcceptanceRates, min_length: int) -> None:
        self._costs = costs
        self._rates = rates
        self._min_length = min_length
        self._lookahead = max(_LOOKAHEAD, min_length)
        self._probes: dict[str, Probe] = {}
        # By number of requests: recent tokens, and those that plain decoding gives in that time.
        self._recent: dict[int, tuple[float, float]] = {}
        self._last_size = self._steps_at_size = 0

    def skips(self, batch: DraftBatch) -> bool:
        """With no match and no model to ask, a plan would only cost time: 3% of a 6 ms step."""
        if batch.prefill_tokens or any(each.survival or each.chances for each in batch.proposals):
            return False
        size = len(batch.proposals)
        self._add_recent(batch.requests, size, size)
        self._note_size(size)
        for probe in self._probes.values():
            probe.earn(self._costs.seconds(size))
        return True

    def begin_step(self, batch: DraftBatch) -> None:
        contexts = [proposal.slot.n_past for proposal in batch.proposals]
        size = min(batch.requests, self._costs.max_batch_size)
        per_request = self._costs.attention_seconds(contexts) / len(contexts)
        # The tokens a second of decoding with no drafts, once all prompts are prefilled.
        self._plain_rate = size / float(self._costs.optimistic_by_size[size] + size * per_request)
        self._batch, self._pass = batch, self._price_pass(batch, contexts)
        self._drafting_seconds = 0.0

    def asks(self, drafter: Drafter, ask_prices: Callable[[], Prices]) -> Iterator[Ask]:
        is_first = True
        while (prices := ask_prices()) and (ask := self._best_ask(drafter, prices, is_first)):
            asked = [prices[proposal] for proposal in ask.wanted]
            self._drafting_seconds += min(price.first_seconds for price in asked)
            self._drafting_seconds += sum(price.token_seconds for price in asked)
            is_first = False
            yield ask
        if is_first and drafter.kind == "local":
            if drafter.name not in self._probes:
                self._probes[drafter.name] = Probe(drafter, self._rates)
            if probed := self._probes[drafter.name].choose(prices, float(self._pass.by_size[0])):
                yield Ask(dict.fromkeys(probed, 1))

    def to_verify(self) -> list[int]:
        batch, prices = self._batch, self._pass
        rows = [proposal.survival for proposal in batch.proposals]
        table = table_of(rows, max(1, self._min_length, *map(len, rows)))
        plan = Plans(table[None], prices, self._min_length).counts(0)
        counts: list[int] = plan.tolist()

        seconds = float(prices.by_size[sum(counts)] + plan @ prices.token_seconds[:, 0])
        self._record(counts, seconds)
        self._note_size(batch.prefill_tokens + len(rows) + sum(counts))
        return counts

    def _note_size(self, size: int) -> None:
        self._steps_at_size = self._steps_at_size + 1 if size == self._last_size else 0
        self._last_size = size

    def _search(self, tables: Table) -> Search:
        return Plans(tables, self._pass, self._min_length)

    def _record(self, counts: list[int], pass_seconds: float) -> None:
        """Adds this step's plan to the recent rate of tokens."""
        batch, seconds = self._batch, pass_seconds + self._drafting_seconds
        tokens = sum(1 + sum(p.survival[:n]) for p, n in zip(batch.proposals, counts, strict=True))
        self._add_recent(batch.requests, tokens, seconds * self._plain_rate)

    def _add_recent(self, requests: int, tokens: float, plain_tokens: float) -> None:
        tokens_so_far, plain_so_far = self._recent.get(requests, (0.0, 0.0))
        self._recent[requests] = (
            _SPEEDUP_DECAY * tokens_so_far + tokens,
            _SPEEDUP_DECAY * plain_so_far + plain_tokens,
        )

    def _most_tokens(self, batch: DraftBatch) -> int:
        """Returns the most draft tokens that the pass could have, if there were room."""
        return sum(proposal.limit for proposal in batch.proposals)

    def _price_pass(self, batch: DraftBatch, contexts: list[int]) -> PassPrices:
        """A pass that prefills would run anyway, so the replies pay only what they add to it."""
        costs, decoding = self._costs, len(contexts)
        plain_size = batch.prefill_tokens + decoding
        room = min(batch.room, self._most_tokens(batch))
        curve = costs.by_size if batch.prefill_tokens else costs.optimistic_by_size
        by_size = curve[plain_size : plain_size + room + 1] + (
            costs.attention_seconds(contexts) - curve[batch.prefill_tokens]
        )
        if not batch.prefill_tokens and 0 <= self._last_size - plain_size < len(by_size):
            spread = max(_RESIZE_SPREAD * self._steps_at_size, 1)
            by_size[self._last_size - plain_size] -= costs.graph_reuse_seconds / spread

        tokens, plain_tokens = self._recent.get(batch.requests, (1.0, 1.0))
        rate = self._plain_rate * (max(tokens / plain_tokens, 1.0) if plain_tokens else 1.0)
        # Time is worth no more than these proposals could give if they were all accepted.
        best_per_token = float((by_size / np.arange(decoding, decoding + len(by_size))).min())
        if not batch.prefill_tokens and rate * best_per_token > 1:
            rate = 1 / best_per_token
        per_token = np.maximum(contexts, costs.dense_cells)[:, None] * costs.per_attended_cell
        return PassPrices(rate, by_size, per_token)

    def _best_ask(self, drafter: Drafter, prices: Prices, is_first: bool) -> Ask | None:
        """Picks the drafting time with the best net gain, and returns the tokens to draft in it.

        Each cutoff is a time at which one more token would be ready. It gets a table with the
        tokens that are ready by then, and `Plans` finds what verifying the best of them gains."""
        proposals, rate = self._batch.proposals, self._pass.rate
        known, rounds, expected = self._forecast(drafter, prices)
        first, step, added, last = np.array([prices.get(p, _NO_PRICE) for p in proposals]).T[
            ..., None
        ]
        worth = expected - rate * added
        is_better = (worth > known) & (rounds <= self._lookahead)
        ready_at = np.where(is_better, first + (rounds - 1) * step, np.inf)
        if not (times := sorted(set(ready_at[is_better].tolist()))):
            return None
        cutoffs = np.array([-1.0, *times[:: 1 + len(times) // _MAX_CUTOFFS]])  # -1 drafts nothing

        plans = self._search(np.where(ready_at <= cutoffs[:, None, None], worth, known))
        best = int((plans.gains - rate * np.maximum(cutoffs, 0)).argmax())
        if not best:
            return None
        counts = plans.counts(best)
        is_used = (ready_at <= cutoffs[best]) & (np.arange(ready_at.shape[1]) < counts[:, None])
        wanted = np.where(is_used, rounds, 0).max(axis=1)
        growing = wanted.nonzero()[0]
        timeout = float(plans.gains[best] - plans.gains[0]) / rate
        saving = timeout - float(cutoffs[best])
        if is_first:
            all_accepted = np.maximum(expected[growing, counts[growing] - 1], 0)
            saving -= float(last[growing, 0] @ all_accepted)
        if saving <= 0 or not len(growing):
            return None
        ask, counts_now = Ask({}, timeout), plans.counts(0).tolist()
        for index in growing.tolist():
            proposal = proposals[index]
            if self._repays_catch_up(drafter, proposal, saving / len(growing), counts_now[index]):
                ask.wanted[proposal] = int(wanted[index])
        return ask if ask.wanted else None

    def _forecast(self, drafter: Drafter, prices: Prices) -> tuple[Table, Table, Table]:
        """Returns three tables. For each position they hold: its survival now, the rounds of
        drafting that would reach it, and its survival then, at the drafter's usual acceptance."""
        proposals = self._batch.proposals
        known = self._known()
        start, limit, alive, chance = np.array(
            [
                (p.stem_length, p.limit, p.stem_survival, p.chances[drafter.name])
                if p in prices
                else (0, 0, 0, 0)
                for p in proposals
            ],
            np.float64,
        ).T[..., None]
        rounds = np.arange(1, known.shape[1] + 1) - start
        is_reached = (rounds >= 1) & (rounds <= limit - start)
        return known, rounds, np.where(is_reached, alive * chance ** np.maximum(rounds, 0), ABSENT)

    def _known(self) -> Table:
        """Returns the survival of the tokens so far, in a table with room for those to come."""
        proposals = self._batch.proposals
        width = max(max(len(p.survival), p.stem_length + 1 + self._lookahead) for p in proposals)
        return table_of([proposal.survival for proposal in proposals], width)

    def _repays_catch_up(
        self, drafter: Drafter, proposal: Proposal, saving: float, verified: int
    ) -> bool:
        """Returns whether the rest of a reply repays a drafter's prefill of its context. The
        drafter would save `saving` seconds in a step that verifies `verified` tokens without it."""
        slot = proposal.slot
        if not drafter.catch_up_seconds(slot):
            return True
        to_come = self._rates.tokens_to_come(slot)
        # It saves nothing on the tokens that others get right, and must process them all the same.
        ready = to_come * self._rates.ready_share(slot)
        steps = (to_come - ready) / (1 + sum(proposal.survival[:verified]))
        return drafter.catch_up_seconds(slot, round(ready)) < saving * steps
