"""The moving average behind every duration that a worker learns while it serves."""

import math
from dataclasses import dataclass

_MIN_RISE_SECONDS = 0.0001


@dataclass(slots=True)
class MovingAverage:
    weight: float  # of the newest sample
    value: float = 0.0

    def add(self, sample: float, *, max_rise: float = math.inf) -> None:
        """A sample counts as at most `max_rise` above the average, so one stall does little."""
        self.value += self.weight * min(sample - self.value, max_rise)

    def add_seconds(self, seconds: float) -> None:
        """Adds a measured time, which counts as at most twice the average, or a little above it."""
        self.add(seconds, max_rise=max(self.value, _MIN_RISE_SECONDS))
