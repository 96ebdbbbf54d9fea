"""Builds each decoding slot's draft for one step, from any list of drafters.

A proposal starts with the tokens that cost nothing. Then each model drafter in turn extends the
proposals of all slots together, one token a round, for as long as the planner says that it pays.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import chain

from worker.config import Drafting
from worker.costs.curve import CostCurve
from worker.slots.slot import Slot
from worker.speculation import merging
from worker.speculation.drafters import grammar
from worker.speculation.drafters.base import Drafter, Price
from worker.speculation.planning.acceptance_rates import AcceptanceRates
from worker.speculation.planning.planner import (
    CostPlanner,
    EqualFixedPlanner,
    FixedPlanner,
    Planner,
)
from worker.speculation.planning.shape_planner import ShapePlanner
from worker.speculation.proposal import DraftBatch, DraftToken, Proposal

# A match's token joins the stem, where no model is asked about it, if it is as likely to be right
# as a model's would be. It also needs this chance, so that even a poor model is still probed.
_MIN_TRUSTED = 0.5


class Speculator:
    def __init__(self, drafters: Sequence[Drafter], drafting: Drafting, costs: CostCurve) -> None:
        """Where two drafters propose the same token, the earlier in the list gets the credit."""
        self._drafters = drafters
        self._matchers = [drafter for drafter in drafters if drafter.kind == "match"]
        self._models = [drafter for drafter in drafters if drafter.kind != "match"]
        self._local = [drafter for drafter in drafters if drafter.kind == "local"]
        self._ranks = {drafter.name: rank for rank, drafter in enumerate(drafters)}
        self._drafting, self._costs = drafting, costs
        self._rates = AcceptanceRates(drafting, {drafter.name for drafter in self._local})
        self._planner = _planner_for(drafting, costs, self._rates)
        self.padding: dict[Slot, int] = {}  # of this step's drafts, where the planner wants any
        self._proposals: dict[Slot, Proposal] = {}  # of this step, until the target has judged them

    def begin_step(self, running: Sequence[Slot]) -> None:
        self._proposals, self.padding = {}, {}
        for drafter in self._drafters:
            drafter.begin_step(running)

    def propose(
        self, slots: Sequence[Slot], room: int, prefill_tokens: int, requests: int
    ) -> dict[Slot, list[DraftToken]]:
        """Returns the tokens to verify for each decoding slot. `DraftBatch` explains the rest."""
        if not (slots and room > 0 and self._drafters):
            return {}
        # A recurrent model verifies drafts of one length, so each slot has its share of the room.
        longest = room if self._costs.max_rollback is None else room // len(slots)
        self._proposals = {slot: self._start(slot, longest) for slot in slots}
        batch = DraftBatch(list(self._proposals.values()), room, prefill_tokens, requests)
        if self._planner.skips(batch):
            return {slot: [] for slot in slots}
        self._planner.begin_step(batch)
        for drafter in self._models:
            for ask in self._planner.asks(drafter, partial(self._prices, drafter)):
                if not (tokens := drafter.draft(ask.wanted, ask.timeout)):
                    break
                for proposal, token in tokens.items():
                    self._extend(proposal, token)
        for proposal, count in zip(batch.proposals, self._planner.to_verify(), strict=True):
            length = min(count, len(proposal.survival))
            proposal.draft_length = length if length >= self._drafting.min_length else 0
            if count > proposal.draft_length:
                self.padding[proposal.slot] = count - proposal.draft_length
        return {slot: each.tokens[: each.draft_length] for slot, each in self._proposals.items()}

    def begin_pass(self, running: Sequence[Slot], batch_size: int) -> None:
        """Tells the drafters what the target is about to verify, and how long that should take."""
        if self._drafters:
            drafts = {slot: self._proposals.get(slot) for slot in running}
            context = sum([slot.n_past for slot in running]) // len(running)
            seconds = self._costs.seconds(batch_size, context)
            for drafter in self._drafters:
                drafter.begin_pass(drafts, seconds)

    def observe(self, slot: Slot, gained: Sequence[int]) -> None:
        """Learns from the tokens that the slot has just gained."""
        if proposal := self._proposals.pop(slot, None):
            self._rates.observe(proposal, gained)
            for drafter in self._drafters:
                drafter.observe(slot)

    def release(self, slot: Slot) -> None:
        self._rates.forget(slot)
        for drafter in self._drafters:
            drafter.release(slot)

    def cells(self, slot: Slot) -> int:
        return sum([drafter.cells(slot) for drafter in self._models])

    def _start(self, slot: Slot, room: int) -> Proposal:
        # The target adds a token of its own, so a draft stays one short of `max_tokens`.
        limit = min(self._drafting.max_length, slot.remaining - 1, room)
        if slot.sampler.constraint and not slot.sampler.constraint.allows_drafts:
            limit = 0
        proposal = Proposal(slot, limit, chances={})
        for drafter in self._models:
            if model := drafter.model_for(slot):
                proposal.chances[drafter.name] = self._rates.of_model(slot, model)
        self._add_ready_tokens(proposal)
        return proposal

    def _prices(self, drafter: Drafter) -> Mapping[Proposal, Price]:
        """Returns a drafter's prices. A remote one is not waited for where a local one would give a
        right token sooner."""
        prices = _ask_prices(drafter, self._proposals.values())
        for local in self._local if drafter.kind == "remote" else ():
            for proposal, price in _ask_prices(local, prices).items():
                seconds = price.first_seconds + price.token_seconds
                seconds += local.catch_up_seconds(proposal.slot)
                wait, chances = prices[proposal].first_seconds, proposal.chances
                if seconds * chances[drafter.name] <= wait * chances[local.name]:
                    del prices[proposal]
        return prices

    def _extend(self, proposal: Proposal, drafted: DraftToken) -> None:
        """Adds a model's token to the stem, and then the ready tokens that follow it."""
        constraint = proposal.slot.sampler.constraint
        if constraint and not any(grammar.constrain(constraint, proposal.stem, iter([drafted]))):
            del proposal.chances[drafted.drafter]
        else:
            self._add_to_stem(proposal, drafted, proposal.drop_tail())
            self._add_ready_tokens(proposal)

    def _add_ready_tokens(self, proposal: Proposal) -> None:
        """Extends a proposal that has no tail with the draft tokens that need no model pass."""
        slot, constraint = proposal.slot, proposal.slot.sampler.constraint
        while proposal.can_grow:
            length, stem = proposal.stem_length, proposal.stem
            matched, drafted = self._best_match(slot, stem), self._drafted_ahead(proposal, stem)
            if constraint:
                matched = grammar.constrain(constraint, stem, matched)
                drafted = grammar.until_forced(constraint, stem, drafted)
            for token in drafted:
                match = next(matched, None)
                self._add_to_stem(proposal, token, match)
                if not (proposal.can_grow and match and match.token == token.token):
                    break  # the two have parted, so both start again from the token that won
            else:
                self._append(proposal, matched)
                # Text that a grammar forces may lead to a new match, or to tokens drafted ahead.
                if not (constraint and length < proposal.stem_length == len(proposal.tokens)):
                    return

    def _best_match(self, slot: Slot, stem: list[int]) -> Iterator[DraftToken]:
        found = [iter(each) for drafter in self._matchers if (each := drafter.propose(slot, stem))]
        if len(found) < 2:
            return chain(*found)
        return reduce(partial(merging.likelier_match, partial(self._rates.of_token, slot)), found)

    def _drafted_ahead(self, proposal: Proposal, stem: list[int]) -> Iterator[DraftToken]:
        """Returns the tokens that a model already has ready, as a remote one often does."""
        for drafter in self._models:
            if drafter.name in proposal.chances and (each := drafter.propose(proposal.slot, stem)):
                return iter(each)
        return iter(())

    def _add_to_stem(
        self, proposal: Proposal, drafted: DraftToken, match: DraftToken | None
    ) -> None:
        """Adds a model's token, or the match's at that position if that is the better one."""
        drafted = DraftToken(*drafted[:3], drafted.model or drafted.drafter)
        if match is None or match.confidence == 1:
            best = match or drafted
        elif match.token == drafted.token:
            credited = min(drafted.drafter, match.drafter, key=self._ranks.__getitem__)
            best = merging.agreed(drafted, match, credited)
        else:
            best = merging.winner(partial(self._rates.of_token, proposal.slot), drafted, match)
        proposal.stem_length += 1
        self._append(proposal, [best])

    def _append(self, proposal: Proposal, tokens: Iterable[DraftToken]) -> None:
        """Appends tokens, up to the first that could not be verified or is not worth it."""
        slot, survival = proposal.slot, proposal.survival
        trusted = max((_MIN_TRUSTED, *proposal.chances.values()))
        alive = survival[-1] if survival else 1.0
        for each in tokens:
            proposal.tokens.append(each)
            if each.confidence < self._drafting.min_confidence:
                return
            chance = self._rates.of_token(slot, each)
            if chance >= trusted and proposal.stem_length == len(survival):
                proposal.stem_length += 1
            alive *= chance
            # An end token need not be in the batch: the logits before it say if the reply ends.
            if alive < self._planner.min_survival or each.token in slot.vocabulary.end_tokens:
                return
            survival.append(alive)
            if len(survival) == proposal.limit:
                return


def _planner_for(drafting: Drafting, costs: CostCurve, rates: AcceptanceRates) -> Planner:
    is_recurrent, device = costs.max_rollback is not None, costs.device
    if drafting.is_fixed:
        return (EqualFixedPlanner if is_recurrent else FixedPlanner)(drafting.min_length)
    if is_recurrent or (device and (device.replay_saving or device.per_foreign_cell)):
        return ShapePlanner(costs, rates, drafting.min_length, drafting.max_length)
    return CostPlanner(costs, rates, drafting.min_length)


def _ask_prices(drafter: Drafter, proposals: Iterable[Proposal]) -> dict[Proposal, Price]:
    asked = [each for each in proposals if drafter.name in each.chances and each.can_grow]
    return dict(drafter.price(asked)) if asked else {}
