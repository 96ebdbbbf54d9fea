"""The path of every request through the gateway: reserve, tokenize, enqueue, follow, let go."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from secrets import token_hex
from typing import TypeVar

import anyio
import msgspec
from redis import RedisError

from common.broker.connection import connect_async
from common.broker.gateway_side import Followed, GatewayBroker, Priority, Terms
from common.errors import RequestError
from common.protocol.card import ModelCard
from common.protocol.messages import Job, encode
from gateway.auth.keys import Caller, KeyRing
from gateway.config import GatewayConfig
from gateway.generation.admission import Admission, over_limit, queue_full, too_many_choices
from gateway.generation.catalog import Catalog, ServedModel
from gateway.generation.jobs import JobMaker
from gateway.generation.relay import Mailbox, Mailboxes, Relay
from gateway.generation.reply import Reply, View
from gateway.generation.request_log import log_reply
from gateway.monitoring.metrics import GatewayMetrics
from gateway.prompt.pool import EncoderPool
from gateway.prompt.tasks import Answer, Prepare, Task
from gateway.request import GenerationRequest, request_not_found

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
        self._jobs = JobMaker(config, self._encoders)
        self._relay = Relay(self.broker, config.limits)
        self._admission = Admission(max(config.limits.queue_length, _LEAST_LOBBY))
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

    async def retry(self, call: Callable[[], Awaitable[_Answer]]) -> _Answer:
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
        arrived_at, count = time.monotonic(), len(request.prompts) * request.n
        if caller.limit is not None and count > caller.limit:
            raise too_many_choices(caller)
        ids = [caller.stored_id(request.id), *(f"choice-{token_hex(16)}" for _ in range(count - 1))]
        async with self._reading() as mailboxes:
            mailboxes.add(ids)
            with self._admission.enter(caller) as permit:
                reply = await self._submit(request, view, caller, mailboxes, permit)
            model = reply.model
            reply.time_tokens(self.metrics, arrived_at)
            try:
                with self.metrics.open_requests.labels(model).track_inprogress():
                    yield reply
            finally:
                seconds = time.monotonic() - arrived_at
                self.metrics.count_request(model, reply.outcome, seconds)
                prompts = request.prompts if self.config.log_prompts else []
                log_reply("request", reply, caller, seconds, prompts)

    @asynccontextmanager
    async def follow(
        self, request_id: str, caller: Caller, *, is_resume: bool = True
    ) -> AsyncIterator[Reply]:
        """Reads a request from its first event, beside any other reader."""
        arrived_at = time.monotonic()
        async with self._reading() as mailboxes:
            mailboxes.add([caller.stored_id(request_id)])
            first = await self._join(mailboxes[0])
            mailboxes.add(first.others.split())
            records = [first, *[await self._join(mailbox) for mailbox in mailboxes[1:]]]
            await self.retry(lambda: self._relay.catch_up(mailboxes))
            view = msgspec.json.decode(first.view or "{}", type=View)
            lengths = [record.prompt_tokens for record in records]
            reply = Reply(request_id, first.model, view, lengths, mailboxes)
            self.metrics.resumes.labels(first.model).inc(is_resume)
            try:
                yield reply
            finally:
                if is_resume:
                    log_reply("resume", reply, caller, time.monotonic() - arrived_at)

    async def stop(self, request_id: str, caller: Caller) -> None:
        await self.retry(lambda: self.broker.cancel(caller.stored_id(request_id)))

    async def served(self, model: str | None) -> ServedModel:
        """For what is not worth waiting for a model that is on its way."""
        served = await self.retry(lambda: self.catalog.find(model))
        if isinstance(served, str):
            raise self.catalog.no_worker()
        return served

    async def ask(self, model: str | None, task: Task, caller: Caller) -> Answer:
        """Work for a model's template or tokenizer alone."""
        with self._admission.enter(caller) as permit:
            served = await self.served(model)
            async with permit:
                return await self._jobs.ask(served, task)

    async def count_tokens(self, request: GenerationRequest, caller: Caller) -> int:
        return len((await self.ask(request.model, Prepare(request.prompts[0]), caller)).tokens)

    @asynccontextmanager
    async def _reading(self) -> AsyncIterator[Mailboxes]:
        mailboxes = Mailboxes(self.broker.new_reader())
        self.readers += 1
        try:
            yield mailboxes
        finally:
            self.readers -= 1
            with anyio.CancelScope(shield=True):
                for mailbox in mailboxes:
                    await self._relay.close(mailbox)

    def _open(self, mailbox: Mailbox) -> None:
        if self._is_cut_off:
            raise _shutting_down()
        self._relay.open(mailbox)

    async def _join(self, mailbox: Mailbox) -> Followed:
        follow = partial(self.broker.follow, mailbox.request_id, mailbox.reader)
        while (record := await self.retry(follow)) and record.state == "preparing":
            await self._pause()
        if record is None:
            raise request_not_found()
        mailbox.is_queued = True
        self._open(mailbox)
        return record

    async def _submit(
        self,
        request: GenerationRequest,
        view: View,
        caller: Caller,
        mailboxes: Mailboxes,
        permit: asyncio.Semaphore,
    ) -> Reply:
        served = await self.retry(lambda: self.catalog.find(request.model))
        name = served if isinstance(served, str) else served.card.name
        ids = [mailbox.request_id for mailbox in mailboxes]
        make_jobs = partial(self._jobs.make, request, ids, caller=caller, permit=permit)
        # Tokenizing and reserving overlap, unless the key may be at its limit.
        early = None
        if not isinstance(served, str) and caller.limit is None:
            early = asyncio.create_task(make_jobs(served))
        try:
            await self._reserve(request, view, caller, name, mailboxes)
            ready = (
                await self._await_model(request, mailboxes[0])
                if isinstance(served, str)
                else served
            )
            if ready is None:  # it was stopped
                return Reply(request.id, name, view, [0] * len(ids), mailboxes)
            jobs, syntax = await (early or make_jobs(ready))
        finally:
            if early:
                early.cancel()  # which also keeps asyncio from logging an error that it ended with
        view = msgspec.structs.replace(view, syntax=syntax)
        await self._enqueue(jobs, ready.card, request.priority, view, mailboxes)
        reply = Reply(request.id, ready.card.name, view, [len(j.prompt) for j in jobs], mailboxes)
        reply.job = jobs[0]
        return reply

    async def _await_model(
        self, request: GenerationRequest, mailbox: Mailbox
    ) -> ServedModel | None:
        deadline = time.monotonic() + (self._limits.longest_wait or float("inf"))
        while not mailbox.has_ending:
            if mailbox.error or time.monotonic() > deadline:
                raise mailbox.error or self.catalog.no_worker()
            await self._pause()
            served = await self.retry(lambda: self.catalog.find(request.model))
            if not isinstance(served, str):
                return served
        return None

    async def _reserve(
        self, request: GenerationRequest, view: View, caller: Caller, model: str, boxes: Mailboxes
    ) -> None:
        """The first choice comes last, so that a stop which finds it finds them all."""
        first, *others = boxes
        for box in (*others, first):
            terms = Terms(
                view=encode(view).decode() if box is first else "",
                others=" ".join(each.request_id for each in others) if box is first else "",
                retention=max(self._limits.retention, request.retention),
                reader_grace=request.grace_seconds,
                longest_wait=self._limits.longest_wait,
                scope=caller.scope,
                key_name=caller.name,
                limit=caller.limit,
            )
            reserve = partial(self.broker.reserve, box.request_id, box.reader, model, terms)
            if (answer := await self.retry(reserve)) == "over_limit":
                raise over_limit(caller)
            if answer == "in_use":
                message = f"`request_id` {request.id} is in use."
                raise RequestError(
                    message, param="request_id", status=409, code="request_id_in_use"
                )
            self._open(box)

    async def _enqueue(
        self, jobs: list[Job], card: ModelCard, priority: Priority, view: View, boxes: Mailboxes
    ) -> None:
        limit, stored_view = self._limits.queue_length, encode(view).decode() if view.syntax else ""
        for job, box in zip(jobs, boxes, strict=True):
            if box.error:
                raise box.error
            # Once the first choice is in, the others follow it.
            most_ahead, its_view = (limit, stored_view) if box is boxes[0] else (2**31, "")
            enqueue = partial(self.broker.enqueue, job, card, priority, most_ahead, its_view)
            if (wait := await self.retry(enqueue)) is not None:
                raise queue_full(limit, wait)
            box.is_queued = True

    async def _pause(self) -> None:
        if self._is_cut_off:
            raise _shutting_down()
        await asyncio.sleep(_POLL_SECONDS)


def _shutting_down() -> RequestError:
    message = "The gateway is shutting down."
    return RequestError(message, status=503, code="gateway_shutdown", retry_after=1)
