"""While a local draft model does not pay, tests on a small budget whether it does again.

A probe drafts one token a step for one slot, and for others that add little to its pass. The
target's own pick shows whether that was right, so the token need not be verified.
"""

import math
from collections.abc import Mapping
from itertools import islice

from worker.slots.slot import Slot
from worker.speculation.drafters.base import Drafter, Price
from worker.speculation.planning.acceptance_rates import AcceptanceRates
from worker.speculation.proposal import Proposal

_SHARE_OF_TIME = 0.01
# Probes come in bursts, since the model must first catch up with the slot's context.
_BURST_STEPS = 8
_BURST_TOKENS = 64  # a burst for many slots ends sooner


class Probe:
    def __init__(self, drafter: Drafter, rates: AcceptanceRates) -> None:
        self._drafter = drafter
        self._rates = rates
        self._budget_seconds = 0.0
        self._slot: Slot | None = None
        self._steps_left = self._width = 0

    def earn(self, pass_seconds: float) -> None:
        self._budget_seconds += _SHARE_OF_TIME * pass_seconds

    def choose(self, prices: Mapping[Proposal, Price], pass_seconds: float) -> list[Proposal]:
        """Returns the proposals to probe. Call it once in each step that leaves a model unused."""
        self.earn(pass_seconds)
        # After other draft tokens, a probe would be tested only if those were all accepted.
        candidates = {each.slot: each for each in prices if not each.stem_length}
        if not candidates:
            return []
        slot, catch_up_seconds = self._slot, self._drafter.catch_up_seconds
        if slot is None or slot not in candidates or not self._steps_left:
            slot = min(candidates, key=catch_up_seconds)
            if not self._start_burst(slot, candidates, prices, pass_seconds):
                return []
        if catch_up_seconds(slot):
            return [candidates[slot]]
        self._steps_left -= 1
        others = (
            each for s, each in candidates.items() if s is not slot and not catch_up_seconds(s)
        )
        return [candidates[slot], *islice(others, self._width - 1)]

    def _start_burst(
        self,
        slot: Slot,
        candidates: Mapping[Slot, Proposal],
        prices: Mapping[Proposal, Price],
        pass_seconds: float,
    ) -> bool:
        """Starts one if the budget allows. A model that has never drafted and has nothing to catch
        up on, as a head, need not wait: its prior alone may be what keeps it unused. That cannot
        be so if its pass is slower than the target's."""
        name, price = self._drafter.name, prices[candidates[slot]]
        catch_up = self._drafter.catch_up_seconds(slot)
        # More slots may at most double the time of a pass.
        most = price.first_seconds / price.token_seconds if price.token_seconds else math.inf
        width = 1 if catch_up else int(max(min(len(candidates), most), 1))
        steps = min(math.ceil(_BURST_TOKENS / width), _BURST_STEPS)
        cost = catch_up + steps * (price.first_seconds + width * price.token_seconds)
        is_first = self._slot is None and not catch_up and self._rates.is_untried(name)
        if cost > self._budget_seconds and not (is_first and price.first_seconds < pass_seconds):
            return False
        self._budget_seconds -= cost
        self._slot, self._steps_left, self._width = slot, steps, width
        self._rates.fade(name)
        return True
