"""Drafting for one step. Copies and the remote guesses at hand go first, since they are free. Then
more remote guesses are waited for, and the draft model extends the proposals of all slots together,
each for as long as the planner says."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from operator import attrgetter

from worker.config import Drafting
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.slots.slot import Slot
from worker.speculation.drafters.grammar import within
from worker.speculation.drafters.model import DraftModel
from worker.speculation.drafters.ngram import Lookup
from worker.speculation.drafters.remote import RemoteDrafters
from worker.speculation.planning.acceptance_rates import AcceptanceRates
from worker.speculation.planning.planner import CostPlanner, FixedPlanner, Planner
from worker.speculation.proposal import Batch, DraftToken, Forecast, Proposal, better_of

# Below this chance, a copied guess is no reason to spare even a poor draft model a probe.
_LEAST_TRUSTED = 0.5


class Speculator:
    def __init__(self, drafting: Drafting, target: KvPool, draft: PrefixCache | None) -> None:
        self.remote: RemoteDrafters | None = None
        self._drafting = drafting
        self._clock = target.clock
        self._acceptance = AcceptanceRates(drafting)
        self._model = DraftModel(draft, target) if draft else None
        # A fixed length is for comparing with other servers, so lookup gives no help to a model.
        self._lookup = Lookup(searches_own_text=not (drafting.is_fixed and draft))
        self._planner: Planner = (
            FixedPlanner(drafting.shortest)
            if drafting.is_fixed
            else CostPlanner(target.costs, self._acceptance, self._model, drafting.shortest)
        )
        # This step's proposals, and how many guesses of each the target verifies.
        self._unsettled: dict[Slot, tuple[Proposal, int]] = {}

    def propose(
        self, slots: Sequence[Slot], room: int, prefill_tokens: int, requests: int
    ) -> dict[Slot, list[DraftToken]]:
        """The guesses to verify for each slot. The other arguments are as in `Batch`."""
        if self._model:
            self._model.seat(slots)
        proposals = [self._begin(slot, room, prompts_wait=prefill_tokens > 0) for slot in slots]
        batch = Batch(proposals, [slot.cells for slot in slots], room, prefill_tokens, requests)
        waited = self._wait(self.remote, batch) if self.remote else 0.0
        if self._model:
            for growing in self._planner.draft_steps(batch):
                for proposal, drafted in self._model.guess(growing, streams=len(slots)).items():
                    self._extend(proposal, drafted)
        counts = self._planner.to_verify(batch, waited)
        self._unsettled = {p.slot: (p, count) for p, count in zip(proposals, counts, strict=True)}
        return {slot: p.guesses[:count] for slot, (p, count) in self._unsettled.items()}

    def begin_step(self) -> None:
        if self.remote:
            self.remote.catch_up()

    def begin_pass(self, running: Iterable[Slot], seconds: float) -> None:
        """Takes all requests that hold cells, and how long the target's pass should take."""
        if self.remote:
            self.remote.announce(running, self._unsettled, seconds)

    def settle(self, slot: Slot, known: int) -> None:
        """Compares a proposal with what the slot gained after its first `known` tokens."""
        if slot in self._unsettled:
            proposal, verified = self._unsettled.pop(slot)
            self._acceptance.observe(slot, proposal.guesses, verified, slot.tokens[known:])
            if self._model:
                # All but the newest token were proposed, so it has read nothing wrong up to there.
                self._model.keep(slot, len(slot.tokens) - 1)

    def release(self, slot: Slot) -> None:
        self._acceptance.forget(slot)
        self._lookup.release(slot)
        if self.remote:
            self.remote.release(slot)
        if self._model:
            self._model.release(slot)

    def cells(self, slot: Slot) -> int:
        return self._model.cells(slot) if self._model else 0

    def _begin(self, slot: Slot, room: int, *, prompts_wait: bool) -> Proposal:
        # The target adds a token of its own, so a draft stays one short of `max_tokens`.
        limit = min(self._drafting.longest, slot.remaining - 1, room)
        if slot.sampler.constraint and not slot.sampler.constraint.bears_drafts:
            limit = 0
        chance = self.remote.chance(slot) if self.remote else 0.0
        proposal = Proposal(slot, limit, draft_chance=chance, may_use_model=False)
        if self._model and self._model.is_seated(slot):
            proposal.draft_chance = self._acceptance.of_draft_step(slot)
            # A long catching up would delay another request's first token.
            proposal.may_use_model = not (prompts_wait and self._model.is_far_behind(slot))
        self._go_on(proposal)
        return proposal

    def _wait(self, remote: RemoteDrafters, batch: Batch) -> float:
        """Returns the seconds that it took."""
        start = self._clock()
        while forecasts := dict(self._forecasts(remote, batch.proposals)):
            wanted, patience = self._planner.worth_waiting(batch, forecasts)
            if not (wanted and remote.wait(wanted, patience)):
                break
            for proposal in filter(remote.has_guess, forecasts):
                del proposal.guesses[proposal.head :], proposal.survival[proposal.head :]
                self._go_on(proposal)
        return self._clock() - start

    def _forecasts(
        self, remote: RemoteDrafters, proposals: list[Proposal]
    ) -> Iterator[tuple[Proposal, Forecast]]:
        """For the proposals that a remote drafter would extend sooner than the worker's own."""
        model = self._model
        for proposal in proposals:
            # A guess that is here, and not in the head, is one that the grammar has turned down.
            is_lacking = proposal.can_grow and not remote.has_guess(proposal)
            if is_lacking and (forecast := remote.forecast(proposal)):
                own_seconds = math.inf
                if model and proposal.is_open:
                    own_seconds = model.step_seconds([proposal])
                    own_seconds += model.catch_up_seconds(proposal.slot)
                if forecast.first_seconds < own_seconds:
                    yield proposal, forecast

    def _extend(self, proposal: Proposal, drafted: DraftToken) -> None:
        head, constraint = proposal.head, proposal.slot.sampler.constraint
        if constraint and not any(within(constraint, proposal.head_tokens, iter([drafted]))):
            proposal.may_use_model = False
            return
        copied = proposal.guesses[head] if proposal.guesses[head:] else None
        del proposal.guesses[head:], proposal.survival[head:]
        self._add_to_head(proposal, drafted, copied)
        if proposal.can_grow:
            self._go_on(proposal)

    def _go_on(self, proposal: Proposal) -> None:
        """From the head, with all that costs nothing."""
        constraint = proposal.slot.sampler.constraint
        while proposal.can_grow:
            head, tokens = proposal.head, proposal.head_tokens
            copies = self._lookup.copies(proposal.slot, tokens)
            copy = self._likelier(proposal.slot, *copies) if len(copies) > 1 else chain(*copies)
            remote = self.remote.guesses(proposal.slot, tokens) if self.remote else iter(())
            if constraint:
                copy = within(constraint, tokens, copy)
                remote = takewhile(attrgetter("is_remote"), within(constraint, tokens, remote))
            if not self._follow(proposal, remote, copy):
                self._add(proposal, copy)
                # Forced text may lead to a new match, or to a text that a remote guess follows.
                if not (constraint and head < proposal.head == len(proposal.guesses)):
                    return

    def _follow(
        self, proposal: Proposal, remote: Iterator[DraftToken], copy: Iterator[DraftToken]
    ) -> bool:
        """Adds remote guesses to the head. Returns whether they have parted from the copy, so that
        both must start anew from the winner."""
        for drafted in remote:
            copied = next(copy, None)
            self._add_to_head(proposal, drafted, copied)
            if not (proposal.can_grow and copied and copied.token == drafted.token):
                return True
        return False

    def _add_to_head(
        self, proposal: Proposal, drafted: DraftToken, copied: DraftToken | None
    ) -> None:
        proposal.head += 1
        self._add(proposal, [better_of(drafted, copied) if copied else drafted])

    def _likelier(
        self, slot: Slot, predicted: Iterator[DraftToken], looked_up: Iterator[DraftToken]
    ) -> Iterator[DraftToken]:
        """While the two agree, the prediction gets the credit, since its caller is told of it."""
        for ours in predicted:
            theirs = next(looked_up)
            if ours.token != theirs.token:
                chances = [self._acceptance.of_guess(slot, guess) for guess in (ours, theirs)]
                if chances[0] >= chances[1]:
                    yield from chain([ours], predicted)
                    return
                yield theirs
                break
            yield ours._replace(confidence=max(ours.confidence, theirs.confidence))
        yield from looked_up

    def _add(self, proposal: Proposal, guesses: Iterable[DraftToken]) -> None:
        """Adds guesses while they could be verified. The head passes over those that are as likely
        to be right as the draft model would be."""
        slot, survival = proposal.slot, proposal.survival
        trusted = max(proposal.draft_chance, _LEAST_TRUSTED)
        reach = survival[-1] if survival else 1.0
        for guess in guesses:
            proposal.guesses.append(guess)
            if guess.confidence < self._drafting.least_confidence:
                return
            chance = self._acceptance.of_guess(slot, guess)
            if chance >= trusted and proposal.head == len(survival):
                proposal.head += 1
            reach *= chance
            # An end token needs no row: the one before it tells whether the reply ends there.
            if reach < self._planner.least_survival or guess.token in slot.vocabulary.end_tokens:
                return
            survival.append(reach)
            if len(survival) == proposal.limit:
                return
