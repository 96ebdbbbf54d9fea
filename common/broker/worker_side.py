"""What a worker does in Redis: register, claim jobs, and commit events."""

import hashlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import msgspec
import redis
from redis.client import PubSub

from common.broker import rq_records, scripts
from common.errors import SetupError
from common.host.naming import new_name
from common.protocol.capabilities import offered_with
from common.protocol.card import ModelCard
from common.protocol.defaults import WORKER_LEASE_SECONDS
from common.protocol.messages import (
    CacheSummary,
    Declined,
    Event,
    SlotReport,
    Tokens,
    Weights,
    WorkerFault,
    WorkerReport,
    encode,
)

_BEATS_PER_LEASE = 4
# A worker whose lease has expired keeps its requests if it is back within this many heartbeats.
_COMEBACK_BEATS = 1.5
# How long a new job is left to a less busy worker.
BALANCING_SECONDS = 0.02
# How often a worker announces that it is loading a model, and how long each announcement holds.
_ANNOUNCE_SECONDS, _ANNOUNCEMENT_SECONDS = 1.0, 10.0
_PATIENCE_SECONDS = 20.0  # for which a handed-over request waits for a worker that may take it
_FAULT_SECONDS = 300  # for which the fleet shows a worker's fault


class Entry(msgspec.Struct, frozen=True):
    """An event and its number in a request's stream, which counts from 1."""

    id: str
    number: int
    event: bytes
    tokens: int | None = None
    outcome: str | None = None  # of a final event: its finish reason, "error" or "declined"

    @classmethod
    def of(cls, request_id: str, number: int, event: Event) -> "Entry":
        payload = encode(event)
        if isinstance(event, Tokens):
            return cls(request_id, number, payload, tokens=len(event.ids))
        outcome = "declined" if isinstance(event, Declined) else getattr(event, "reason", "error")
        return cls(request_id, number, payload, outcome=outcome)


def _run_of(entries: list[Entry]) -> list[Any]:
    """Describes a request's consecutive entries, as commit.lua takes them."""
    if not entries:
        return []
    run = [entries[0].number, [entry.tokens for entry in entries if not entry.outcome]]
    return [*run, entries[-1].outcome] if entries[-1].outcome else run


class ClaimedJob(NamedTuple):
    data: bytes  # for `rq_records.read_job`
    queue_seconds: float
    attempt: int  # counts the request's claims; only the latest may write
    events: list[bytes]  # what earlier attempts wrote
    failovers: int
    images: Mapping[bytes, bytes] = {}  # their data, by hash


class Claim(NamedTuple):
    jobs: dict[str, ClaimedJob]  # by request id
    ask_again: bool


class CommitResult(NamedTuple):
    to_cancel: list[str]  # held requests that are cancelled, ended, or no longer this worker's
    cancel_seconds: list[float]  # from each cancel to this commit, which frees its slot
    behind: dict[str, int]  # for each request that has lost events, the last number that Redis has


class Heartbeat(NamedTuple):
    has_successor: bool  # for a draining worker: another could take its requests
    is_subscribed: bool
    served_elsewhere: int  # requests that it declined, and another with the same weights served
    # At its first heartbeat: the labels of its peers' other weights, and if they are of its model.
    other_weights: dict[str, bool]


