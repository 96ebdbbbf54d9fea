"""Repeats a call to Redis during an outage, for up to `--redis-patience`. A refusal is final."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple

import anyio
from redis import RedisError

from common.broker.gateway_side import GatewayBroker
from common.broker.refusals import refusal_of
from gateway.config import Limits
from gateway.generation.drain import Drain, shutting_down

_PAUSE_SECONDS = 0.2

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


@dataclass
class Retry:
    _broker: GatewayBroker
    _drain: Drain
    _limits: Limits

    async def __call__(
        self, call: Callable[[*_Arguments], Awaitable[_Result]], *arguments: *_Arguments
    ) -> _Result:
        since = self._broker.down_since or time.monotonic()
        while True:
            try:
                # A call is never cancelled: its effect would be unknown, and so not undone.
                with anyio.CancelScope(shield=True):
                    return await call(*arguments)
            except RedisError as error:
                if refusal_of(error) or time.monotonic() - since >= self._limits.redis_patience:
                    raise
            await self.pause()

    async def pause(self) -> None:
        """Waits before another attempt, or raises if the gateway is about to exit."""
        if self._drain.is_over:
            raise shutting_down()
        await asyncio.sleep(_PAUSE_SECONDS)
