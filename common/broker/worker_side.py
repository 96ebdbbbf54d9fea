"""What a worker does in Redis: register, claim jobs, and commit events."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
import redis
from redis.client import PubSub

from common.broker import rq_records, scripts
from common.card import ModelCard
from common.messages import Event, SlotReport, Tokens, WorkerReport, encode, outcome_of

LEASE_SECONDS = 4.0
_BEATS_PER_LEASE = 4
# How long a worker whose lease has run out has to come back, in beats.
_GRACE_BEATS = 1.5
# How long a new job is left to a worker that has less to do.
COURTESY_SECONDS = 0.02
# How long jobs wait after a queue's last worker has gone, in leases: enough for a restart.
_PATIENCE_LEASES = 5


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """An event at its place in a request's stream, which counts from 1."""

    id: str
    number: int
    event: str
    tokens: int | None = None
    outcome: str | None = None

    @classmethod
    def of(cls, request_id: str, number: int, event: Event) -> "Entry":
        payload = encode(event).decode()
        if isinstance(event, Tokens):
            return cls(request_id, number, payload, tokens=len(event.ids))
        return cls(request_id, number, payload, outcome=outcome_of(event))


class ClaimedJob(NamedTuple):
    data: bytes  # for `rq_records.read_job`
    queue_seconds: float


class Claim(NamedTuple):
    jobs: dict[str, ClaimedJob]  # by request id
    ask_again: bool


class Receipt(NamedTuple):
    unwanted: list[str]  # held requests that are cancelled, ended, or no longer this worker's
    cancel_seconds: list[float]  # from each cancel to this commit, which frees its slot


class WorkerBroker:
    def __init__(
        self, client: redis.Redis, name: str, card: ModelCard, lease_seconds: float = LEASE_SECONDS
    ) -> None:
        self.name = name
        self.beat_seconds = lease_seconds / _BEATS_PER_LEASE
        self._lease_seconds = lease_seconds
        self._client = client
        self._model, self._queue = card.name, card.queue
        self._card_id, self._packed_card = card.pack()
        self._record = rq_records.worker_record(card.queue)
        self._scripts = {
            script: client.register_script(scripts.source(script))
            for script in ("heartbeat", "claim", "commit", "retire")
        }

    def heartbeat(self, slots: list[SlotReport], metrics: str) -> None:
        arguments = {
            "card_id": self._card_id,
            "report": self._report(slots),
            "metrics": metrics,
            "record": self._record | {"last_heartbeat": rq_records.timestamp()},
            "patience": self._lease_seconds * _PATIENCE_LEASES,
        }
        if not self._run("heartbeat", arguments):
            self._run("heartbeat", arguments, self._packed_card)

    def claim(self, room: int, held: Collection[str]) -> Claim:
        arguments = {
            "room": room,
            "held": list(held),
            "grace": self.beat_seconds * _GRACE_BEATS,
            "courtesy": COURTESY_SECONDS,
            "timestamp": rq_records.timestamp(),
        }
        jobs, ask_again = self._run("claim", arguments)
        claimed = {name.decode(): ClaimedJob(data, float(waited)) for name, data, waited in jobs}
        return Claim(claimed, bool(ask_again))

    def commit(
        self, entries: Sequence[Entry], held: Collection[str], slots: list[SlotReport]
    ) -> Receipt:
        arguments = {"entries": entries, "held": list(held), "report": self._report(slots)}
        unwanted, cancel_seconds = self._run("commit", arguments)
        return Receipt([name.decode() for name in unwanted], list(map(float, cancel_seconds)))

    def retire(self) -> None:
        self._run("retire", {})

    def subscribe(self) -> PubSub:
        """A subscription whose messages are the id of a cancelled request, or empty for a new
        job in the queue."""
        subscription = self._client.pubsub()
        subscription.subscribe(scripts.key("cancels", self.name), scripts.key("wake", self._queue))
        return subscription

    def _report(self, slots: list[SlotReport]) -> str:
        report = WorkerReport(name=self.name, model=self._model, card_id=self._card_id, slots=slots)
        return encode(report).decode()

    def _run(self, script: str, arguments: dict[str, Any], *binary: bytes) -> Any:
        identity = {"worker": self.name, "queue": self._queue, "lease": self._lease_seconds}
        return self._scripts[script](args=[encode(identity | arguments), *binary])
