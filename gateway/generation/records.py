"""Acts on a request by its id, through any gateway: status, cancel, resume and stored input."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import anyio
import msgspec
from redis import RedisError

from common.broker.gateway_side import GatewayBroker, StoredRequest
from gateway.auth.keys import Caller
from gateway.generation.relay import EventBuffer, Relay
from gateway.generation.reply import Reply, View
from gateway.generation.request_log import log_resume
from gateway.generation.retry import Retry
from gateway.monitoring.metrics import GatewayMetrics
from gateway.request import request_not_found


@dataclass
class Records:
    _broker: GatewayBroker
    _retry: Retry
    _relay: Relay
    _metrics: GatewayMetrics

    async def status(self, request_id: str, caller: Caller) -> list[StoredRequest]:
        """Returns the record of each choice."""
        first = await self._retry(self._broker.status, caller.stored_id(request_id))
        if first is None:
            raise request_not_found()
        others = [await self._retry(self._broker.status, each) for each in first.others.split()]
        return [first, *filter(None, others)]

    async def view(self, request_id: str, caller: Caller) -> View:
        return _view_of((await self.status(request_id, caller))[0])

    async def cancel(self, request_id: str, caller: Caller) -> None:
        await self._retry(self._broker.cancel, caller.stored_id(request_id))

    async def delete(self, request_id: str, caller: Caller) -> None:
        await self._retry(self._broker.remove, caller.stored_id(request_id))

    async def discard_vectors(self, reply: Reply) -> None:
        """Frees Redis of an embedding request's results. Where that fails, they expire."""
        ids = [choice.buffer.request_id for choice in reply.choices]
        if not self._broker.down_since:
            with anyio.CancelScope(shield=True), suppress(RedisError):
                await self._broker.discard(ids, is_delivered=reply.outcome == "stop")

    async def stored_input(self, request_id: str, caller: Caller) -> bytes | None:
        return await self._retry(self._broker.stored, caller.stored_id(request_id))

    @asynccontextmanager
    async def follow(
        self, request_id: str, caller: Caller, *, is_resume: bool = True
    ) -> AsyncIterator[Reply]:
        """Yields a request's reply from its first event, beside any other reader."""
        arrived_at = time.monotonic()
        async with self._relay.reader([caller.stored_id(request_id)]) as reader:
            first = await self._join(reader[0])
            reader.add(first.others.split())
            records = [first, *[await self._join(buffer) for buffer in reader[1:]]]
            await self._retry(self._relay.catch_up, reader)
            lengths = [record.prompt_tokens for record in records]
            reply = Reply(request_id, first.model, _view_of(first), lengths, reader)
            self._metrics.resumes.labels(first.model).inc(is_resume)
            try:
                yield reply
            finally:
                if is_resume:
                    log_resume(reply, caller, time.monotonic() - arrived_at)

    async def _join(self, buffer: EventBuffer) -> StoredRequest:
        """Registers a reader of one choice, once that choice has been queued."""
        while record := await self._retry(self._broker.follow, buffer.request_id, buffer.reader_id):
            if record.state != "preparing":
                buffer.is_queued = True
                self._relay.attach(buffer)
                return record
            await self._retry.pause()
        raise request_not_found()


def _view_of(record: StoredRequest) -> View:
    return msgspec.json.decode(record.view or "{}", type=View)
