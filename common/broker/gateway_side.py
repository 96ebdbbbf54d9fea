"""What a gateway does in Redis: queue, follow and cancel requests, and look at the fleet."""

import asyncio
import itertools
import math
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
import redis.asyncio

from common.broker import scripts
from common.broker.refusals import refusal_of
from common.broker.submission import UNBOUNDED, Bounds, NoRoom, Priority, Submission
from common.errors import RequestError
from common.protocol.card import ModelCard
from common.protocol.defaults import RETENTION_SECONDS
from common.protocol.drafts import DrafterReport, read_from_drafter
from common.protocol.listing import Listing
from common.protocol.messages import (
    Event,
    WorkerFault,
    WorkerReport,
    decode_event,
    encode,
    read_report,
)

State = Literal["preparing", "queued", "running", "finished"]

# An API key's background jobs get one turn for every eight interactive ones: see queue.lua.
_STRIDES: dict[Priority, int] = {"interactive": 1, "background": 8}
# Calls beyond this many wait on a semaphore, because redis-py's pool would raise when full.
_CALLS_AT_ONCE = 32
_MAX_READERS = 16
_WANT_SECONDS = 1.5  # for which one call keeps a model wanted
_SCRIPTS = (
    *("reserve", "enqueue", "follow", "leave", "cancel", "remove", "discard"),
    *("status", "watch", "fleet", "check", "want"),
)


class RequestOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """A request's options. They are stored in its record, for any gateway or worker to apply."""

    view: str = ""  # how its reply is formatted; opaque to Redis
    others: str = ""  # with n > 1, the ids of the other choices, which are requests of their own
    retention: float = RETENTION_SECONDS
    reader_grace: float = 0.0  # how long it goes on with no reader
    longest_wait: float | None = None  # in the queue
    scope: str | None = None  # identifies its API key
    key_name: str | None = None  # the name under which its tokens are counted
    limit: int | None = None  # the most open requests that its API key may have


class RequestRecord(msgspec.Struct, frozen=True):
    id: str
    model: str
    state: State
    cancelled: bool = False
    outcome: str | None = None
    queue_position: int | None = None
    worker: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    failovers: int = 0


class StoredRequest(RequestRecord, frozen=True):
    view: str = ""
    others: str = ""
    # For the log. The times are on Redis's clock, and older workers record only `queued_at`.
    earlier_workers: str = ""  # those that it was taken from, with spaces between
    first_queued_at: float | None = None  # if it has been queued again since
    queued_at: float | None = None
    claimed_at: float | None = None
    tokens_at_claim: int = 0


class Cursor(NamedTuple):
    request_id: str
    reader: str
    last_number: int  # of the last event that this reader has


class Delivery(NamedTuple):
    request_id: str
    number: int
    event: Event


class StreamState(NamedTuple):
    state: str  # empty if Redis has no such request
    last_number: int
    missed: list[Delivery]


@dataclass(frozen=True)
class Fleet:
    workers: list[WorkerReport]
    waiting: Counter[str]  # jobs by model; with metrics, those that wait for it to load too
    loading: set[str]  # models
    other_versions: int  # workers that speak another protocol version
    faults: list[WorkerFault]  # of the last five minutes, oldest first
    listings: list[Listing]  # of models that are loaded on demand
    # The rest is there only if metrics were asked for.
    longest_wait: dict[str, float]  # the age in seconds of each model's oldest waiting job
    metrics: dict[str, str]  # Prometheus text by worker
    key_tokens: dict[tuple[str, str], int]  # by the key's name, and "prompt" or "completion"
    drafters: list[DrafterReport]


