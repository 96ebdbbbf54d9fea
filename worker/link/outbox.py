"""Carries events and the slots' state from the decode loop to the link, and says when to send them.

A call to Redis costs far more than an event in it. So when steps are quick, several go in one call.
"""

import math
import threading
from typing import NamedTuple

from common.protocol.messages import CacheSummary, Event, SlotReport, Tokens

# No event waits longer than 25 ms for later steps. This leaves time for the sender to wake up.
_HOLD_SECONDS = 0.022


class Status(NamedTuple):
    slots: list[SlotReport]
    cache_summary: CacheSummary
    wants_jobs: bool


class Outbox:
    def __init__(self, slots: list[SlotReport]) -> None:
        self.status = Status(slots, CacheSummary(), wants_jobs=True)
        self.due_at = math.inf  # when to send what it holds
        self.loops = 0  # of the decode loop
        self._lock = threading.Lock()
        self._events: list[tuple[str, Event]] = []
        self._streaming: set[str] = set()  # requests that have had their first text
        self._last_put = -math.inf

    def put(self, events: list[tuple[str, Event]], status: Status, now: float) -> bool:
        """Adds what one turn of the decode loop has to say. Returns whether `due_at` moved."""
        next_step, self._last_put = 2 * now - self._last_put, now
        may_wait = self._may_wait(events)
        with self._lock:
            self._events += events
            self.status, self.loops, before = status, self.loops + 1, self.due_at
            deadline = min(before, now + _HOLD_SECONDS)
            self.due_at = deadline if may_wait and next_step < deadline else min(before, now)
            return self.due_at < before

    def is_holding(self, now: float) -> bool:
        """Returns whether it has events that may wait for another step."""
        return now < self.due_at < math.inf

    def take(self) -> tuple[list[tuple[str, Event]], Status]:
        with self._lock:
            events, self._events, self.due_at = self._events, [], math.inf
            return events, self.status

    def _may_wait(self, events: list[tuple[str, Event]]) -> bool:
        """Returns whether these are all tokens in mid-reply. A first token or an ending is not."""
        may_wait = bool(events)
        for request_id, event in events:
            if not isinstance(event, Tokens):
                self._streaming.discard(request_id)
                may_wait = False
            elif request_id not in self._streaming:
                may_wait = False
                if event.text:
                    self._streaming.add(request_id)
        return may_wait
