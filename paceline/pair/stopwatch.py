"""Times a model's passes a few at a time, between other work.

A shared host's speed drifts, and not for all batch sizes alike: passes that were timed within ten
seconds gave speed-ups a quarter too high. So the rounds are spread over the whole recording.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice

from worker.kv.pool import KvPool
from worker.kv.sequence import Feed

_USUAL_SIZE = 5  # sizes up to this are in every round, and larger ones take turns
_LONGEST_STALL = 2.0  # times the median; a longer pass counts as this long


class Stopwatch:
    def __init__(self, pool: KvPool, batch_sizes: Sequence[int], text: list[int]) -> None:
        """Passes follow `text`, which takes a sequence of the pool."""
        self._pool, self._text, self._sequence = pool, text, pool.open()
        self._usual = [size for size in batch_sizes if size <= _USUAL_SIZE]
        self._larger = cycle(size for size in batch_sizes if size > _USUAL_SIZE)
        self._samples = defaultdict[int, list[tuple[float, float]]](list)
        self._paces: list[float] = []
        for start in range(0, len(text), pool.model.max_batch_size):
            pool.run([Feed(self._sequence, text[start : start + pool.model.max_batch_size], 0)])

    @property
    def pace(self) -> float:
        """The mean time of a round's usual passes, which stands for the host's speed."""
        return _mean(self._paces)

    @property
    def noise(self) -> float:
        """The spread of a pass's time, as a share of it."""
        logs = ([math.log(seconds) for seconds, _ in self._samples[size]] for size in self._usual)
        return statistics.fmean(map(statistics.pstdev, logs))

    def run_round(self, pace: float | None = None) -> float:
        """Times each usual size once, and returns its pace. `pace` is another model's at this
        moment, to scale the times by."""
        sizes = (*self._usual, *islice(self._larger, 1))
        if max(sizes) > self._pool.empty_cells:  # replies have filled the pool
            return self.pace
        self._time(1)  # slow after other work, which would make plain decoding look costly
        times = {size: self._time(size) for size in sizes}
        self._paces.append(own := sum(times[size] for size in self._usual))
        for size, seconds in times.items():
            self._samples[size].append((seconds, pace or own))
        return own

    def costs(self, pace: float) -> dict[int, float]:
        """Returns the seconds of a pass by batch size, at that pace."""
        return {
            size: pace * _mean([seconds / then for seconds, then in samples])
            for size, samples in sorted(self._samples.items())
        }

    def _time(self, size: int) -> float:
        pool, tokens = self._pool, list(islice(cycle(self._text), size))
        if pool.limits.is_recurrent:
            pool.checkpoint(self._sequence)
        start = pool.clock()
        pool.run([Feed(self._sequence, tokens, min(size, pool.model.max_outputs))])
        seconds = pool.clock() - start
        pool.roll_back(self._sequence, len(self._text))
        return seconds


def _mean(values: list[float]) -> float:
    """The mean, with stalls capped. A median would ignore slow passes, which a reply pays for."""
    most = _LONGEST_STALL * statistics.median(values)
    return statistics.fmean(min(value, most) for value in values)
