"""What the next passes of a chain head will cost, as a straight line over the slots in them.

On a GPU that replays a repeated shape, that depends on a pass's place in the step. The first has
the backlog's shape, the second a new one, and the third captures that. Only later ones are cheap.
With one price for all, short drafts would look dear, and so stay short.
"""

from collections.abc import Sequence
from statistics import fmean

from worker.backend.head import HeadSpan
from worker.costs.average import MovingAverage
from worker.speculation.heads.costs import HeadCosts

_PLACES = 4  # the last stands for all later passes
_LOOKAHEAD = 6  # passes, whose mean is the price of each after the next


class ChainCosts:
    def __init__(self, costs: HeadCosts, *, replays_graphs: bool) -> None:
        self._costs, self._done = costs, 0
        # Start-up repeats one shape, so it has measured a graph replay.
        replay = costs.drafts.seconds(1)
        self._fixed = [MovingAverage(0.1, replay) for _ in range(_PLACES * replays_graphs)]

    def begin_step(self) -> None:
        self._done = 0

    def line(self, count: int) -> tuple[float, float, float]:
        """Returns the fixed part of the next pass, that of each later one, and what a slot adds."""
        one, slope = self._costs.drafts.seconds(1), self._slope(count)
        if not self._fixed:
            return max(one - slope, 0.0), max(one - slope, 0.0), slope
        first, *later = (self._at(self._done + n).value for n in range(1 + _LOOKAHEAD))
        return max(first, 0.0), max(fmean(later), 0.0), slope

    def observe(self, spans: Sequence[HeadSpan], seconds: float) -> None:
        if self._fixed:
            count, drafts = len(spans), self._costs.drafts
            backlog = sum([len(span.tokens) for span in spans]) - count
            seconds -= backlog * self._costs.upkeep.token_seconds + count * self._slope(count)
            seconds -= sum([span.position for span in spans]) * drafts.per_decode_cell
            self._at(self._done).add(seconds, max_rise=drafts.seconds(1))
            self._done += 1

    def _slope(self, count: int) -> float:
        drafts = self._costs.drafts
        return (drafts.seconds(count) - drafts.seconds(1)) / max(count - 1, 1)

    def _at(self, place: int) -> MovingAverage:
        return self._fixed[min(place, _PLACES - 1)]
