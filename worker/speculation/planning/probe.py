"""While a local draft model does not pay, tests on a small budget whether it does again.

A probe drafts one token a step for one slot. The target's own pick shows whether that was right,
so the token need not be verified.
"""

from collections.abc import Mapping

from worker.slots.slot import Slot
from worker.speculation.drafters.base import Drafter, Price
from worker.speculation.planning.acceptance_rates import AcceptanceRates
from worker.speculation.proposal import Proposal

_SHARE_OF_TIME = 0.01
# Probes come in bursts, since the model must first catch up with the slot's context.
_BURST_STEPS = 8


class Probe:
    def __init__(self, drafter: Drafter, rates: AcceptanceRates) -> None:
        self._drafter = drafter
        self._rates = rates
        self._budget_seconds = 0.0
        self._slot: Slot | None = None
        self._steps_left = 0

    def choose(self, prices: Mapping[Proposal, Price], pass_seconds: float) -> Proposal | None:
        """Returns the proposal to probe. Call it once in each step that leaves the model unused."""
        self._budget_seconds += _SHARE_OF_TIME * pass_seconds
        # After other draft tokens, a probe would be tested only if those were all accepted.
        candidates = {each.slot: each for each in prices if not each.stem_length}
        if not candidates:
            return None
        slot, catch_up_seconds = self._slot, self._drafter.catch_up_seconds
        if slot is None or slot not in candidates or not self._steps_left:
            slot = min(candidates, key=catch_up_seconds)
            price = prices[candidates[slot]]
            cost = catch_up_seconds(slot) + _BURST_STEPS * (
                price.first_seconds + price.token_seconds
            )
            if cost > self._budget_seconds:
                return None
            self._budget_seconds -= cost
            self._slot, self._steps_left = slot, _BURST_STEPS
            self._rates.fade(self._drafter.name)
        if not catch_up_seconds(slot):
            self._steps_left -= 1
        return candidates[slot]
