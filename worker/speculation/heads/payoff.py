"""Decides whether a head follows the target at all.

The planner weighs each draft, but a head also costs *upkeep* for every token of the target's,
drafted or not. So an account has the time that the head has saved, less all that it has taken. The
head stops when that is overdrawn. The account then gains a small share of the target's time, until
it can pay for another trial, so a useless head costs about that share.
"""

from collections import defaultdict
from collections.abc import Hashable

_SHARE_OF_TIME = 0.01
# In plain steps: what a trial may lose, and the most credit or debt that is remembered.
_TRIAL_STEPS, _REMEMBERED_STEPS = 8, 64


class Payoff:
    def __init__(self, step_seconds: float) -> None:
        self.is_worth_it = True
        self._balance = _TRIAL_STEPS * step_seconds
        # A prompt's upkeep is charged when its request ends, since only its reply can repay that.
        self._deferred = defaultdict[Hashable, float](float)
        self._switch_seconds = 0.0

    def add(self, seconds: float) -> None:
        """Records time that the head has saved or, if it is negative, taken."""
        self._balance += seconds

    def add_switch(self, seconds: float) -> None:
        """Records the time that starting or stopping the head took. It is charged only while the
        head rests, so that it makes trials rarer, and no shorter."""
        self._switch_seconds += seconds

    def defer(self, request: Hashable, seconds: float) -> None:
        self._deferred[request] += seconds

    def end(self, request: Hashable) -> None:
        self._balance -= self._deferred.pop(request, 0.0)

    def rest(self, pass_seconds: float) -> None:
        """Records a pass of the target's that the head did not follow."""
        self._balance += _SHARE_OF_TIME * pass_seconds - self._switch_seconds
        self._switch_seconds = 0.0

    def review(self, step_seconds: float) -> None:
        """Takes the time of a plain step at the present load. A trial is cheaper at a lower one,
        so a head that did not pay in full batches starts again as soon as they are gone."""
        bound = _REMEMBERED_STEPS * step_seconds
        self._balance = min(max(self._balance, -bound), bound + sum(self._deferred.values()))
        least = 0.0 if self.is_worth_it else _TRIAL_STEPS * step_seconds
        self.is_worth_it = self._balance >= least
