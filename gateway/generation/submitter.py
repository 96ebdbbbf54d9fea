"""Queues a request: reserves its ids, has it tokenized, and enqueues a job for each choice."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from secrets import token_hex

from msgspec.structs import replace

from common.broker.gateway_side import GatewayBroker, Priority, RequestOptions
from common.errors import RequestError
from common.protocol.card import ModelCard
from common.protocol.messages import Job, encode
from gateway.auth.keys import Caller
from gateway.config import GatewayConfig
from gateway.generation.admission import Admission, queue_full
from gateway.generation.catalog import Catalog, ServedModel
from gateway.generation.drain import Drain
from gateway.generation.preprocessor import Preprocessor
from gateway.generation.relay import EventBuffer, Reader, Relay
from gateway.generation.reply import Reply, View
from gateway.generation.request_log import RequestLog
from gateway.generation.retry import Retry
from gateway.monitoring.metrics import GatewayMetrics
from gateway.request import GenerationRequest


@dataclass
class Submitter:
    _config: GatewayConfig
    _broker: GatewayBroker
    _retry: Retry
    _relay: Relay
    _metrics: GatewayMetrics
    _drain: Drain
    _admission: Admission
    _catalog: Catalog
    _preprocessor: Preprocessor

    @asynccontextmanager
    async def submit(
        self, request: GenerationRequest, view: View, caller: Caller
    ) -> AsyncIterator[Reply]:
        """Queues a request and yields its reply. Leaving the block before the reply has ended
        cancels the request, at once or after its `grace_seconds`."""
        self._drain.refuse_if_begun()
        arrived_at, count = time.monotonic(), len(request.prompts) * request.n
        if (limit := caller.limit) is not None and count > limit:
            message = f"This key may have {limit} open requests, and each choice counts as one."
            raise RequestError(message, param="n")
        ids = [caller.stored_id(request.id), *(f"choice-{token_hex(16)}" for _ in range(count - 1))]
        prompts = request.prompts if self._config.log_prompts else []
        log = RequestLog(self._broker, request.id, caller, prompts)
        async with log, self._relay.reader(ids) as reader:
            with self._admission.enter(caller):
                reply = await self._queue(request, view, caller, reader)
            log.queued(reply)
            reply.time_tokens(self._metrics, arrived_at)
            try:
                with self._metrics.open_requests.labels(reply.model).track_inprogress():
                    yield reply
            finally:
                seconds = time.monotonic() - arrived_at
                self._metrics.count_request(reply.model, reply.outcome, seconds)

    async def _queue(
        self, request: GenerationRequest, view: View, caller: Caller, reader: Reader
    ) -> Reply:
        name, served = await self._catalog.find(request.model)
        ids = [buffer.request_id for buffer in reader]
        make_jobs = partial(self._preprocessor.make_jobs, request, ids, caller)
        # Tokenizing and reserving overlap, unless the key may be at its limit.
        early = asyncio.create_task(make_jobs(served)) if served and caller.limit is None else None
        try:
            await self._reserve(request, view, caller, name, reader)
            served = served or await self._wait_for_model(request.model, reader[0])
            if served is None:
                return Reply(request.id, name, view, [0] * len(ids), reader)
            jobs, syntax = await (early or make_jobs(served))
        finally:
            if early:
                early.cancel()  # which also keeps asyncio from logging an error that it ended with
        view = replace(view, syntax=syntax)
        await self._enqueue(jobs, served.card, request.priority, view, reader)
        lengths = [len(job.prompt) for job in jobs]
        return Reply(request.id, served.card.name, view, lengths, reader, jobs[0])

    async def _wait_for_model(self, name: str | None, buffer: EventBuffer) -> ServedModel | None:
        """Waits until a worker serves the model. Returns None if the request is stopped first."""
        deadline = time.monotonic() + (self._config.limits.longest_wait or float("inf"))
        served = None
        while not (served or buffer.has_ending):
            if buffer.error or time.monotonic() > deadline:
                raise buffer.error or self._catalog.no_worker(name)
            await self._retry.pause()
            _, served = await self._catalog.find(name)
        return served

    async def _reserve(
        self, request: GenerationRequest, view: View, caller: Caller, model: str, reader: Reader
    ) -> None:
        """Reserves each choice's id, the first one last: a Stop that finds it then finds all."""
        (first, *others), reserve = reader, self._broker.reserve
        for buffer in (*others, first):
            options = RequestOptions(
                view=encode(view).decode() if buffer is first else "",
                others=" ".join(each.request_id for each in others) if buffer is first else "",
                retention=max(self._config.limits.retention, request.retention),
                reader_grace=request.grace_seconds,
                longest_wait=self._config.limits.longest_wait,
                scope=caller.scope,
                key_name=caller.name,
                limit=caller.limit,
            )
            status = await self._retry(reserve, buffer.request_id, reader.id, model, options)
            if status == "over_limit":
                text = f"This key may have {caller.limit} open requests at once."
                raise RequestError(text, status=429, code="concurrency_limit", retry_after=1)
            if status == "in_use":
                text = f"`request_id` {request.id} is in use."
                raise RequestError(text, param="request_id", status=409, code="request_id_in_use")
            self._relay.attach(buffer)

    async def _enqueue(
        self, jobs: list[Job], card: ModelCard, priority: Priority, view: View, reader: Reader
    ) -> None:
        limit = self._config.limits.queue_length
        new_view = encode(view).decode() if view.syntax else ""
        for job, buffer in zip(jobs, reader, strict=True):
            if buffer.error:
                raise buffer.error
            wait = await self._retry(self._broker.enqueue, job, card, priority, limit, new_view)
            if wait is not None:
                raise queue_full(limit, wait)
            buffer.is_queued = True
            limit, new_view = 2**31, ""  # once the first choice is in, the others follow it
