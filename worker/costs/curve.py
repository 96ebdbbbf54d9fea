"""Predicts the time of a forward pass on this model and device, and learns from every live pass.

    seconds = slowdown * (curve(batch size) + a * attended + b * context - graph reuse saving)

On a GPU, a shape's first repeat also pays for a capture, and unequal spans for foreign cells. A
recurrent model pays the curve once for each micro-batch, and for each state that it copies.

The curve is piecewise linear, with a knot at each measured batch size. A Kalman filter estimates
all the unknowns together, so it attributes an error to whichever is least certain: a batch size
seldom seen, a context longer than any before, or the host's slowdown, which always drifts.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.costs.average import MovingAverage
from worker.costs.load import Load, extra_states, micro_batches

Clock = Callable[[], float]
Seconds = NDArray[np.float64]

# Relative standard deviations: of one pass's time, of the slowdown from one pass to the next, and
# of a knot that start-up measured or only extrapolated.
_PASS_NOISE, _SLOWDOWN_DRIFT = 0.12, 0.03
_MEASURED_STD, _EXTRAPOLATED_STD = 0.1, 0.25
# Priors for a and b: how many cells of context double the cost of a token, and of a pass.
_CELLS_PER_TOKEN, _CELLS_PER_PASS = 1024, 8192
_STATES_PER_PASS = 32  # likewise, how many copies of a recurrent state double the cost of a pass
# Each pass moves the covariance this far back to its prior, so the filter never stops learning.
_FORGETTING = 0.001
# An error counts up to this share of the expected time, so a stall does little.
_LARGEST_ERROR = 0.3
# A noisy host can leave a batch size priced too high, and if the planner then avoids it, nothing
# corrects it. So the planner sees each knot _OPTIMISM standard deviations low, and discounted by
# noise * sqrt(age / _STALE_AGE). The noise is the mean relative error of a pass. The age counts the
# passes since one of that size last took as long as expected; start-up's measurements begin stale.
_OPTIMISM = 0.3
_STALE_AGE = 400
_LARGEST_DISCOUNT = 0.4
# The share of a pass that a reused graph may save, and that a replayed one may.
_LARGEST_SAVING, _LARGEST_REPLAY_SAVING = 0.5, 0.9

# The filter's state is the knots' seconds, followed by these.
_ATTENDED, _CONTEXT, _STATE, _FOREIGN, _CAPTURE, _SAVING, _SLOWDOWN = range(-7, 0)

_Amount = Annotated[float, msgspec.Meta(ge=0)]


class DeviceCosts(msgspec.Struct, frozen=True):
    """What start-up measures only on a GPU. A zero means that it found no such effect."""

    replay_saving: _Amount = 0.0  # seconds, for a shape's second repeat and those after it
    capture_seconds: _Amount = 0.0  # how much longer than a replay its first repeat takes
    per_foreign_cell: _Amount = 0.0  # seconds: see `Load.foreign`
    # The batch size whose tokens take as long as the fixed cost of a large pass.
    break_even_size: Annotated[int, msgspec.Meta(ge=0)] = 0
    # Seconds to copy a sequence to host memory: for each byte, and each run of adjacent cells.
    per_copied_byte: _Amount = 0.0
    per_copied_run: _Amount = 0.0


class CostCurve:
    def __init__(
        self, measured: Mapping[int, float], max_batch_size: int, device: DeviceCosts | None = None
    ) -> None:
        self.device = device
        self.dense_cells = 0  # as of the last pass: see `KvPool.dense_cells`
        self.max_rollback: int | None = None  # of a recurrent model: see `learn_states`
        found = device or DeviceCosts()
        sizes = [0, *sorted(measured)]
        seconds = [0.0, *(measured[size] for size in sizes[1:])]
        stds = [_MEASURED_STD * value for value in seconds]
        # Past the last measurement, cost grows as it did over the upper half of them.
        half = sizes[-1] // 2
        slope = max(seconds[-1] - float(np.interp(half, sizes, seconds)), 0.0) / (sizes[-1] - half)
        while sizes[-1] < max_batch_size:
            seconds.append(seconds[-1] + slope * sizes[-1])
            stds.append(_EXTRAPOLATED_STD * seconds[-1])
            sizes.append(2 * sizes[-1])
        self.max_batch_size = max_batch_size
        self._knots = sizes
        self._sizes = np.arange(max_batch_size + 1.0)
        self._state = np.array([*seconds, *[0.0] * -_ATTENDED])
        self._floor = self._state / 4
        shape_costs = found.per_foreign_cell, found.capture_seconds, found.replay_saving
        self._state[_FOREIGN:_SLOWDOWN] = shape_costs
        self._largest_saving = _LARGEST_REPLAY_SAVING if found.replay_saving else _LARGEST_SAVING
        token, one = seconds[-1] / sizes[-1], seconds[1]
        stds += [token / _CELLS_PER_TOKEN, one / _CELLS_PER_PASS, 0.0]
        stds += [_EXTRAPOLATED_STD * value for value in shape_costs[:2]]  # so a zero stays zero
        stds += [_MEASURED_STD * one, _PASS_NOISE]
        self._covariance = np.diag(np.square(stds))
        self._process_noise = _FORGETTING * self._covariance
        self._process_noise[_SLOWDOWN, _SLOWDOWN] = _SLOWDOWN_DRIFT**2
        self._slowdown = 1.0
        self._ages = np.full(len(sizes), float(_STALE_AGE))
        self._noise = MovingAverage(weight=0.02)

    def learn_states(self, max_rollback: int) -> None:
        """Makes this a recurrent model's curve, which learns what a copy of a state costs."""
        self.max_rollback = max_rollback
        self._covariance[_STATE, _STATE] = variance = (self._state[1] / _STATES_PER_PASS) ** 2
        self._process_noise[_STATE, _STATE] = _FORGETTING * variance

    @cached_property
    def by_size(self) -> Seconds:
        """Seconds by batch size, with no context or graph reuse. It is monotonic, for searching."""
        return self._interpolate(np.minimum.accumulate(self._state[:_ATTENDED][::-1])[::-1])

    @cached_property
    def optimistic_by_size(self) -> Seconds:
        """As `by_size`, but discounted so that the planner explores uncertain batch sizes. It is
        not monotonic: a kernel's whole tile can be quicker than part of one."""
        knots = (self._state - _OPTIMISM * np.sqrt(self._covariance.diagonal()))[:_ATTENDED]
        discounts = self._noise.value * np.sqrt(self._ages / _STALE_AGE)
        return self._interpolate(knots * (1 - np.minimum(discounts, _LARGEST_DISCOUNT)))

    @property
    def per_attended_cell(self) -> float:
        return self._slowdown * float(self._state[_ATTENDED])

    @property
    def per_context_cell(self) -> float:
        return self._slowdown * float(self._state[_CONTEXT])

    @property
    def per_decode_cell(self) -> float:
        """Seconds for each cell of context, for a sequence with one token in the batch."""
        return self.per_attended_cell + self.per_context_cell

    @property
    def token_seconds(self) -> float:
        """Seconds for each token of a large batch, as in prefill."""
        return self._slowdown * float(self._state[_ATTENDED - 1]) / self._knots[-1]

    @property
    def graph_reuse_seconds(self) -> float:
        """Seconds that a pass saves if its shape is steady, so that its graph is reused."""
        return self._slowdown * float(self._state[_SAVING])

    @property
    def per_foreign_cell(self) -> float:
        return self._slowdown * float(self._state[_FOREIGN])

    def saving(self, repeats: int) -> float:
        """Seconds that a pass saves after so many of its shape. A capture may make it negative."""
        capture = self._slowdown * float(self._state[_CAPTURE]) if repeats == 1 else 0.0
        return self.graph_reuse_seconds - capture if repeats else 0.0

    def seconds(self, tokens: int, context: int = 0) -> float:
        """The time for `tokens` tokens after `context` cells, in as many passes as they need."""
        passes, rest = divmod(tokens, self.max_batch_size)
        seconds = float(passes * self.by_size[-1] + self.by_size[rest])
        if context and tokens:
            context = max(context, self.dense_cells)
            seconds += context * (tokens * self.per_attended_cell + self.per_context_cell)
        return seconds

    def attention_seconds(self, contexts: Sequence[int], width: int = 1) -> float:
        """What sequences of these lengths add to a pass that has `width` tokens of each."""
        attended = width * self.per_attended_cell
        states = 0.0 if self.max_rollback is None else self.state_seconds(len(contexts), width)
        if self.dense_cells:
            return states + self.dense_cells * (len(contexts) * attended + self.per_context_cell)
        return states + sum(contexts) * (attended + self.per_context_cell)

    def state_seconds(self, sequences: int, width: int) -> float:
        """What their recurrent states add to a pass that has `width` tokens of each sequence."""
        states = extra_states([width] * sequences, self.max_rollback or 0) if sequences else 0
        return states * self._slowdown * float(self._state[_STATE])

    def split_seconds(self, lengths: Sequence[int]) -> float:
        """What a recurrent model's pass loses because its spans have these unequal lengths."""
        return max(sum(map(self.seconds, micro_batches(lengths))) - self.seconds(sum(lengths)), 0.0)

    def plain_step_seconds(self, contexts: Sequence[int]) -> float:
        """The time of a steady decode step without drafts, for sequences of these lengths."""
        attention = self.attention_seconds(contexts)
        return self.seconds(len(contexts)) + attention - self.graph_reuse_seconds

    def tokens_within(self, seconds: float, context: int = 0) -> int:
        """The largest batch size whose pass after `context` cells takes at most `seconds`."""
        context = max(context, self.dense_cells)
        curve = self.by_size + context * self.per_attended_cell * self._sizes
        seconds -= context * self.per_context_cell
        return max(int(curve.searchsorted(seconds, side="right")) - 1, 0)

    def observe(self, load: Load, seconds: float) -> None:
        """Updates the estimates with the measured time of one pass."""
        if seconds <= 0:
            return
        weights = self._weights(load)
        expected = weights[_SLOWDOWN] = float(weights @ self._state)
        bound = _LARGEST_ERROR * expected
        error = min(max(seconds / self._slowdown - expected, -bound), bound)
        self._noise.add(abs(error) / expected)
        self._ages += 1
        if error > -_PASS_NOISE / 2 * expected and len(load.micro_batches) < 2:
            self._ages *= 1 - weights[:_ATTENDED]

        # The Kalman filter's predict step, and then its update.
        self._covariance *= 1 - _FORGETTING
        self._covariance += self._process_noise
        cross = self._covariance @ weights
        gain = cross / (float(weights @ cross) + (_PASS_NOISE * expected) ** 2)
        self._covariance -= gain[:, None] * cross
        self._state += gain * error
        # The last unknown is the slowdown's relative error, which is folded into it at once.
        self._slowdown *= 1 + float(self._state[_SLOWDOWN])
        self._state[_SLOWDOWN] = 0.0
        np.maximum(self._state, self._floor, out=self._state)
        quickest = self._state[1:_ATTENDED].min()
        self._state[_SAVING] = min(self._state[_SAVING], self._largest_saving * quickest)
        self.__dict__.pop("by_size", None)
        self.__dict__.pop("optimistic_by_size", None)

    def _weights(self, load: Load) -> Seconds:
        weights = np.zeros(len(self._state))
        for size in load.micro_batches or (load.batch_size,):
            above = bisect_left(self._knots, size)
            low, high = self._knots[above - 1 : above + 1]
            share = (size - low) / (high - low)
            weights[above] += share
            weights[above - 1] += 1 - share
        weights[_ATTENDED:_CAPTURE] = load.attended, load.context, load.states, load.foreign
        weights[_CAPTURE:_SLOWDOWN] = load.repeats == 1, -min(load.repeats, 1)
        return weights

    def _interpolate(self, knots: Seconds) -> Seconds:
        seconds: Seconds = np.interp(self._sizes, self._knots, self._slowdown * knots)
        return seconds
