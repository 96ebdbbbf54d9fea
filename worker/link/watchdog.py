"""Tells a long step from a decode loop that has stopped advancing."""

# A step may also take this many times as long as the longest so far.
_STALL_FACTOR = 10


class Watchdog:
    """Detects a stalled decode loop. A gap between two checks counts as `longest_tick` at most:
    if the whole process was suspended, the loop had no chance to advance."""

    def __init__(self, stall_seconds: float, longest_tick: float) -> None:
        self._stall_seconds = stall_seconds
        self._longest_tick = longest_tick
        self._checked_at = 0.0
        self._loops = -1
        self._longest_step = 0.0
        self.waited = 0.0

    def is_stalled(self, now: float, loops: int, *, has_work: bool) -> bool:
        """Whether `loops`, the decode loop's iteration count, has stood still for too long."""
        tick, self._checked_at = min(now - self._checked_at, self._longest_tick), now
        if has_work and loops == self._loops:
            self.waited += tick
        else:
            self._longest_step = max(self._longest_step, self.waited)
            self._loops, self.waited = loops, 0.0
        return self.waited > max(self._stall_seconds, _STALL_FACTOR * self._longest_step)
