"""Brings each open request its events, from one Redis subscription for the whole process.

Published messages are the fast path and may be lost. The request's stream in Redis is the truth,
and is read whenever a message is seen, or suspected, to be missing.
"""

import asyncio
import logging
import time
from contextlib import suppress

import anyio
from redis import RedisError

from common.broker.gateway_side import Delivery, GatewayBroker
from common.errors import RequestError
from common.messages import Event

_WATCH_SECONDS = 0.5
_RECONNECT_SECONDS = 0.2
# Open requests end with an error once Redis has been away for this long.
PATIENCE_SECONDS = 10.0

log = logging.getLogger(__name__)


def redis_unavailable() -> RequestError:
    return RequestError("The gateway cannot reach Redis.", status=503, code="redis_unavailable")


class Mailbox:
    """One request's events, in order and each once. It never blocks the relay, so a slow reader
    delays nobody; the length of a reply bounds it."""

    def __init__(self) -> None:
        self.last_number = 0
        self._items = asyncio.Queue[Event | RequestError]()

    def offer(self, delivery: Delivery) -> None:
        if delivery.number == self.last_number + 1:
            self.last_number += 1
            self._items.put_nowait(delivery.event)

    def fail(self, error: RequestError) -> None:
        self._items.put_nowait(error)

    async def next(self) -> Event:
        item = await self._items.get()
        if isinstance(item, RequestError):
            raise item
        return item


class Relay:
    def __init__(self, broker: GatewayBroker, patience: float = PATIENCE_SECONDS) -> None:
        self._broker = broker
        self._patience = patience
        self._mailboxes: dict[str, Mailbox] = {}
        self._unsent_cancels: set[str] = set()
        self._watch_now = asyncio.Event()

    def open(self, request_id: str) -> Mailbox:
        mailbox = self._mailboxes[request_id] = Mailbox()
        return mailbox

    def close(self, request_id: str) -> None:
        self._mailboxes.pop(request_id, None)

    async def abandon(self, request_id: str) -> None:
        """Cancels a request that nobody reads any more: now, or when Redis is back."""
        try:
            await self._broker.cancel(request_id, abandon=True)
        except RedisError:
            self._unsent_cancels.add(request_id)

    def fail_all(self, error: RequestError) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.fail(error)

    async def listen(self) -> None:
        while True:
            with suppress(RedisError):
                async for delivery in self._broker.deliveries():
                    if delivery is None:
                        self._watch_now.set()
                    elif mailbox := self._mailboxes.get(delivery.request_id):
                        mailbox.offer(delivery)
                        if delivery.number > mailbox.last_number:
                            self._watch_now.set()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def watch(self) -> None:
        """Makes sure that no open request hangs, whatever has died or been lost."""
        last_answer = time.monotonic()
        while True:
            with anyio.move_on_after(_WATCH_SECONDS):
                await self._watch_now.wait()
            self._watch_now.clear()
            try:
                await self._look_after_requests()
                last_answer = time.monotonic()
            except RedisError as error:
                if self._mailboxes and time.monotonic() - last_answer > self._patience:
                    log.warning("ending %d requests: %s", len(self._mailboxes), error)
                    self.fail_all(redis_unavailable())

    async def _look_after_requests(self) -> None:
        for request_id in list(self._unsent_cancels):
            await self._broker.cancel(request_id, abandon=True)
            self._unsent_cancels.remove(request_id)
        mailboxes = dict(self._mailboxes)
        if not mailboxes:
            return
        numbers = await self._broker.watch(list(mailboxes))
        for (request_id, mailbox), number in zip(mailboxes.items(), numbers, strict=True):
            if number is not None and number > mailbox.last_number:
                for delivery in await self._broker.events_after(request_id, mailbox.last_number):
                    mailbox.offer(delivery)
            if number is None or number > mailbox.last_number:
                lost = "The request was lost from Redis."
                mailbox.fail(RequestError(lost, status=503, code="request_lost"))
