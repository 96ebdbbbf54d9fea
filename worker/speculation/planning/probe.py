"""While the draft model does not pay, finds out on a small budget whether it does again.

A probe drafts one token a step for one slot. The target's own pick shows whether that was right,
so it needs no row in the target pass.
"""

from collections.abc import Sequence

from worker.slots.slot import Slot
from worker.speculation.drafters.model import DraftModel
from worker.speculation.planning.acceptance_rates import AcceptanceRates
from worker.speculation.proposal import Proposal

_SHARE_OF_TIME = 0.01
# Probes come in bursts, since the draft model must first catch up with the slot's text.
_BURST_STEPS = 8


class Probe:
    def __init__(self, model: DraftModel, acceptance: AcceptanceRates) -> None:
        self._model = model
        self._acceptance = acceptance
        self._saved_seconds = 0.0
        self._slot: Slot | None = None
        self._steps_left = 0

    def to_extend(self, proposals: Sequence[Proposal], step_seconds: float) -> list[Proposal]:
        """Called once in each step that would not use the draft model otherwise."""
        self._saved_seconds += _SHARE_OF_TIME * step_seconds
        # Behind other guesses, a probe might never be judged.
        candidates = {p.slot: p for p in proposals if p.is_open and not p.head}
        if not candidates:
            return []
        slot = self._slot
        if slot is None or slot not in candidates or not self._steps_left:
            slot = min(candidates, key=self._model.catch_up_seconds)
            cost = self._model.catch_up_seconds(slot)
            cost += _BURST_STEPS * self._model.reading_seconds(slot, 1)
            if cost > self._saved_seconds:
                return []
            self._saved_seconds -= cost
            self._slot, self._steps_left = slot, _BURST_STEPS
            self._acceptance.doubt_draft_model()
        if not self._model.is_behind(slot):
            self._steps_left -= 1
        return [candidates[slot]]