class GatewayBroker:
    """A gateway's calls to Redis. Every one is harmless to repeat."""

    def __init__(self, client: redis.asyncio.Redis) -> None:
        self.down_since: float | None = None  # when calls began to fail, if they still do
        self._failures = 0
        self._client = client
        self._name = secrets.token_hex(8)
        self._readers = itertools.count(1)
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._scripts = {name: client.register_script(scripts.source(name)) for name in _SCRIPTS}

    def new_reader(self) -> str:
        return f"{self._name}/{next(self._readers)}"

    async def reserve(
        self,
        request_id: str,
        reader: str,
        model: str,
        options: RequestOptions,
        max_bytes: int = UNBOUNDED,
        *,
        counts_once: bool = False,
    ) -> Literal["reserved", "in_use", "over_limit", "no_room"]:
        """Reserves an id, and with it those of `options.others`. With `counts_once`, they are
        the jobs of one embedding request: they count once against the key's limit, and
        `longest_wait` applies only to the first."""
        result = await self._run(
            "reserve",
            id=request_id,
            reader=reader,
            model=model,
            options=options,
            max_bytes=max_bytes,
            counts_once=counts_once,
        )
        return result.decode()  # type: ignore[no-any-return]

    async def enqueue(self, submission: Submission, bounds: Bounds) -> NoRoom | None:
        """Queues all jobs of a reserved request, or none if that would pass a bound."""
        families = submission.families
        choices = sum(len(each.ids) for each in families)
        # A name of their own, since a request's id can be used again while other choices run.
        images = {"name": secrets.token_hex(12), "share": submission.image_bytes // choices}
        refusal = await self._run(
            "enqueue",
            submission.conversation,
            *(item for each in families for item in (*each.fields, each.head, *each.tails)),
            *(item for pair in submission.images.items() for item in pair),
            families=[
                {"ids": it.ids, "prompt_tokens": it.prompt_tokens, "field_items": len(it.fields)}
                for it in families
            ],
            queue=submission.queue,
            model=submission.model,
            stride=max(_STRIDES[submission.priority], submission.least_stride),
            bytes=submission.size,
            bounds=bounds,
            store_milliseconds=math.ceil(1000 * submission.store_seconds),
            **({"view": submission.view} if submission.view else {}),
            **({"images": images} if submission.images else {}),
        )
        if refusal == 0:
            message = "The request was lost from Redis before it was queued. Send it again."
            raise RequestError(message, status=503, code="request_lost", retry_after=1)
        return NoRoom(refusal[0].decode(), float(refusal[1])) if refusal else None

    async def follow(self, request_id: str, reader: str) -> StoredRequest | None:
        """Returns a request's record, and adds a reader unless it is still being prepared."""
        record = await self._run("follow", id=request_id, reader=reader, max_readers=_MAX_READERS)
        if record == 0:
            message = f"The request has {_MAX_READERS} readers already."
            raise RequestError(message, status=429, code="too_many_readers", retry_after=1)
        return msgspec.json.decode(record, type=StoredRequest, strict=False) if record else None

    async def leave(self, request_ids: list[str], reader: str) -> None:
        await self._run("leave", ids=request_ids, reader=reader)

    async def cancel(self, request_id: str) -> None:
        await self._run("cancel", id=request_id)

    async def status(self, request_id: str) -> StoredRequest | None:
        record = await self._run("status", id=request_id)
        return msgspec.json.decode(record, type=StoredRequest, strict=False) if record else None

    async def watch(
        self, cursors: Sequence[Cursor], patience: float
    ) -> tuple[bool, list[StreamState]]:
        """Hands over or ends requests that would hang, such as those with no worker for `patience`
        seconds. Returns whether the subscription is in place, and what each reader has missed."""
        is_subscribed, results = await self._run(
            "watch", gateway=self._name, cursors=cursors, patience=patience
        )
        states = []
        for (request_id, _, had), (state, last, events) in zip(cursors, results, strict=True):
            numbered = enumerate(map(decode_event, events), had + 1)
            missed = [Delivery(request_id, number, event) for number, event in numbered]
            states.append(StreamState(state.decode(), last, missed))
        return bool(is_subscribed), states

    async def deliveries(self) -> AsyncIterator[list[Delivery]]:
        """Yields the events of this gateway's requests as they come. An empty list means that the
        subscription has just been made, so earlier events were missed."""
        async with self._client.pubsub() as subscription:
            await subscription.subscribe(scripts.key("to_gateway", self._name))
            async for message in subscription.listen():
                lines = message["data"].split(b"\n") if message["type"] == "message" else []
                yield [
                    Delivery(request_id.decode(), int(number), decode_event(event))
                    for request_id, number, event in (line.split(b" ", 2) for line in lines)
                ]

    async def fleet(self, *, with_metrics: bool = False) -> Fleet:
        result = await self._run("fleet", metrics=with_metrics)
        entries, queues, loading, usage, reports, faults, listings = result
        workers = [(worker, text) for data, text in entries if (worker := read_report(data))]
        waiting, longest_wait = Counter[str](), dict[str, float]()
        for name, count, seconds in queues:
            model = name.decode()
            waiting[model] += count
            longest_wait[model] = max(float(seconds), longest_wait.get(model, 0.0))
        key_tokens = {}
        for field, count in zip(usage[::2], usage[1::2], strict=True):
            kind, _, key_name = field.decode().partition(" ")
            key_tokens[key_name, kind] = int(count)
        drafters = [r for r in map(read_from_drafter, reports) if isinstance(r, DrafterReport)]
        return Fleet(
            workers=sorted((worker for worker, _ in workers), key=lambda worker: worker.name),
            waiting=waiting,
            loading={model.decode() for model in loading},
            other_versions=len(entries) - len(workers),
            faults=[msgspec.json.decode(fault, type=WorkerFault) for fault in faults],
            listings=[msgspec.json.decode(each, type=Listing) for each in listings],
            longest_wait=longest_wait,
            metrics={worker.name: text.decode() for worker, text in workers},
            key_tokens=key_tokens,
            drafters=sorted(drafters, key=lambda drafter: drafter.name),
        )

    async def want(self, model: str) -> None:
        """Asks whoever lists a model to load it. Call it again for as long as a request waits."""
        await self._run("want", model=model, seconds=_WANT_SECONDS)

    async def check(self) -> None:
        """Raises the error with which Redis would refuse a request, at any stage of it."""
        await self._run("check", commands=scripts.data_commands())

    async def card(self, card_id: str) -> ModelCard | None:
        packed = await self._call(lambda: self._client.get(scripts.key("card", card_id)))
        return ModelCard.unpack(packed) if packed else None

    async def stored(self, request_id: str) -> bytes | None:
        key = scripts.key("conversation", request_id)
        return await self._call(lambda: self._client.get(key))  # type: ignore[no-any-return]

    async def remove(self, request_id: str) -> None:
        """Deletes what is left of a request that has ended."""
        await self._run("remove", id=request_id)

    async def discard(self, request_ids: list[str], *, is_delivered: bool) -> None:
        """Deletes the vectors of an embedding request's jobs."""
        await self._run("discard", ids=request_ids, delivered=is_delivered)

    async def close(self) -> None:
        await self._client.aclose()

    async def _run(self, script: str, *binary: str | bytes | int, **arguments: Any) -> Any:
        return await self._call(lambda: self._scripts[script](args=[encode(arguments), *binary]))

    async def _call(self, call: Callable[[], Awaitable[Any]]) -> Any:
        failures = self._failures
        async with self._calls:
            if self.down_since and self._failures != failures:
                # Otherwise each waiting call would sit through a timeout of its own.
                raise redis.ConnectionError("the calls ahead of this one have failed")
            try:
                result = await call()
            except redis.RedisError as error:
                self._failures += 1
                # A Redis that refuses a call is up, and may well take the next.
                self.down_since = None if refusal_of(error) else self.down_since or time.monotonic()
                raise
        self.down_since = None
        return result
