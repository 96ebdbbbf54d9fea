"""What a pass costs on this model and device, kept true by every live pass.

    seconds = speed * (curve(rows) + a * attended + b * context - saving if the shape repeats)

The curve runs through a knot at each measured row count. `context` is the cells of the pass's
sequences, and `attended` counts them once for each row. A Kalman filter holds all the unknowns, so
an error is put down to whatever is least certain: a row count seldom seen, a context longer than
any before, or the host's speed, which is never certain for long.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.backend.protocol import Span

Clock = Callable[[], float]
Seconds = NDArray[np.float64]

# Standard deviations, as shares: of one pass, of the host's speed from one pass to the next, and of
# a knot that start-up measured or only extrapolated.
_PASS_NOISE, _SPEED_DRIFT = 0.12, 0.03
_MEASURED_DOUBT, _EXTRAPOLATED_DOUBT = 0.1, 0.25
# A first idea of how many cells double the cost of a row, and of a pass.
_CELLS_A_ROW, _CELLS_A_PASS = 1024, 8192
# With each pass, this share of the first doubt comes back.
_FORGETTING = 0.001
# An error counts up to this share of the expected time, so a stall does little.
_LARGEST_ERROR = 0.3
_HOPE = 0.3  # in standard deviations
# A noisy host can leave a row count priced too high, and if the planner then avoids it, nothing
# corrects it. So each count is offered at a discount of noise * sqrt(age / _STALE_AGE). The noise
# is the mean relative error of a pass. The age is the number of passes since one of that size last
# took as long as expected; start-up's measurements begin stale.
_STALE_AGE = 400
_LARGEST_DISCOUNT = 0.4
_NOISE_TRACKING = 0.02

# The unknowns after the knots.
_ATTENDED, _CONTEXT, _SAVING, _SPEED = range(-4, 0)


class Load(NamedTuple):
    """What a pass held."""

    rows: int
    context: int = 0
    attended: int = 0
    repeats_shape: bool = False

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Load":
        rows = context = attended = 0
        for span in spans:
            rows += len(span.tokens)
            context += span.position
            attended += len(span.tokens) * span.position
        return cls(rows, context, attended)


class CostCurve:
    def __init__(self, measured: Mapping[int, float], max_batch_size: int) -> None:
        rows = [0, *sorted(measured)]
        seconds = [0.0, *(measured[count] for count in rows[1:])]
        doubts = [_MEASURED_DOUBT * value for value in seconds]
        # Past the last measurement, cost grows as it did over the upper half of them.
        half = rows[-1] // 2
        slope = max(seconds[-1] - float(np.interp(half, rows, seconds)), 0.0) / (rows[-1] - half)
        while rows[-1] < max_batch_size:
            seconds.append(seconds[-1] + slope * rows[-1])
            doubts.append(_EXTRAPOLATED_DOUBT * seconds[-1])
            rows.append(2 * rows[-1])
        self.max_batch_size = max_batch_size
        self._knots = rows
        self._counts = np.arange(max_batch_size + 1.0)
        self._state = np.array([*seconds, 0.0, 0.0, 0.0, 0.0])
        self._least = self._state / 4
        row, one = seconds[-1] / rows[-1], seconds[1]
        doubts += [row / _CELLS_A_ROW, one / _CELLS_A_PASS, _MEASURED_DOUBT * one, _PASS_NOISE]
        self._doubt = np.diag(np.square(doubts))
        self._returning_doubt = _FORGETTING * self._doubt
        self._returning_doubt[_SPEED, _SPEED] = _SPEED_DRIFT**2
        self._speed = 1.0
        self._ages = np.full(len(rows), float(_STALE_AGE))
        self._noise = 0.0

    @cached_property
    def by_size(self) -> Seconds:
        """With no context, and a shape that is new. It never falls, and so can be searched."""
        return self._through(np.minimum.accumulate(self._state[:_ATTENDED][::-1])[::-1])

    @cached_property
    def optimistic_by_size(self) -> Seconds:
        """To plan with. A row count that was measured too high would otherwise never be tried, and
        so never be corrected. It may fall: a whole tile can be quicker than part of one."""
        knots = (self._state - _HOPE * np.sqrt(self._doubt.diagonal()))[:_ATTENDED]
        discounts = np.minimum(self._noise * np.sqrt(self._ages / _STALE_AGE), _LARGEST_DISCOUNT)
        return self._through(knots * (1 - discounts))

    @property
    def per_attended_cell(self) -> float:
        return self._speed * float(self._state[_ATTENDED])

    @property
    def per_context_cell(self) -> float:
        return self._speed * float(self._state[_CONTEXT])

    @property
    def per_plain_cell(self) -> float:
        """For each cell of a sequence that has one row in the pass."""
        return self.per_attended_cell + self.per_context_cell

    @property
    def token_seconds(self) -> float:
        """For each row of a long text."""
        return self._speed * float(self._state[_ATTENDED - 1]) / self._knots[-1]

    @property
    def reshaping(self) -> float:
        """What a pass saves if it has the shape of the one before, and so reuses its graph."""
        return self._speed * float(self._state[_SAVING])

    def seconds(self, rows: int, context: int = 0) -> float:
        """The time for `rows` rows after `context` cells, in as many passes as they need."""
        passes, rest = divmod(rows, self.max_batch_size)
        seconds = float(passes * self.by_size[-1] + self.by_size[rest])
        if context and rows:
            seconds += context * (rows * self.per_attended_cell + self.per_context_cell)
        return seconds

    def plain_step_seconds(self, contexts: Sequence[int]) -> float:
        """One of a run of passes that add one token to each of these sequences."""
        return self.seconds(len(contexts)) + sum(contexts) * self.per_plain_cell - self.reshaping

    def tokens_within(self, seconds: float, context: int = 0) -> int:
        """The most rows of a pass after `context` cells that takes no longer than this."""
        curve = self.by_size + context * self.per_attended_cell * self._counts
        seconds -= context * self.per_context_cell
        return max(int(np.searchsorted(curve, seconds, side="right")) - 1, 0)

    def observe(self, load: Load, seconds: float) -> None:
        if seconds <= 0:
            return
        weights = self._weights(load)
        expected = weights[_SPEED] = float(weights @ self._state)
        bound = _LARGEST_ERROR * expected
        error = min(max(seconds / self._speed - expected, -bound), bound)
        self._noise += _NOISE_TRACKING * (abs(error) / expected - self._noise)
        self._ages += 1
        if error > -_PASS_NOISE / 2 * expected:
            self._ages *= 1 - weights[:_ATTENDED]

        self._doubt *= 1 - _FORGETTING
        self._doubt += self._returning_doubt
        pull = self._doubt @ weights
        gain = pull / (float(weights @ pull) + (_PASS_NOISE * expected) ** 2)
        self._doubt -= gain[:, None] * pull
        self._state += gain * error
        # The last unknown is the relative error of the speed, which is taken out at once.
        self._speed *= 1 + float(self._state[_SPEED])
        self._state[_SPEED] = 0.0
        np.maximum(self._state, self._least, out=self._state)
        self._state[_SAVING] = min(self._state[_SAVING], self._state[1:_ATTENDED].min() / 2)
        self.__dict__.pop("by_size", None)
        self.__dict__.pop("optimistic_by_size", None)

    def _weights(self, load: Load) -> Seconds:
        weights = np.zeros(len(self._state))
        above = bisect_left(self._knots, load.rows)
        low, high = self._knots[above - 1 : above + 1]
        weights[above] = share = (load.rows - low) / (high - low)
        weights[above - 1] = 1 - share
        weights[_ATTENDED:_SPEED] = load.attended, load.context, -load.repeats_shape
        return weights

    def _through(self, knots: Seconds) -> Seconds:
        seconds: Seconds = np.interp(self._counts, self._knots, self._speed * knots)
        return seconds
