"""What a pass costs by its number of rows, as measured on this model and device."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from worker.model import Model, Span

Clock = Callable[[], float]

# Kernels work in tiles, so the curve has steps, and a planner needs the small counts one by one.
FINE_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 32, 64, 128, 256, 512)
COARSE_ROWS = (1, 2, 4, 16, 64, 256, 512)

_LONGEST_PASS_SECONDS = 0.4
_MEASURING_SECONDS = 2.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 7

# How a live pass corrects the curve. An error counts up to this log ratio, so a stall does little.
_LARGEST_ERROR = 0.3
# This share of it is put down to the host's speed, and moves the whole curve.
_HOST_SHARE = 0.1
# The rest goes into a running mean for that row count, over at most this many passes.
_MEMORY = 30


class CostCurve:
    """`by_rows` is what to plan with, and never falls: no pass need cost more than a larger one."""

    def __init__(self, measured: Mapping[int, float], max_rows: int) -> None:
        rows = [0, *sorted(measured)]
        seconds = [0.0, *(measured[count] for count in rows[1:])]
        # Past the last measurement, cost grows as it did over the upper half of them.
        half = rows[-1] // 2
        slope = max(seconds[-1] - np.interp(half, rows, seconds), 0.0) / (rows[-1] - half)
        counts = np.arange(max_rows + 1)
        self._seconds = np.interp(counts, rows, seconds) + slope * np.maximum(counts - rows[-1], 0)
        self._passes = np.full(max_rows + 1, float(_LEAST_ROUNDS))
        self.by_rows = self._for_planning()

    def observe(self, rows: int, seconds: float) -> None:
        if seconds <= 0:
            return
        error = min(max(math.log(seconds / self._seconds[rows]), -_LARGEST_ERROR), _LARGEST_ERROR)
        self._passes[rows] = min(self._passes[rows] + 1, _MEMORY)
        self._seconds *= math.exp(_HOST_SHARE * error)
        self._seconds[rows] *= math.exp((1 - _HOST_SHARE) * error / self._passes[rows])
        self.by_rows = self._for_planning()

    def seconds(self, rows: int) -> float:
        """The time for `rows` rows, in as many passes as they need."""
        passes, rest = divmod(rows, len(self.by_rows) - 1)
        return float(passes * self.by_rows[-1] + self.by_rows[rest])

    def rows_within(self, seconds: float) -> int:
        """The most rows of a pass that takes no longer than this."""
        return int(np.searchsorted(self.by_rows, seconds, side="right")) - 1

    def _for_planning(self) -> NDArray[np.float64]:
        return np.minimum.accumulate(self._seconds[::-1])[::-1]


def measure_costs(model: Model, row_counts: Sequence[int], clock: Clock) -> CostCurve:
    """Times passes on an empty model. Sizes take turns and each keeps its median, so a busy
    moment on the host does not bend the curve."""

    def time_pass(rows: int) -> float:
        tokens = [row % model.vocabulary_size for row in range(rows)]
        start = clock()
        model.decode([Span(0, 0, tokens, min(rows, model.max_outputs))])
        seconds = clock() - start
        model.truncate(0, 0)
        return seconds

    time_pass(1)  # the first pass also pages the weights in
    start = clock()
    times: dict[int, list[float]] = {}
    for rows in (count for count in row_counts if count <= model.max_rows):
        times[rows] = [time_pass(rows)]
        if rows >= 8 and times[rows][0] > _LONGEST_PASS_SECONDS:
            break
    for done in range(1, _MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and clock() - start > _MEASURING_SECONDS:
            break
        for rows, samples in times.items():
            samples.append(time_pass(rows))
    return CostCurve({rows: statistics.median(t) for rows, t in times.items()}, model.max_rows)
