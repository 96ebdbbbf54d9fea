"""Brings each reader its request's events, from one Redis subscription for the whole process.

Published messages are the fast path and may be lost. The request's stream in Redis is the truth,
and is read whenever a message is seen, or suspected, to be missing.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import anyio
from redis import RedisError

from common.broker.gateway_side import Delivery, GatewayBroker, Reading, Sighting
from common.errors import RequestError
from common.protocol.messages import Event, Tokens
from gateway.config import Limits

_WATCH_SECONDS = 0.5
_RECONNECT_SECONDS = 0.2
# Redis does nothing else while it runs a script, so one call looks at only so many requests.
_WATCH_BATCH = 100

log = logging.getLogger(__name__)


def redis_unavailable() -> RequestError:
    return RequestError("The gateway cannot reach Redis.", status=503, code="redis_unavailable")


def request_lost(message: str = "The request was lost from Redis.") -> RequestError:
    return RequestError(message, status=503, code="request_lost")


class Mailbox:
    """One reader's events, in order and each once. It never blocks the relay, so a slow reader
    delays nobody; the length of a reply bounds it."""

    def __init__(self, request_id: str, reader: str, changed: asyncio.Event) -> None:
        """The mailboxes of one reply's choices share `changed`."""
        self.request_id = request_id
        self.reader = reader
        self.last_number = 0
        self.heard_at = time.monotonic()
        self.is_queued = False
        self.has_ending = False  # from Redis
        self.error: RequestError | None = None  # from this gateway
        self._events = deque[Event]()
        self.changed = changed

    @property
    def is_closed(self) -> bool:
        return self.has_ending or self.error is not None

    def offer(self, delivery: Delivery) -> None:
        if delivery.number == self.last_number + 1 and not self.is_closed:
            self.last_number += 1
            self.has_ending = not isinstance(delivery.event, Tokens)
            self._events.append(delivery.event)
            self.changed.set()

    def fail(self, error: RequestError) -> None:
        if not self.is_closed:
            self.error = error
            self.changed.set()

    @property
    def has_news(self) -> bool:
        return bool(self._events or self.error)

    def take(self) -> Event:
        if self.error and not self._events:
            raise self.error
        return self._events.popleft()


class Mailboxes(list[Mailbox]):
    """One reader's, for each choice of a reply."""

    def __init__(self, reader: str) -> None:
        self._reader, self._changed = reader, asyncio.Event()

    def add(self, request_ids: Iterable[str]) -> None:
        self.extend(Mailbox(each, self._reader, self._changed) for each in request_ids)


class Relay:
    def __init__(self, broker: GatewayBroker, limits: Limits) -> None:
        self._broker = broker
        self._limits = limits
        self._mailboxes: dict[str, list[Mailbox]] = {}
        self._unsent_leaves: set[Mailbox] = set()
        self._watch_now = asyncio.Event()
        self._subscription: anyio.CancelScope | None = None
        self._unheard_looks = 0

    def open(self, mailbox: Mailbox) -> None:
        """Once Redis lists its reader."""
        self._mailboxes.setdefault(mailbox.request_id, []).append(mailbox)

    async def close(self, mailbox: Mailbox) -> None:
        """Tells Redis that a reader has gone: now, or when Redis is back."""
        if mailbox in (others := self._mailboxes.get(mailbox.request_id, [])):
            others.remove(mailbox)
            if not others:
                del self._mailboxes[mailbox.request_id]
        if mailbox.has_ending:
            return
        if self._broker.away_since:
            self._unsent_leaves.add(mailbox)
        else:
            try:
                await self._broker.leave(mailbox.request_id, mailbox.reader)
            except RedisError:
                self._unsent_leaves.add(mailbox)

    def fail_all(self, error: RequestError) -> None:
        for mailbox in self._waiting():
            mailbox.fail(error)

    async def listen(self) -> None:
        while True:
            with suppress(RedisError), anyio.CancelScope() as self._subscription:
                async for deliveries in self._broker.deliveries():
                    self._deliver(deliveries)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def watch(self) -> None:
        """Makes sure that no reader hangs, whatever has died or been lost."""
        last_answer = time.monotonic()
        while True:
            with anyio.move_on_after(_WATCH_SECONDS):
                await self._watch_now.wait()
            self._watch_now.clear()
            try:
                await self._look_after_readers()
                last_answer = time.monotonic()
            except RedisError as error:
                is_too_long = time.monotonic() - last_answer > self._limits.redis_patience
                if is_too_long and (count := len(list(self._waiting()))):
                    log.warning("ending %d requests: %s", count, error)
                    self.fail_all(redis_unavailable())

    async def catch_up(self, mailboxes: Sequence[Mailbox]) -> None:
        readings = [Reading(box.request_id, box.reader, box.last_number) for box in mailboxes]
        were_queued = [mailbox.is_queued for mailbox in mailboxes]
        try:
            is_subscribed, sightings = await self._broker.watch(
                readings, self._limits.worker_patience
            )
        finally:
            # The call lists each reader again, perhaps just after it had left.
            self._unsent_leaves.update(
                box for box in mailboxes if box not in self._mailboxes.get(box.request_id, ())
            )
        for mailbox, sighting, was_queued in zip(mailboxes, sightings, were_queued, strict=True):
            mailbox.heard_at = time.monotonic()
            for delivery in sighting.missed:
                mailbox.offer(delivery)
            if _is_lost(sighting, mailbox.last_number, was_queued):
                mailbox.fail(request_lost())
        if is_subscribed:
            self._unheard_looks = 0

    def _deliver(self, deliveries: list[Delivery]) -> None:
        now = time.monotonic()
        for delivery in deliveries:
            for mailbox in self._mailboxes.get(delivery.request_id, ()):
                mailbox.offer(delivery)
                mailbox.heard_at = now
                if delivery.number > mailbox.last_number:
                    self._suspect(mailbox)
        if not deliveries:
            self._unheard_looks = 0
            for mailbox in self._waiting():
                self._suspect(mailbox)

    def _suspect(self, mailbox: Mailbox) -> None:
        if not mailbox.is_closed:
            mailbox.heard_at = 0.0
            self._watch_now.set()

    def _waiting(self) -> Iterator[Mailbox]:
        return (box for boxes in self._mailboxes.values() for box in boxes if not box.is_closed)

    async def _look_after_readers(self) -> None:
        for mailbox in list(self._unsent_leaves):
            await self._broker.leave(mailbox.request_id, mailbox.reader)
            self._unsent_leaves.discard(mailbox)
        if not self._mailboxes:
            return
        lately = time.monotonic() - _WATCH_SECONDS / 2
        quiet = [mailbox for mailbox in self._waiting() if mailbox.heard_at < lately]
        self._unheard_looks += 1
        # Even with none, since the call renews this gateway's lease.
        for start in range(0, len(quiet) or 1, _WATCH_BATCH):
            await self.catch_up(quiet[start : start + _WATCH_BATCH])
        if self._subscription and self._unheard_looks > 2:
            # The subscription waits on a server that has been replaced, or on a dead connection.
            self._unheard_looks = 0
            self._subscription.cancel()


def _is_lost(sighting: Sighting, last_number: int, was_queued: bool) -> bool:
    """Whether nothing more will come. After `missed`, a finished request's ending must be in."""
    is_gone = sighting.state in ("", "finished") or (was_queued and sighting.state == "preparing")
    return is_gone or sighting.last_number > last_number
