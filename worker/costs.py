"""What a pass costs by its number of rows, as measured on this model and device."""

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


class CostCurve:
    def __init__(self, measured: Mapping[int, float], max_rows: int) -> None:
        rows = sorted(measured)
        # Noise only ever adds time, and no pass needs to cost more than a larger one.
        seconds = np.minimum.accumulate([measured[count] for count in reversed(rows)])[::-1]
        # Past the last measurement, cost grows as it did over the upper half of them.
        half = rows[-1] // 2
        self._slope = (seconds[-1] - np.interp(half, [0, *rows], [0, *seconds])) / (rows[-1] - half)
        counts = np.arange(max_rows + 1)
        beyond = np.maximum(counts - rows[-1], 0) * self._slope
        self.by_rows: NDArray[np.float64] = np.interp(counts, [0, *rows], [0, *seconds]) + beyond

    def seconds(self, rows: int) -> float:
        """The time for `rows` rows, in as many passes as they need."""
        passes, rest = divmod(rows, len(self.by_rows) - 1)
        return float(passes * self.by_rows[-1] + self.by_rows[rest])

    def rows_within(self, seconds: float) -> int:
        """The most rows of a pass that takes no longer than this."""
        return int(np.searchsorted(self.by_rows, seconds, side="right")) - 1


def measure_costs(model: Model, row_counts: Sequence[int], clock: Clock) -> CostCurve:
    """Times passes on an empty model. Sizes take turns and each keeps its best time, so a busy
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
    best: dict[int, float] = {}
    for rows in (count for count in row_counts if count <= model.max_rows):
        best[rows] = time_pass(rows)
        if rows >= 8 and best[rows] > _LONGEST_PASS_SECONDS:
            break
    for done in range(1, _MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and clock() - start > _MEASURING_SECONDS:
            break
        for rows in best:
            best[rows] = min(best[rows], time_pass(rows))
    return CostCurve(best, model.max_rows)
