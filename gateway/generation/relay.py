"""Brings each reader its request's events, from one Redis subscription for the whole process.

Published messages are the fast path and may be lost. The request's stream in Redis is the truth,
and is read whenever a message is seen, or suspected, to be missing.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
from redis import RedisError

from common.broker.gateway_side import Cursor, Delivery, GatewayBroker, StreamState
from common.broker.refusals import MEMORY
from common.errors import RequestError
from common.protocol.messages import Event, Tokens
from gateway.config import Limits
from gateway.generation.redis_health import RedisHealth, redis_unavailable

_WATCH_SECONDS = 0.5
_RECONNECT_SECONDS = 0.2
# Redis does nothing else while it runs a script, so one call checks only so many requests.
_WATCH_BATCH = 100

log = logging.getLogger(__name__)


def request_lost(message: str = "The request was lost from Redis.") -> RequestError:
    return RequestError(message, status=503, code="request_lost")


class EventBuffer:
    """One choice's events for one reader, in order and each once. It never blocks the relay, so a
    slow reader delays nobody; the length of a reply bounds it."""

    def __init__(self, request_id: str, reader: "Reader") -> None:
        self.request_id = request_id
        self.reader_id, self._changed = reader.id, reader.changed
        self.last_number = 0
        self.updated_at = time.monotonic()
        self.is_queued = False
        self.has_ending = False  # the worker's or Redis's last event has arrived
        self.error: RequestError | None = None  # this gateway has given up
        self._events = deque[Event]()

    @property
    def is_closed(self) -> bool:
        return self.has_ending or self.error is not None

    @property
    def is_readable(self) -> bool:
        return bool(self._events or self.error)

    def offer(self, delivery: Delivery) -> None:
        if delivery.number == self.last_number + 1 and not self.is_closed:
            self.last_number += 1
            self.has_ending = not isinstance(delivery.event, Tokens)
            self._events.append(delivery.event)
            self._changed.set()

    def fail(self, error: RequestError) -> None:
        if not self.is_closed:
            self.error = error
            self._changed.set()

    def peek(self) -> Event | None:
        return self._events[0] if self._events else None

    def take(self) -> Event:
        if self.error and not self._events:
            raise self.error
        return self._events.popleft()


class Reader(list[EventBuffer]):
    """One connection that reads a reply: a buffer for each choice."""

    def __init__(self, reader_id: str) -> None:
        self.id, self.changed = reader_id, asyncio.Event()

    def add(self, request_ids: Iterable[str]) -> None:
        self.extend(EventBuffer(each, self) for each in request_ids)


class Relay:
    def __init__(self, broker: GatewayBroker, health: RedisHealth, limits: Limits) -> None:
        self.readers = 0
        self._health = health
        self._broker = broker
        self._limits = limits
        self._buffers: dict[str, list[EventBuffer]] = {}
        self._unsent_leaves: set[EventBuffer] = set()
        self._watch_now = asyncio.Event()
        self._subscription: anyio.CancelScope | None = None
        self._unsubscribed_checks = 0  # in a row, in which Redis did not see the subscription
        self._shutdown_error: RequestError | None = None

    @asynccontextmanager
    async def reader(self, request_ids: Iterable[str]) -> AsyncIterator[Reader]:
        """Yields a new reader. However the block ends, Redis learns that it has left."""
        reader = Reader(self._broker.new_reader())
        reader.add(request_ids)
        self.readers += 1
        try:
            yield reader
        finally:
            self.readers -= 1
            with anyio.CancelScope(shield=True):
                await self._detach(reader)

    def attach(self, buffer: EventBuffer) -> None:
        """Starts delivering to a buffer. Call it once Redis has registered the buffer's reader."""
        if self._shutdown_error:
            raise self._shutdown_error
        self._buffers.setdefault(buffer.request_id, []).append(buffer)

    def shut_down(self, error: RequestError) -> None:
        """Fails every open buffer, and any that is attached later."""
        self._shutdown_error = error
        for buffer in self._open_buffers():
            buffer.fail(error)

    async def listen(self) -> None:
        while True:
            with suppress(RedisError), anyio.CancelScope() as self._subscription:
                async for deliveries in self._broker.deliveries():
                    self._deliver(deliveries)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def watch(self) -> None:
        """Makes sure that no reader hangs, whatever has died or been lost."""
        last_success = time.monotonic()
        while True:
            with anyio.move_on_after(_WATCH_SECONDS):
                await self._watch_now.wait()
            self._watch_now.clear()
            try:
                await self._check_readers()
                if self._buffers and self._health.refusal not in (None, MEMORY):
                    await self._health.check()  # Redis may refuse only what workers write
                last_success = time.monotonic()
            except RedisError as error:
                is_too_long = time.monotonic() - last_success > self._limits.redis_patience
                if is_too_long and (buffers := list(self._open_buffers())):
                    log.warning("ending %d requests: %s", len(buffers), error)
                    for buffer in buffers:
                        buffer.fail(redis_unavailable(error))

    async def catch_up(self, buffers: Sequence[EventBuffer]) -> None:
        """Fetches the events that the buffers lack, and fails those whose request is lost."""
        cursors = [Cursor(each.request_id, each.reader_id, each.last_number) for each in buffers]
        were_queued = [buffer.is_queued for buffer in buffers]
        try:
            is_subscribed, states = await self._broker.watch(cursors, self._limits.worker_patience)
        finally:
            # The call registers each reader again, perhaps just after it had left.
            self._unsent_leaves.update(
                each for each in buffers if each not in self._buffers.get(each.request_id, ())
            )
        for buffer, state, was_queued in zip(buffers, states, were_queued, strict=True):
            buffer.updated_at = time.monotonic()
            for delivery in state.missed:
                buffer.offer(delivery)
            if _is_lost(state, buffer.last_number, was_queued):
                buffer.fail(request_lost())
        if is_subscribed:
            self._unsubscribed_checks = 0

    async def _detach(self, reader: Reader) -> None:
        """Tells Redis that a reader has gone: now, or when Redis is back."""
        for buffer in reader:
            if buffer in (attached := self._buffers.get(buffer.request_id, [])):
                attached.remove(buffer)
                if not attached:
                    del self._buffers[buffer.request_id]
        unfinished = [buffer for buffer in reader if not buffer.has_ending]
        if unfinished and not self._broker.down_since:
            with suppress(RedisError):
                await self._broker.leave([each.request_id for each in unfinished], reader.id)
                return
        self._unsent_leaves.update(unfinished)

    def _deliver(self, deliveries: list[Delivery]) -> None:
        now = time.monotonic()
        for delivery in deliveries:
            for buffer in self._buffers.get(delivery.request_id, ()):
                buffer.offer(delivery)
                buffer.updated_at = now
                if delivery.number > buffer.last_number:
                    self._catch_up_soon(buffer)
        if not deliveries:  # the subscription is new, so any buffer may have missed events
            self._unsubscribed_checks = 0
            for buffer in self._open_buffers():
                self._catch_up_soon(buffer)

    def _catch_up_soon(self, buffer: EventBuffer) -> None:
        if not buffer.is_closed:
            buffer.updated_at = 0.0
            self._watch_now.set()

    def _open_buffers(self) -> Iterator[EventBuffer]:
        return (each for group in self._buffers.values() for each in group if not each.is_closed)

    async def _check_readers(self) -> None:
        unsent = defaultdict[str, list[EventBuffer]](list)
        for buffer in self._unsent_leaves:
            unsent[buffer.reader_id].append(buffer)
        for reader_id, buffers in unsent.items():
            await self._broker.leave([each.request_id for each in buffers], reader_id)
            self._unsent_leaves.difference_update(buffers)
        if not self._buffers:
            return
        lately = time.monotonic() - _WATCH_SECONDS / 2
        quiet = [buffer for buffer in self._open_buffers() if buffer.updated_at < lately]
        self._unsubscribed_checks += 1
        # One call is made even if no buffer is quiet, since it renews this gateway's lease.
        for start in range(0, len(quiet) or 1, _WATCH_BATCH):
            await self.catch_up(quiet[start : start + _WATCH_BATCH])
        if self._subscription and self._unsubscribed_checks > 2:
            # The subscription waits on a server that has been replaced, or on a dead connection.
            self._unsubscribed_checks = 0
            self._subscription.cancel()


def _is_lost(stored: StreamState, last_number: int, was_queued: bool) -> bool:
    """Whether an open buffer will get no more events. A finished request counts, since its last
    event would have closed the buffer."""
    is_gone = stored.state in ("", "finished") or (was_queued and stored.state == "preparing")
    return is_gone or stored.last_number > last_number
