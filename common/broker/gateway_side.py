"""What a gateway does in Redis: queue, follow and cancel requests, and look at the fleet."""

import secrets
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
import redis.asyncio

from common.broker import rq_records, scripts
from common.card import ModelCard
from common.messages import (
    PROTOCOL_VERSION,
    Event,
    Job,
    Message,
    WorkerReport,
    decode_event,
    encode,
)


class RequestRecord(msgspec.Struct, frozen=True):
    id: str
    model: str
    state: Literal["preparing", "queued", "running", "finished"]
    cancelled: bool = False
    outcome: str | None = None
    queue_position: int | None = None
    worker: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Delivery(NamedTuple):
    request_id: str
    number: int
    event: Event


@dataclass(frozen=True)
class Fleet:
    workers: list[WorkerReport]
    waiting: Counter[str]  # jobs by model
    longest_wait: dict[str, float]  # the age in seconds of each model's oldest waiting job
    metrics: dict[str, str]  # Prometheus text by worker, if asked for
    other_versions: int  # workers that speak another protocol version


class GatewayBroker:
    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._client = client
        self._name = secrets.token_hex(8)
        self._scripts = {
            script: client.register_script(scripts.source(script))
            for script in ("reserve", "enqueue", "cancel", "status", "watch", "fleet")
        }

    async def reserve(self, request_id: str, model: str) -> bool:
        return bool(await self._run("reserve", id=request_id, model=model, gateway=self._name))

    async def enqueue(self, job: Job, queue: str) -> None:
        record = rq_records.job_record(job, queue)
        await self._run("enqueue", *record, id=job.id, queue=queue, prompt_tokens=len(job.prompt))

    async def cancel(self, request_id: str, *, abandon: bool = False) -> None:
        await self._run("cancel", id=request_id, abandon=abandon)

    async def status(self, request_id: str) -> RequestRecord | None:
        record = await self._run("status", id=request_id)
        return msgspec.json.decode(record, type=RequestRecord, strict=False) if record else None

    async def watch(self, request_ids: Sequence[str]) -> list[int | None]:
        """Ends requests that would hang. Returns each one's last event number; None if lost."""
        numbers = await self._run("watch", ids=request_ids)
        return [number if number >= 0 else None for number in numbers]

    async def events_after(self, request_id: str, number: int) -> list[Delivery]:
        entries: Any = await self._client.xrange(scripts.key("events", request_id), f"{number + 1}")
        return [
            Delivery(request_id, int(entry_id.split(b"-")[0]), decode_event(fields[b"event"]))
            for entry_id, fields in entries
        ]

    async def deliveries(self) -> AsyncIterator[Delivery | None]:
        """The events of this gateway's requests, live. None comes whenever the subscription is
        newly in place: events before it were missed."""
        async with self._client.pubsub() as subscription:
            await subscription.subscribe(scripts.key("to_gateway", self._name))
            async for message in subscription.listen():
                if message["type"] == "message":
                    request_id, number, event = message["data"].split(b" ", 2)
                    yield Delivery(request_id.decode(), int(number), decode_event(event))
                else:
                    yield None

    async def fleet(self, *, with_metrics: bool = False) -> Fleet:
        entries, queues = await self._run("fleet", metrics=with_metrics)
        workers, metrics = [], {}
        for report, text in entries:
            if msgspec.json.decode(report, type=Message).version == PROTOCOL_VERSION:
                worker = msgspec.json.decode(report, type=WorkerReport)
                workers.append(worker)
                metrics[worker.name] = text.decode()
        waiting, longest_wait = Counter[str](), dict[str, float]()
        for name, count, seconds in queues:
            model = name.decode()
            waiting[model] += count
            longest_wait[model] = max(float(seconds), longest_wait.get(model, 0.0))
        workers.sort(key=lambda worker: worker.name)
        return Fleet(workers, waiting, longest_wait, metrics, len(entries) - len(workers))

    async def card(self, card_id: str) -> ModelCard | None:
        packed: Any = await self._client.get(scripts.key("card", card_id))
        return ModelCard.unpack(packed) if packed else None

    async def close(self) -> None:
        await self._client.aclose()

    async def _run(self, script: str, *binary: str | bytes | int, **arguments: Any) -> Any:
        return await self._scripts[script](args=[encode(arguments), *binary])
