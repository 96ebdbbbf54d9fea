"""Drafting for one step. Lookup goes first, since it is free. Then the draft model extends the
proposals of all slots together, for as long as the planner says."""

from collections.abc import Sequence
from typing import Literal

from worker.kv import KvPool
from worker.slot import Slot
from worker.speculation.draft_model import DraftModel
from worker.speculation.lookup import Lookup
from worker.speculation.planner import CostPlanner, FixedPlanner, Planner
from worker.speculation.proposal import Guess, Proposal, better_of


class Speculator:
    def __init__(
        self, planner: Planner, longest: int, model: DraftModel | None, lookup: Lookup | None
    ) -> None:
        self._planner = planner
        self._longest = longest
        self._model = model
        self._lookup = lookup
        self._unsettled: dict[Slot, Proposal] = {}

    def propose(
        self, slots: Sequence[Slot], room: int, *, prompts_wait: bool
    ) -> dict[Slot, list[Guess]]:
        """The guesses to verify for each slot: at most `room` in all."""
        proposals = [self._begin(slot, room, prompts_wait) for slot in slots]
        while self._model and (growing := self._planner.to_extend(proposals, room)):
            for proposal, drafted in self._model.guess(growing, streams=len(slots)).items():
                proposal.head.append(
                    better_of(drafted, proposal.tail[0]) if proposal.tail else drafted
                )
                self._look_up(proposal)
        counts = self._planner.to_verify(proposals, room)
        self._unsettled = {proposal.slot: proposal for proposal in proposals}
        return {p.slot: p.guesses[:count] for p, count in zip(proposals, counts, strict=True)}

    def settle(self, slot: Slot, known: int) -> None:
        """Compares a proposal with what the slot gained after its first `known` tokens."""
        if proposal := self._unsettled.pop(slot, None):
            self._planner.observe(slot, proposal.guesses, slot.tokens[known:])
            if self._model:
                # All but the newest token were proposed, so it has read nothing wrong up to there.
                self._model.keep(slot, len(slot.tokens) - 1)

    def release(self, slot: Slot) -> None:
        self._planner.forget(slot)
        for drafter in (self._model, self._lookup):
            if drafter:
                drafter.release(slot)

    def cells(self, slot: Slot) -> int:
        return self._model.cells(slot) if self._model else 0

    def _begin(self, slot: Slot, room: int, prompts_wait: bool) -> Proposal:
        # The target adds a token of its own, so a draft stays one short of `max_tokens`.
        proposal = Proposal(slot, min(self._longest, slot.remaining - 1, room))
        if prompts_wait and self._model and self._model.catch_up_seconds(slot):
            proposal.may_use_model = False  # that would delay another request's first token
        self._look_up(proposal)
        return proposal

    def _look_up(self, proposal: Proposal) -> None:
        if self._lookup:
            head = [guess.token for guess in proposal.head]
            proposal.tail = self._lookup.continuation(
                proposal.slot, head, proposal.limit - len(head)
            )
            trusted = self._planner.needs_no_draft_step(proposal)
            proposal.head += proposal.tail[:trusted]
            del proposal.tail[:trusted]


def build_speculator(
    speculate: Literal["auto"] | int, draft_max: int, target: KvPool, draft: KvPool | None
) -> Speculator:
    """`auto` uses every drafter. A fixed length uses the draft model, or lookup without one."""
    model = DraftModel(draft, target.costs, target.model.vocabulary_size) if draft else None
    if speculate == "auto":
        return Speculator(CostPlanner(target.costs, model), draft_max, model, Lookup())
    return Speculator(FixedPlanner(), speculate, model, None if model else Lookup())
