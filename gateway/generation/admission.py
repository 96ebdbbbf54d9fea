"""Limits how many requests of one key may wait for Redis, a model or the tokenizer."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from common.errors import RequestError
from gateway.auth.keys import Caller
from gateway.config import Limits

_LONGEST_RETRY_AFTER = 60
# However short the queue may be, a burst this large can be tokenized for free slots.
_LOWEST_LIMIT = 256


def queue_full(limit: int, seconds: float = 0.0) -> RequestError:
    message = f"The queue is full: {limit} requests are ahead of this one."
    retry_after = min(max(math.ceil(seconds), 1), _LONGEST_RETRY_AFTER)
    return RequestError(message, status=429, code="queue_full", retry_after=retry_after)


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limit = max(limits.queue_length, _LOWEST_LIMIT)
        self._waiting = Counter[str | None]()

    @contextmanager
    def enter(self, caller: Caller) -> Iterator[None]:
        """Counts a request as waiting until the block ends, or refuses it if too many are."""
        if self._waiting[caller.scope] >= self._limit:
            raise queue_full(self._limit)
        self._waiting[caller.scope] += 1
        try:
            yield
        finally:
            self._waiting[caller.scope] -= 1
