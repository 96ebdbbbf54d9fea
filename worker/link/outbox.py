"""Carries events and the slots' state from the decode loop to the link, and says when to send them.

A call to Redis costs far more than an event in it. So when steps are quick, several go in one call.
"""

import math
import threading
from typing import NamedTuple, TypeGuard

from common.protocol.messages import CacheSummary, Event, SlotReport, Tokens

# No event waits longer than 25 ms for later steps. This leaves time for the sender to wake up.
_HOLD_SECONDS = 0.022
# From this many requests on, a request's steps in one call are joined into one event. That saves
# Redis and the gateways work. With fewer there is little to save, and each step stays a chunk.
_JOINING_REQUESTS = 16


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
            status = self.status
        requests = len({request_id for request_id, _ in events})
        return _joined(events) if _JOINING_REQUESTS <= requests < len(events) else events, status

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


def _is_of_reply(event: Event | None) -> TypeGuard[Tokens]:
    return isinstance(event, Tokens) and not (
        event.progress or event.prompt_logprobs or event.prompt_tokens
    )


def _joined(events: list[tuple[str, Event]]) -> list[tuple[str, Event]]:
    """Joins each request's consecutive events that add to its reply."""
    joined: list[tuple[str, Event]] = []
    latest: dict[str, int] = {}
    for request_id, event in events:
        at = latest.get(request_id)
        before = None if at is None else joined[at][1]
        if at is not None and _is_of_reply(before) and _is_of_reply(event):
            ids, text = before.ids + event.ids, before.text + event.text
            logprobs = (before.logprobs or []) + (event.logprobs or []) or None
            joined[at] = (
                request_id,
                Tokens(ids, text, before.origins + event.origins, None, logprobs),
            )
        else:
            latest[request_id] = len(joined)
            joined.append((request_id, event))
    return joined
