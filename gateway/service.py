"""The path of every request through the gateway: reserve, tokenize, enqueue, follow, let go."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import msgspec
from redis import RedisError

from common.broker.connection import connect_async
from common.broker.gateway_side import GatewayBroker, Terms
from common.errors import RequestError
from common.messages import Job, encode
from gateway.admission import Lobby, over_limit, queue_full
from gateway.catalog import Catalog, ServedModel
from gateway.config import GatewayConfig
from gateway.keys import Caller, KeyRing
from gateway.metrics import GatewayMetrics
from gateway.prompt.pool import EncoderPool
from gateway.relay import Mailbox, Relay
from gateway.reply import Reply, View
from gateway.request import GenerationRequest, request_not_found
from gateway.request_log import log_reply

_POLL_SECONDS = 0.2
# However short the queue may be, a burst this large can be tokenized for free slots.
_LEAST_LOBBY = 256

_Answer = TypeVar("_Answer")


class Service:
    def __init__(self, config: GatewayConfig) -> None:
        self.config = config
        self.keys = KeyRing(config.access.api_keys, config.access.keys_file)
        self.metrics = GatewayMetrics()
        self.broker = GatewayBroker(connect_async(config.redis_url))
        self.readers = 0
        self.is_draining = False
        self._limits = config.limits
        self._encoders = EncoderPool()
        self.catalog = Catalog(self.broker, self._encoders, config.limits.worker_patience)
        self._relay = Relay(self.broker, config.limits)
        self._lobby = Lobby(max(config.limits.queue_length, _LEAST_LOBBY))
        self._is_cut_off = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        relay = self._relay
        try:
            async with anyio.create_task_group() as duties:
                for duty in (relay.listen, relay.watch, self.catalog.keep_fresh):
                    duties.start_soon(duty)
                duties.start_soon(self.keys.keep_fresh)
                yield
                duties.cancel_scope.cancel()
        finally:
            await self._encoders.close()
            await self.broker.close()

    def refuse_if_draining(self) -> None:
        if self.is_draining:
            raise _shutting_down()

    def cut_off(self) -> None:
        """Ends open replies with an error: a stream that just stops would look complete."""
        self.is_draining = self._is_cut_off = True
        self._relay.fail_all(_shutting_down())

    async def insist(self, call: Callable[[], Awaitable[_Answer]]) -> _Answer:
        """Repeats a call while Redis may yet come back."""
        since = self.broker.away_since or time.monotonic()
        while True:
            try:
                # A call is never cut short: its effect would be unknown, and so not undone.
                with anyio.CancelScope(shield=True):
                    return await call()
            except RedisError:
                if time.monotonic() - since >= self._limits.redis_patience:
                    raise
            await self._pause()

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, view: View, caller: Caller
    ) -> AsyncIterator[Reply]:
        """Queues a request. Leaving the block before the reply has ended cancels it, at once or
        after its grace."""
        self.refuse_if_draining()
        arrived_at = time.monotonic()
        async with self._reading(request.id, caller) as mailbox:
            with self._lobby.enter(caller) as encoding:
                model, prompt_tokens = await self._submit(request, view, caller, mailbox, encoding)
            reply = Reply(request.id, model, view, prompt_tokens, mailbox)
            reply.time_tokens(self.metrics, arrived_at)
            try:
                with self.metrics.open_requests.labels(model).track_inprogress():
                    yield reply
            finally:
                seconds = time.monotonic() - arrived_at
                self.metrics.count_request(model, reply.outcome, seconds)
                prompt = request.prompt if self.config.log_prompts else None
                log_reply("request", reply, caller, seconds, prompt)

    @asynccontextmanager
    async def follow(self, request_id: str, caller: Caller) -> AsyncIterator[Reply]:
        """Reads a request from its first event, beside any other reader."""
        arrived_at = time.monotonic()
        async with self._reading(request_id, caller) as mailbox:
            while True:
                record = await self.insist(
                    lambda: self.broker.follow(mailbox.request_id, mailbox.reader)
                )
                if record is None:
                    raise request_not_found()
                if record.state != "preparing":
                    break
                await self._pause()
            mailbox.is_queued = True
            self._open(mailbox)
            await self.insist(lambda: self._relay.catch_up([mailbox]))
            view = msgspec.json.decode(record.view or "{}", type=View)
            reply = Reply(request_id, record.model, view, record.prompt_tokens, mailbox)
            self.metrics.resumes.labels(record.model).inc()
            try:
                yield reply
            finally:
                log_reply("resume", reply, caller, time.monotonic() - arrived_at)

    @asynccontextmanager
    async def _reading(self, request_id: str, caller: Caller) -> AsyncIterator[Mailbox]:
        mailbox = Mailbox(caller.stored_id(request_id), self.broker.new_reader())
        self.readers += 1
        try:
            yield mailbox
        finally:
            self.readers -= 1
            with anyio.CancelScope(shield=True):
                await self._relay.close(mailbox)

    def _open(self, mailbox: Mailbox) -> None:
        if self._is_cut_off:
            raise _shutting_down()
        self._relay.open(mailbox)

    async def _submit(
        self,
        request: GenerationRequest,
        view: View,
        caller: Caller,
        mailbox: Mailbox,
        encoding: asyncio.Semaphore,
    ) -> tuple[str, int]:
        """Returns the model's name and the prompt's length."""
        served = await self.insist(lambda: self.catalog.find(request.model))
        name = served if isinstance(served, str) else served.card.name
        # Tokenizing and reserving overlap, unless the key may be at its limit.
        early = None
        if not isinstance(served, str) and caller.limit is None:
            early = asyncio.create_task(self._job(request, served, caller, encoding))
        try:
            await self._reserve(request, view, caller, name, mailbox)
            self._open(mailbox)
            deadline = time.monotonic() + (self._limits.longest_wait or float("inf"))
            while isinstance(served, str):
                if mailbox.has_ending:  # it was stopped
                    return name, 0
                if mailbox.error or time.monotonic() > deadline:
                    raise mailbox.error or self.catalog.no_worker()
                await self._pause()
                served = await self.insist(lambda: self.catalog.find(request.model))
            job = await (early or self._job(request, served, caller, encoding))
        finally:
            if early:
                early.cancel()  # which also keeps asyncio from logging an error that it ended with
        if mailbox.error:
            raise mailbox.error
        card, limit = served.card, self._limits.queue_length
        wait = await self.insist(lambda: self.broker.enqueue(job, card, request.priority, limit))
        if wait is not None:
            raise queue_full(limit, wait)
        mailbox.is_queued = True
        return card.name, len(job.prompt)

    async def _reserve(
        self, request: GenerationRequest, view: View, caller: Caller, model: str, mailbox: Mailbox
    ) -> None:
        terms = Terms(
            view=encode(view).decode(),
            retention=self._limits.retention,
            reader_grace=request.grace_seconds,
            longest_wait=self._limits.longest_wait,
            scope=caller.scope,
            key_name=caller.name,
            limit=caller.limit,
        )
        answer = await self.insist(
            lambda: self.broker.reserve(mailbox.request_id, mailbox.reader, model, terms)
        )
        if answer == "over_limit":
            raise over_limit(caller)
        if answer == "in_use":
            raise RequestError(
                f"`request_id` {request.id} is in use.",
                param="request_id",
                status=409,
                code="request_id_in_use",
            )

    async def _job(
        self,
        request: GenerationRequest,
        served: ServedModel,
        caller: Caller,
        encoding: asyncio.Semaphore,
    ) -> Job:
        predicted: list[int] = []
        async with encoding:
            tokens = await self._encoders.encode(*served, request.prompt)
            if request.prediction:
                predicted = await self._encoders.encode(*served, request.prediction)
        job = request.to_job(tokens, served.card, self.config.sampling_defaults, predicted)
        scope = "" if self.config.access.shares_cache else caller.scope or ""
        return msgspec.structs.replace(
            job,
            id=caller.stored_id(request.id),
            cache_scope=scope if request.cache_prompt else None,
        )

    async def _pause(self) -> None:
        if self._is_cut_off:
            raise _shutting_down()
        await asyncio.sleep(_POLL_SECONDS)


def _shutting_down() -> RequestError:
    message = "The gateway is shutting down."
    return RequestError(message, status=503, code="gateway_shutdown", retry_after=1)
