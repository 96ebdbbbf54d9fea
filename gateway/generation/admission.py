"""Bounds and shares out the work that a gateway does before a request is queued."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from common.errors import RequestError
from gateway.auth.keys import Caller
from gateway.prompt.pool import CHILDREN

_LONGEST_RETRY_AFTER = 60


def queue_full(limit: int, seconds: float = 0.0) -> RequestError:
    return RequestError(
        f"The queue is full: {limit} requests are ahead of this one.",
        status=429,
        code="queue_full",
        retry_after=min(max(math.ceil(seconds), 1), _LONGEST_RETRY_AFTER),
    )


def over_limit(caller: Caller) -> RequestError:
    return RequestError(
        f"This key may have {caller.limit} open requests at once.",
        status=429,
        code="concurrency_limit",
        retry_after=1,
    )


def too_many_choices(caller: Caller) -> RequestError:
    message = f"This key may have {caller.limit} open requests, and each choice counts as one."
    return RequestError(message, param="n")


@dataclass
class _Share:
    requests: int = 0
    encoding: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(CHILDREN))


class Admission:
    """Requests that wait for Redis, a model or the tokenizer. Each caller has room of its own."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._shares: dict[str | None, _Share] = {}

    @contextmanager
    def enter(self, caller: Caller) -> Iterator[asyncio.Semaphore]:
        """Gives the permit to hold while encoding, by which callers take turns."""
        share = self._shares.setdefault(caller.scope, _Share())
        if share.requests >= self._room:
            raise queue_full(self._room)
        share.requests += 1
        try:
            yield share.encoding
        finally:
            share.requests -= 1
            if not share.requests:
                del self._shares[caller.scope]
