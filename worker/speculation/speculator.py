"""Drafting for one step: grow all slots' proposals together for as long as the planner says."""

from collections.abc import Sequence

from worker.slot import Slot
from worker.speculation.drafter import Drafter, Proposal
from worker.speculation.planner import Planner


class Speculator:
    def __init__(self, drafter: Drafter, planner: Planner, longest: int) -> None:
        self.drafter_name = drafter.name
        self._drafter = drafter
        self._planner = planner
        self._longest = longest
        self._unsettled: dict[Slot, Proposal] = {}

    def propose(
        self, slots: Sequence[Slot], room: int, *, prompts_wait: bool
    ) -> dict[Slot, list[int]]:
        """The tokens to verify for each slot: at most `room` in all."""
        # The target adds a token of its own, so a draft stays one short of `max_tokens`.
        proposals = [Proposal(slot, min(self._longest, slot.remaining - 1, room)) for slot in slots]
        for proposal in proposals:
            # Catching up now would delay another request's first token.
            if prompts_wait and self._drafter.catch_up_seconds(proposal.slot):
                proposal.limit = 0
        while growing := self._planner.to_extend(proposals, room):
            self._drafter.extend(growing, streams=len(slots))
        counts = self._planner.to_verify(proposals, room)
        self._unsettled = {proposal.slot: proposal for proposal in proposals}
        return {p.slot: p.tokens[:count] for p, count in zip(proposals, counts, strict=True)}

    def settle(self, slot: Slot, known: int) -> None:
        """Compares a proposal with what the slot gained after its first `known` tokens."""
        proposal = self._unsettled.pop(slot, None)
        if proposal is None:
            return
        # The target's last pick also judges the first token that was not verified.
        compared = zip(proposal.confidences, proposal.tokens, slot.tokens[known:], strict=False)
        self._planner.observe(slot, [(sure, drafted == real) for sure, drafted, real in compared])
        # All but the newest token were drafted, so the drafter has read nothing wrong up to there.
        self._drafter.keep(slot, len(slot.tokens) - 1)

    def release(self, slot: Slot) -> None:
        self._drafter.release(slot)
        self._planner.forget(slot)

    def cells(self, slot: Slot) -> int:
        return self._drafter.cells(slot)