class WorkerBroker:
    def __init__(
        self,
        client: redis.Redis,
        name: str,
        card: ModelCard,
        lease_seconds: float = WORKER_LEASE_SECONDS,
        weights: Weights | None = None,
    ) -> None:
        self.name = name
        self.weights = weights
        self._weights = {"weights": weights} if weights else {}  # Lua takes JSON's null as true
        self.beat_seconds = lease_seconds / _BEATS_PER_LEASE
        self.patience_seconds = _PATIENCE_SECONDS
        self._has_joined = False
        self.is_draining = False
        self.takes_drafts = False
        self.capabilities = offered_with(card)  # published with each heartbeat
        self.cache_summary = CacheSummary()  # goes out with the next commit
        self._hashes_in_redis: frozenset[str] | None = None  # None if unknown
        self._lease_seconds = lease_seconds
        self.client = client
        self._model, self._queue = card.name, card.queue
        self.card_id, self._packed_card = card.pack()
        self._record = rq_records.worker_record(card.queue)
        self._scripts = {
            script: client.register_script(scripts.source(script))
            for script in ("heartbeat", "claim", "commit", "retire")
        }

    @property
    def is_summary_sent(self) -> bool:
        return self._hashes_in_redis is self.cache_summary.hashes

    def heartbeat(self, slots: list[SlotReport], metrics: str) -> Heartbeat:
        arguments = {
            "card_id": self.card_id,
            **self._report(slots),
            "metrics": metrics,
            "role": "draining" if self.is_draining else "serving",
            "capabilities": " ".join(self.capabilities),
            "record": self._record | {"last_heartbeat": rq_records.timestamp()},
            "patience": self.patience_seconds,
            "lists_other_weights": bool(self.weights) and not self._has_joined,
            **self._weights,
        }
        result = self._run("heartbeat", arguments)
        result = result or self._run("heartbeat", arguments, self._packed_card)
        has_successor, is_subscribed, served_elsewhere, others, hash_count = result
        self._has_joined = True
        if hash_count != len(self._hashes_in_redis or ()):
            self._hashes_in_redis = None
        other_weights = {label.decode(): bool(is_same_model) for label, is_same_model in others}
        return Heartbeat(bool(has_successor), bool(is_subscribed), served_elsewhere, other_weights)

    def claim(self, room: int, held: Collection[str]) -> Claim:
        arguments = {
            "room": room,
            "held": list(held),
            "is_draining": self.is_draining,
            "grace": self.beat_seconds * _COMEBACK_BEATS,
            "balancing_seconds": BALANCING_SECONDS,
            "beat": self.beat_seconds,
            "token_seconds": self.cache_summary.token_seconds,
            "timestamp": rq_records.timestamp(),
            **self._weights,
        }
        jobs, ask_again = self._run("claim", arguments)
        # Should this fail, the next claim returns the same jobs.
        images: dict[bytes, Any] = {
            name: self.client.hgetall(scripts.key("images", name.decode()))
            for name in {job[-1] for job in jobs} - {b""}
        }
        claimed = {
            name.decode(): ClaimedJob(
                data, float(waited), attempt, events, failovers, images.get(images_name, {})
            )
            for name, data, waited, attempt, events, failovers, images_name in jobs
        }
        return Claim(claimed, bool(ask_again))

    def commit(
        self, entries: Sequence[Entry], attempts: Mapping[str, int], slots: list[SlotReport]
    ) -> CommitResult:
        """Writes events, slots and the cache summary. `attempts` must have every held request."""
        by_request: dict[str, list[Entry]] = {request_id: [] for request_id in attempts}
        for entry in entries:
            by_request[entry.id].append(entry)
        runs = [[name, str(attempts[name]), *_run_of(its)] for name, its in by_request.items()]
        events = [entry.event for its in by_request.values() for entry in its]
        arguments = {"runs": runs, **self._report(slots)}
        report = arguments.pop("report")  # outside the JSON, Redis need not unescape it
        hashes, known = self.cache_summary.hashes, self._hashes_in_redis
        if known is None:
            arguments |= {"new_hashes": hashes, "resets_hashes": True}
        elif hashes is not known:
            arguments |= {"new_hashes": hashes - known, "lost_hashes": known - hashes}
        self._hashes_in_redis = None
        to_cancel, cancel_seconds, behind = self._run("commit", arguments, report, *events)
        self._hashes_in_redis = hashes
        return CommitResult(
            [name.decode() for name in to_cancel],
            list(map(float, cancel_seconds)),
            {name.decode(): number for name, number in behind},
        )

    def retire(self, *, has_failed: bool = False) -> None:
        """Unregisters, and hands all requests over. A failure counts towards their quarantine."""
        self._run("retire", {"has_failed": has_failed})

    def record_fault(self, cause: str) -> None:
        record_fault(self.client, WorkerFault(self.name, self._model, cause))

    def subscribe(self, on_draft: Callable[[bytes], None] | None = None) -> PubSub:
        """Subscribes to cancels, whose message is a request id, and to new jobs, whose message is
        empty. Messages from drafters go to `on_draft` instead."""
        subscription = self.client.pubsub()
        handlers: dict[str, Any] = {}
        if on_draft:
            reports = scripts.key("drafter_reports", scripts.database_of(self.client))
            channels = reports, scripts.key("to_worker", self.name)
            handlers = dict.fromkeys(channels, lambda message: on_draft(message["data"]))
        subscription.subscribe(
            scripts.key("cancels", self.name), scripts.key("wake", self._queue), **handlers
        )
        return subscription

    def _report(self, slots: list[SlotReport]) -> dict[str, Any]:
        report = WorkerReport(
            name=self.name,
            model=self._model,
            card_id=self.card_id,
            slots=slots,
            is_draining=self.is_draining,
            takes_drafts=self.takes_drafts,
            weights=self.weights,
        )
        is_short_of_cells = any(slot.state == "paused" for slot in slots)
        return {
            "report": encode(report).decode(),
            "capacity": 0 if is_short_of_cells else len(slots),
            "turnover": self.cache_summary.turnover_seconds,
        }

    def _run(self, script: str, arguments: dict[str, Any], *binary: bytes) -> Any:
        identity = {"worker": self.name, "queue": self._queue, "lease": self._lease_seconds}
        return self._scripts[script](args=[encode(identity | arguments), *binary])


def record_fault(client: redis.Redis, fault: WorkerFault) -> None:
    """Leaves a note of why a worker is not serving, if Redis can be reached. Health shows it to
    anyone, so the cause must name no folder."""
    fault = msgspec.structs.replace(fault, cause=fault.cause.encode(errors="replace").decode())
    arguments = {"fault": encode(fault).decode(), "seconds": _FAULT_SECONDS}
    with suppress(redis.RedisError):
        client.register_script(scripts.source("fault"))(args=[encode(arguments)])


@contextmanager
def loading(client: redis.Redis, model: str, setup: str = "") -> Iterator[None]:
    """Announces that a model is loading, so that its requests wait rather than fail. A worker that
    refuses to start withdraws that, and leaves a note of why. Restarts with the same `setup` will
    likely refuse too, so they announce nothing until one has loaded."""
    script, done = client.register_script(scripts.source("announce")), threading.Event()
    identity = {"model": model, "setup": hashlib.sha256(ascii((model, setup)).encode()).hexdigest()}

    def announce(state: str, seconds: float = 0) -> None:
        with suppress(redis.RedisError):
            script(args=[encode(identity | {"state": state, "seconds": seconds})])

    def keep_announcing() -> None:
        while not done.is_set():
            announce("loading", _ANNOUNCEMENT_SECONDS)
            done.wait(_ANNOUNCE_SECONDS)

    threading.Thread(target=keep_announcing, daemon=True).start()
    try:
        yield
    except SetupError as error:
        cause = f"it refused to start: {error.without_folders()}"
        record_fault(client, WorkerFault(new_name(), model, cause))
        announce("refused", _FAULT_SECONDS)
        raise
    finally:
        done.set()
    announce("loaded")
