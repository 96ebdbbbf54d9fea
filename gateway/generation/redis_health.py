"""Keeps asking Redis whether it would serve a request, and turns its errors into a 503."""

import asyncio
from contextlib import suppress

from redis import RedisError

from common.broker.gateway_side import GatewayBroker
from common.broker.refusals import OutageLog, Refusal, refusal_of
from common.errors import RequestError

_CHECK_SECONDS = 1.0


def redis_unavailable(error: RedisError) -> RequestError:
    refusal = refusal_of(error)
    message = refusal.message if refusal else "The gateway cannot reach Redis."
    return RequestError(message, status=503, code="redis_unavailable")


class RedisHealth:
    def __init__(self, broker: GatewayBroker) -> None:
        self.refusal: Refusal | None = None  # as of the last check
        self._broker = broker
        self._outage = OutageLog()

    async def check(self) -> None:
        """Raises the `RedisError` that a request would meet."""
        try:
            await self._broker.check()
        except RedisError as error:
            self.refusal = refusal_of(error)
            self._outage.failed(error)
            raise
        self.refusal = None
        self._outage.succeeded()

    async def watch(self) -> None:
        while True:
            with suppress(RedisError):
                await self.check()
            await asyncio.sleep(_CHECK_SECONDS)
