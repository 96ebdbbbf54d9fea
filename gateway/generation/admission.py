"""Limits how many choices of one key may wait for Redis, a model or the tokenizer, and words the
refusals of requests for which there is no room."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from common.broker.submission import Bounds, NoRoom, Submission
from common.errors import RequestError
from gateway.auth.keys import Caller
from gateway.config import Limits

_LONGEST_RETRY_AFTER = 60
# However short the queue may be, a burst this large can be tokenized for free slots.
_LOWEST_LIMIT = 256
# Redis does nothing else while it copies one request's jobs.
_LARGEST_SUBMISSION = 64 * 2**20


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.bounds = Bounds(limits.queue_length, limits.held_bytes, limits.stored_bytes)
        self._limit = max(limits.queue_length, _LOWEST_LIMIT)
        self._waiting = Counter[tuple[str | None, str | None]]()  # by key, and by any model awaited

    @contextmanager
    def enter(self, caller: Caller, choices: int = 1, model: str | None = None) -> Iterator[None]:
        """Counts a request as waiting until the block ends, or refuses it if too many are."""
        if self._waiting[caller.scope, model] >= self._limit:
            raise _queue_full(self._limit)
        with self._add(caller, choices, model):
            yield

    @contextmanager
    def set_aside(self, caller: Caller, choices: int, model: str) -> Iterator[None]:
        """Counts a request that has entered only among those that wait for this model, so that
        one long download does not shut out the requests for all others."""
        with self.enter(caller, choices, model), self._add(caller, -choices, None):
            yield

    @contextmanager
    def _add(self, caller: Caller, choices: int, model: str | None) -> Iterator[None]:
        self._waiting[caller.scope, model] += choices
        try:
            yield
        finally:
            self._waiting[caller.scope, model] -= choices

    def check_size(self, submission: Submission) -> None:
        """Refuses a request that would not fit however long it waited."""
        allowed = self.bounds.stored if submission.conversation else self.bounds.requests
        if submission.size > (limit := min(allowed, _LARGEST_SUBMISSION)):
            message = (
                f"The request would take over {limit >> 20} MiB of Redis. "
                "Each choice has its own copy of the prompt, prediction and grammar."
            )
            raise RequestError(message, status=413, code="request_too_large")

    def refusal(self, no_room: NoRoom) -> RequestError:
        if no_room.bound == "queue":
            return _queue_full(self.bounds.ahead, no_room.seconds)
        if no_room.bound == "stored":
            message = (
                f"This key's stored responses fill its {self.bounds.stored >> 20} MiB "
                "(--max-stored). Delete some, wait until they expire, or send `store: false`."
            )
            return _try_later(message, "storage_limit", no_room.seconds)
        message = (
            f"This key's open requests and retained replies fill its {self.bounds.requests >> 20} "
            "MiB of Redis (--max-held)."
        )
        return _try_later(message, "memory_limit", no_room.seconds)


def _queue_full(limit: int, seconds: float = 0.0) -> RequestError:
    message = f"The queue is full: {limit} requests are ahead of this one."
    return _try_later(message, "queue_full", seconds)


def _try_later(message: str, code: str, seconds: float) -> RequestError:
    retry_after = min(max(math.ceil(seconds), 1), _LONGEST_RETRY_AFTER)
    return RequestError(message, status=429, code=code, retry_after=retry_after)
