"""Limits how many requests of one key may wait for Redis, a model or the tokenizer."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from common.errors import RequestError
from gateway.auth.keys import Caller
from gateway.config import Limits
from gateway.prompt.pool import CHILDREN

_LONGEST_RETRY_AFTER = 60
# However short the queue may be, a burst this large can be tokenized for free slots.
_LOWEST_LIMIT = 256


def queue_full(limit: int, seconds: float = 0.0) -> RequestError:
    message = f"The queue is full: {limit} requests are ahead of this one."
    retry_after = min(max(math.ceil(seconds), 1), _LONGEST_RETRY_AFTER)
    return RequestError(message, status=429, code="queue_full", retry_after=retry_after)


@dataclass
class _Share:
    requests: int = 0
    encoding: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(CHILDREN))


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limit = max(limits.queue_length, _LOWEST_LIMIT)
        self._shares: dict[str | None, _Share] = {}

    @contextmanager
    def enter(self, caller: Caller) -> Iterator[asyncio.Semaphore]:
        """Admits a request. Yields the permit to hold while tokenizing, so that keys take turns."""
        share = self._shares.setdefault(caller.scope, _Share())
        if share.requests >= self._limit:
            raise queue_full(self._limit)
        share.requests += 1
        try:
            yield share.encoding
        finally:
            share.requests -= 1
            if not share.requests:
                del self._shares[caller.scope]
