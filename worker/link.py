"""The worker's link to Redis, on threads of its own so that the decode loop never waits for it.

The listener hears cancels and new jobs. The sender makes every call: it commits events, claims
jobs and beats. Being alone in that, it always knows which requests the worker holds.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace
from redis import RedisError

from common.broker.rq_records import read_job
from common.broker.worker_side import COURTESY_SECONDS, Entry, WorkerBroker
from common.messages import Event, Failed, Finished, Job, SlotReport
from worker.inbox import Inbox
from worker.metrics import WorkerMetrics

_RETRY_SECONDS = 0.2
_LISTEN_SECONDS = 1.0

log = logging.getLogger(__name__)


class Link:
    def __init__(
        self, broker: WorkerBroker, slots: list[SlotReport], metrics: WorkerMetrics
    ) -> None:
        self.inbox = Inbox()
        self._broker = broker
        self._metrics = metrics
        self._has_work = threading.Event()
        self._queue_may_have_jobs = threading.Event()
        self._closing = threading.Event()
        self._sender = threading.Thread(target=self._guard, args=[self._send_forever], daemon=True)
        self._listener = threading.Thread(target=self._guard, args=[self._listen], daemon=True)
        self.crash: Exception | None = None

        # Written by the decode loop, under the lock.
        self._lock = threading.Lock()
        self._outbox: list[tuple[str, Event]] = []
        self._slots = slots
        self._wants_jobs = True

        # The sender's own.
        self._last_event: dict[str, int] = {}  # of each held request
        self._queue_seconds: dict[str, float] = {}  # likewise
        self._unconfirmed: list[Entry] = []
        self._reported = slots
        self._next_beat = 0.0

    def start(self) -> None:
        self._listener.start()
        self._sender.start()

    def send(
        self, events: list[tuple[str, Event]], slots: list[SlotReport], *, wants_jobs: bool
    ) -> None:
        with self._lock:
            self._outbox += events
            self._slots = slots
            self._wants_jobs = wants_jobs
        self._has_work.set()

    def close(self) -> None:
        """Sends what is left, and leaves the fleet. Requests still held end with an error."""
        self._closing.set()
        self._has_work.set()
        self._sender.join()
        with suppress(RedisError):  # then the lease runs out, to the same effect
            self._commit()
            self._broker.retire()

    def _guard(self, run: Callable[[], None]) -> None:
        """A worker must not live on with half a link."""
        try:
            run()
        except Exception as error:
            self.crash = error
            self.inbox.close()

    def _listen(self) -> None:
        while not self._closing.is_set():
            try:
                with self._broker.subscribe() as subscription:
                    while not self._closing.is_set():
                        if message := subscription.get_message(timeout=_LISTEN_SECONDS):
                            self._hear(message["type"], message["data"])
            except RedisError:
                # Nothing is lost meanwhile: each commit reads the cancel flags, and each beat
                # looks at the queue.
                self._closing.wait(_RETRY_SECONDS)

    def _hear(self, kind: str, data: bytes) -> None:
        if kind == "message" and data:
            self.inbox.cancel([data.decode()])
        else:
            self._queue_may_have_jobs.set()
            self._has_work.set()

    def _send_forever(self) -> None:
        is_down = False
        while not self._closing.is_set():
            self._has_work.clear()
            try:
                delay = self._exchange()
            except RedisError as error:
                if not is_down:
                    log.warning("lost Redis, and will keep trying: %s", error)
                is_down, self._next_beat = True, 0.0
                self._closing.wait(_RETRY_SECONDS)
                continue
            if is_down:
                log.info("Redis is back")
                is_down = False
            if not self._closing.is_set():
                self._has_work.wait(delay)

    def _exchange(self) -> float:
        """Does all that is due. Returns the time until more is."""
        if time.monotonic() >= self._next_beat:
            self._broker.heartbeat(self._reported, self._metrics.text())
            self._next_beat = time.monotonic() + self._broker.beat_seconds
            self._queue_may_have_jobs.set()
        self._commit()
        if self._room() and self._queue_may_have_jobs.is_set():
            self._queue_may_have_jobs.clear()
            self.inbox.fill(self._claim)
            if self._room() and self._queue_may_have_jobs.is_set():
                return COURTESY_SECONDS
        return self._next_beat - time.monotonic()

    def _room(self) -> int:
        return len(self._slots) - len(self._last_event) if self._wants_jobs else 0

    def _commit(self) -> None:
        with self._lock:
            events, self._outbox, slots = self._outbox, [], self._slots
        for request_id, event in events:
            if isinstance(event, Finished):
                timings = replace(event.timings, queue_seconds=self._queue_seconds[request_id])
                event = replace(event, timings=timings)
            self._last_event[request_id] += 1
            self._unconfirmed.append(Entry.of(request_id, self._last_event[request_id], event))
        if not self._unconfirmed and slots == self._reported:
            return
        # If this fails, the same entries go again under the same numbers.
        unwanted, cancel_seconds = self._broker.commit(self._unconfirmed, self._last_event, slots)
        for seconds in cancel_seconds:
            self._metrics.cancel_latency.observe(seconds)
        for entry in self._unconfirmed:
            if entry.outcome:
                del self._last_event[entry.id], self._queue_seconds[entry.id]
        self._unconfirmed, self._reported = [], slots
        self.inbox.cancel(request_id for request_id in unwanted if request_id in self._last_event)

    def _claim(self) -> list[Job]:
        room = self._room()
        claim = self._broker.claim(room, self._last_event)
        if claim.ask_again or len(claim.jobs) == room:
            self._queue_may_have_jobs.set()
        jobs = []
        for request_id, (data, waited) in claim.jobs.items():
            self._last_event[request_id], self._queue_seconds[request_id] = 0, waited
            self._metrics.queue_wait.observe(waited)
            try:
                jobs.append(read_job(data))
            except ValueError as error:
                with self._lock:
                    self._outbox.append((request_id, Failed("worker_error", f"Bad job: {error}")))
                self._has_work.set()
        return jobs
