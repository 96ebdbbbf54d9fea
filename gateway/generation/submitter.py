"""Queues a request: reserves its ids, has it tokenized, and enqueues all its choices at once."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from secrets import token_hex
from typing import TypeVar

import anyio
from msgspec.structs import replace

from common.broker.gateway_side import GatewayBroker, RequestOptions
from common.broker.submission import NoRoom, Submission
from common.errors import RequestError
from common.protocol.card import VISION, ModelCard
from common.protocol.messages import Job, encode
from gateway.auth.keys import Caller
from gateway.config import GatewayConfig
from gateway.generation.admission import Admission
from gateway.generation.catalog import Catalog, ServedModel
from gateway.generation.drain import Drain
from gateway.generation.preprocessor import Preprocessor
from gateway.generation.relay import EventBuffer, Reader, Relay
from gateway.generation.reply import Reply, View
from gateway.generation.request_log import RequestLog
from gateway.generation.retry import Retry
from gateway.monitoring.metrics import GatewayMetrics
from gateway.request import GenerationRequest, images_of

# A call to Redis cannot be cancelled once it has begun, so requests wait for their turn before
# that, where a hang-up still ends them.
_CALLS_AT_ONCE = 8
# A job with more tokens and grammar characters is packed on a thread, so that no stream stalls.
_LARGEST_INLINE_PACKING = 2**14
# A stream opens early only after this long, so that a quick refusal still gets a real status.
_LONG_LOAD_SECONDS = 2.0

_Result = TypeVar("_Result")


@dataclasses.dataclass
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

    def __post_init__(self) -> None:
        self._turns = anyio.Semaphore(_CALLS_AT_ONCE, fast_acquire=True)
        self._packers = anyio.CapacityLimiter(2)  # more would only contend for the GIL

    @asynccontextmanager
    async def submit(
        self,
        request: GenerationRequest,
        view: View,
        caller: Caller,
        on_long_load: Callable[[str], None] = lambda model: None,
    ) -> AsyncIterator[Reply]:
        """Queues a request and yields its reply. Leaving the block before the reply has ended
        cancels the request, at once or after its `grace_seconds`. `on_long_load` is called, again
        and again, while the request cannot be queued until `up` has loaded its model."""
        self._drain.refuse_if_begun()
        arrived_at, count = time.monotonic(), len(request.prompts) * request.n
        if (limit := caller.limit) is not None and count > limit and request.generates:
            message = f"This key may have {limit} open requests, and each choice counts as one."
            raise RequestError(message, param="n")
        ids = [caller.stored_id(request.id), *(f"choice-{token_hex(16)}" for _ in range(count - 1))]
        prompts = request.prompts if self._config.log_prompts else []
        log = RequestLog(self._broker, request.id, caller, prompts)
        async with log, self._relay.reader(ids) as reader:
            with self._admission.enter(caller, count):
                reply = await self._queue(request, view, caller, reader, on_long_load)
            log.queued(reply)
            reply.causes = self._catalog.causes
            reply.time_tokens(self._metrics, arrived_at)
            try:
                with self._metrics.open_requests.labels(reply.model).track_inprogress():
                    yield reply
            finally:
                seconds = time.monotonic() - arrived_at
                self._metrics.count_request(reply.model, reply.outcome, seconds)

    async def _queue(
        self,
        request: GenerationRequest,
        view: View,
        caller: Caller,
        reader: Reader,
        on_long_load: Callable[[str], None],
    ) -> Reply:
        name, served = await self._catalog.find(request.model, _need(request))
        ids = [buffer.request_id for buffer in reader]
        make_jobs = partial(self._preprocessor.make_jobs, request, ids, caller)
        # Tokenizing and reserving overlap, unless the key may be at its limit.
        early = asyncio.create_task(make_jobs(served)) if served and caller.limit is None else None
        asking = None
        try:
            await self._reserve(request, view, caller, name, reader)
            if served is None:
                with self._admission.set_aside(caller, len(ids), name):
                    served = await self._wait_for_model(request, reader[0], on_long_load)
                if not served:
                    return Reply(request.id, name, view, [0] * len(ids), reader)
                # Its first prompt takes a while to tokenize, and the model must not seem idle.
                asking = asyncio.create_task(self._catalog.on_demand.keep_asking(served.card.name))
            jobs, syntax = await (early or make_jobs(served))
        finally:
            for task in filter(None, (early, asking)):
                task.cancel()  # which also keeps asyncio from logging an error that it ended with
        echoed = request.prompts if request.echoes else []
        texts = [await self._preprocessor.text_of(each, served, caller) for each in echoed]
        view = replace(view, syntax=syntax, prompts=texts, has_images=bool(jobs[0].images))
        await self._enqueue(request, jobs, served.card, view, reader)
        lengths = [len(job.prompt) for job in jobs]
        return Reply(request.id, served.card.name, view, lengths, reader, jobs, served.card)

    async def _wait_for_model(
        self, request: GenerationRequest, buffer: EventBuffer, on_long_load: Callable[[str], None]
    ) -> ServedModel | None:
        """Waits until a worker serves the model. Returns None if the request is stopped first."""
        long_at = time.monotonic() + _LONG_LOAD_SECONDS

        def is_stopped(model: str) -> bool:
            if buffer.error:
                raise buffer.error
            if time.monotonic() > long_at and model in self._catalog.on_demand.models:
                on_long_load(model)
            return buffer.has_ending

        return await self._catalog.wait_for(request.model, _need(request), is_stopped)

    async def _reserve(
        self, request: GenerationRequest, view: View, caller: Caller, model: str, reader: Reader
    ) -> None:
        first, *others = (buffer.request_id for buffer in reader)
        options = RequestOptions(
            view=encode(view).decode(),
            others=" ".join(others),
            retention=max(self._config.limits.retention, request.retention),
            reader_grace=request.grace_seconds,
            longest_wait=self._config.limits.longest_wait,
            scope=caller.scope,
            key_name=None if request.counts_only else caller.name,
            limit=caller.limit,
        )
        max_bytes = self._admission.bounds.requests
        reserve = partial(self._broker.reserve, first, reader.id, model, options, max_bytes)
        status = await self._call_in_turn(partial(reserve, counts_once=not request.generates))
        if status == "no_room":
            raise self._admission.refusal(NoRoom("requests", 1))
        if status == "over_limit":
            text = f"This key may have {caller.limit} open requests at once."
            raise RequestError(text, status=429, code="concurrency_limit", retry_after=1)
        if status == "in_use":
            text = f"`request_id` {request.id} is in use."
            raise RequestError(text, param="request_id", status=409, code="request_id_in_use")
        for buffer in reader:
            self._relay.attach(buffer)

    async def _enqueue(
        self,
        request: GenerationRequest,
        jobs: list[Job],
        card: ModelCard,
        view: View,
        reader: Reader,
    ) -> None:
        pack = partial(Submission.of, jobs, card, request.priority)
        size = len(jobs[0].prompt) + len(jobs[0].prediction) + len(jobs[0].grammar or "")
        size += sum(len(each.heads) for each in jobs[0].sampling.dry_breakers)
        is_quick = len(jobs) == 1 and size <= _LARGEST_INLINE_PACKING
        submission = dataclasses.replace(
            pack() if is_quick else await anyio.to_thread.run_sync(pack, limiter=self._packers),
            view=encode(view).decode() if view.syntax or view.prompts or view.has_images else "",
            conversation=request.conversation,
            store_seconds=request.retention,
        )
        self._admission.check_size(submission)
        if error := next((buffer.error for buffer in reader if buffer.error), None):
            raise error
        enqueue = partial(self._broker.enqueue, submission, self._admission.bounds)
        if no_room := await self._call_in_turn(enqueue):
            raise self._admission.refusal(no_room)
        for buffer in reader:
            buffer.is_queued = True

    async def _call_in_turn(self, call: Callable[[], Awaitable[_Result]]) -> _Result:
        """Calls Redis, unless the client has gone by the time that it is this call's turn."""
        async with self._turns:
            if not self._broker.down_since:
                return await self._retry(call)
        # In an outage, turns would make each request sit through the timeouts of all before it.
        return await self._retry(call)


def _need(request: GenerationRequest) -> str:
    """The ability by which a model is chosen for a request that names none."""
    return VISION if any(map(images_of, request.prompts)) else request.ability
