"""Drafting for one step. Copies go first, since they are free. Then the draft model extends the
proposals of all slots together, for as long as the planner says."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from worker.config import Drafting
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.slot import Slot
from worker.speculation.acceptance import Acceptance
from worker.speculation.draft_model import DraftModel
from worker.speculation.lookup import Lookup
from worker.speculation.planner import CostPlanner, FixedPlanner, Planner
from worker.speculation.proposal import Batch, Guess, Proposal, better_of

# Below this chance, a copied guess is no reason to spare even a poor draft model a probe.
_LEAST_TRUSTED = 0.5


class Speculator:
    def __init__(self, drafting: Drafting, target: KvPool, draft: PrefixCache | None) -> None:
        self._drafting = drafting
        self._acceptance = Acceptance(drafting)
        self._model = DraftModel(draft, target) if draft else None
        # A fixed length is for comparing with other servers, so a draft model then works alone.
        self._lookup = Lookup(searches_own_text=not (drafting.is_fixed and draft))
        self._planner: Planner = (
            FixedPlanner(drafting.shortest)
            if drafting.is_fixed
            else CostPlanner(target.costs, self._acceptance, self._model, drafting.shortest)
        )
        self._unsettled: dict[Slot, Proposal] = {}

    def propose(
        self, slots: Sequence[Slot], room: int, prompt_rows: int, requests: int
    ) -> dict[Slot, list[Guess]]:
        """The guesses to verify for each slot. The other arguments are as in `Batch`."""
        if self._model:
            self._model.seat(slots)
        proposals = [self._begin(slot, room, prompts_wait=prompt_rows > 0) for slot in slots]
        batch = Batch(proposals, [slot.cells for slot in slots], room, prompt_rows, requests)
        if self._model:
            for growing in self._planner.draft_steps(batch):
                for proposal, drafted in self._model.guess(growing, streams=len(slots)).items():
                    self._extend(proposal, drafted)
        counts = self._planner.to_verify(batch)
        self._unsettled = {proposal.slot: proposal for proposal in proposals}
        return {p.slot: p.guesses[:count] for p, count in zip(proposals, counts, strict=True)}

    def settle(self, slot: Slot, verified: int, known: int) -> None:
        """Compares a proposal with what the slot gained after its first `known` tokens."""
        if proposal := self._unsettled.pop(slot, None):
            self._acceptance.observe(slot, proposal.guesses, verified, slot.tokens[known:])
            if self._model:
                # All but the newest token were proposed, so it has read nothing wrong up to there.
                self._model.keep(slot, len(slot.tokens) - 1)

    def release(self, slot: Slot) -> None:
        self._acceptance.forget(slot)
        self._lookup.release(slot)
        if self._model:
            self._model.release(slot)

    def cells(self, slot: Slot) -> int:
        return self._model.cells(slot) if self._model else 0

    def _begin(self, slot: Slot, room: int, *, prompts_wait: bool) -> Proposal:
        # The target adds a token of its own, so a draft stays one short of `max_tokens`.
        limit = min(self._drafting.longest, slot.remaining - 1, room)
        proposal = Proposal(slot, limit, draft_chance=0.0, may_use_model=False)
        if self._model and self._model.is_seated(slot):
            proposal.draft_chance = self._acceptance.of_draft_step(slot)
            # A long catching up would delay another request's first token.
            proposal.may_use_model = not (prompts_wait and self._model.is_far_behind(slot))
        self._copy(proposal)
        return proposal

    def _extend(self, proposal: Proposal, drafted: Guess) -> None:
        head = proposal.head
        guess = better_of(drafted, proposal.guesses[head]) if proposal.guesses[head:] else drafted
        del proposal.guesses[head:], proposal.survival[head:]
        proposal.head += 1
        self._add(proposal, [guess])
        if proposal.is_open:
            self._copy(proposal)

    def _copy(self, proposal: Proposal) -> None:
        """Goes on from the head with the likeliest copy."""
        slot = proposal.slot
        copies = self._lookup.copies(slot, proposal.head_tokens) if proposal.limit else []
        if copies:
            self._add(proposal, self._likelier(slot, *copies) if len(copies) > 1 else copies[0])

    def _likelier(
        self, slot: Slot, predicted: Iterator[Guess], looked_up: Iterator[Guess]
    ) -> Iterator[Guess]:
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

    def _add(self, proposal: Proposal, guesses: Iterable[Guess]) -> None:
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
            if reach < self._planner.least_survival or guess.token in slot.lexicon.end_tokens:
                return
            survival.append(reach)
            if len(survival) == proposal.limit:
                return
