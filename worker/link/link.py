"""The worker's link to Redis, on threads of its own so that the decode loop never waits for it.

The listener thread receives cancels, notices of new jobs and drafters' messages. The sender thread
makes every call about requests: heartbeats, commits, claims and the final handover. So it always
knows which requests the worker holds, and can hand them over in the middle of a step.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from redis import RedisError

from common.broker.refusals import OutageLog
from common.broker.worker_side import BALANCING_SECONDS, WorkerBroker
from common.protocol.defaults import STALL_SECONDS
from common.protocol.messages import CacheSummary, Event, Failed, Job, SlotReport
from worker.link.draft_channel import RedisDraftChannel
from worker.link.inbox import Inbox
from worker.link.ledger import Ledger
from worker.link.outbox import Outbox, Status
from worker.link.watchdog import Watchdog
from worker.metrics import WorkerMetrics

_RETRY_SECONDS = 0.2
_LISTEN_SECONDS = 1.0
_METRICS_SECONDS = 1.0
# A draining worker must see a successor twice, this far apart, as that may be about to drain too.
_SUCCESSOR_SECONDS = 0.08
# A worker leaves once others, with the same weights, have served this many requests that it failed.
_MAX_SERVED_ELSEWHERE = 3

_OTHER_WEIGHTS = "workers of the same model name run %s, "
_OTHER_QUANTIZATION = _OTHER_WEIGHTS + "another quantization: replies will depend on the worker"
_OTHER_MODEL = _OTHER_WEIGHTS + "another model or adapter: a begun reply cannot fail over to them"

log = logging.getLogger(__name__)


class Link:
    def __init__(
        self,
        broker: WorkerBroker,
        slots: list[SlotReport],
        metrics: WorkerMetrics,
        stall_seconds: float = STALL_SECONDS,
        on_fault: Callable[[], None] = lambda: None,
        draft_channel: RedisDraftChannel | None = None,
    ) -> None:
        """`on_fault` is called once a stalled or sick worker's requests have been handed over."""
        self.inbox = Inbox()
        self._outbox = Outbox(slots)
        self._draft_channel = draft_channel
        broker.takes_drafts = draft_channel is not None
        self._broker = broker
        self._metrics = metrics
        self._on_fault = on_fault
        self.find_fault: Callable[[], str | None] = lambda: None  # asked before each commit
        self._fault: str | None = None
        self._has_work = threading.Event()
        self._queue_may_have_jobs = threading.Event()
        self._must_resubscribe = threading.Event()
        self._closed = threading.Event()
        self._sender = threading.Thread(target=self._guard, args=[self._run_sender], daemon=True)
        self._listener = threading.Thread(
            target=self._guard, args=[self._run_listener], daemon=True
        )
        self.crash: Exception | None = None

        # Written by other threads, under the lock.
        self._lock = threading.Lock()
        self._leave_by = math.inf
        self._has_failed = False

        # Used only by the sender.
        self._ledger = Ledger()
        self._watchdog = Watchdog(stall_seconds, longest_tick=2 * broker.beat_seconds)
        self._reported = slots
        self._successor_beats = 0  # heartbeats in a row that found a worker to take over
        self._next_beat = self._next_metrics = 0.0
        self._metrics_text = ""

    def start(self) -> None:
        self._listener.start()
        self._sender.start()

    def report(
        self,
        events: list[tuple[str, Event]],
        slots: list[SlotReport],
        cache_summary: CacheSummary,
        *,
        wants_jobs: bool,
    ) -> None:
        if self._outbox.put(events, Status(slots, cache_summary, wants_jobs), time.monotonic()):
            self._has_work.set()

    def drain(self, seconds: float) -> None:
        """Stops taking new jobs, and leaves the fleet as soon as other workers can take its
        requests, or those have ended, or `seconds` have passed. Then the inbox closes."""
        with self._lock:
            self._leave_by = min(self._leave_by, time.monotonic() + seconds)
        self._has_work.set()

    def quit(self, cause: str) -> None:
        """Leaves the fleet at once, as a worker whose output cannot be trusted."""
        self._fault = self._fault or cause
        self.drain(0)

    def close(self, *, has_failed: bool = False) -> None:
        self._has_failed |= has_failed
        self.drain(0)
        self._sender.join()

    def _guard(self, run: Callable[[], None]) -> None:
        """Runs a thread's loop. A crash closes the inbox, which stops the whole worker."""
        try:
            run()
        except Exception as error:
            self.crash = error
            self.inbox.close()

    def _run_listener(self) -> None:
        while not self._closed.is_set():
            try:
                with self._broker.subscribe(
                    self._draft_channel.deliver if self._draft_channel else None
                ) as subscription:
                    self._must_resubscribe.clear()
                    while not (self._closed.is_set() or self._must_resubscribe.is_set()):
                        if message := subscription.get_message(timeout=_LISTEN_SECONDS):
                            self._on_message(message["type"], message["data"])
            except RedisError:
                # Nothing is lost meanwhile: each commit reads the cancel flags, and each
                # heartbeat is followed by a claim.
                self._closed.wait(_RETRY_SECONDS)

    def _on_message(self, kind: str, data: bytes) -> None:
        if kind == "message" and data:
            self.inbox.cancel([data.decode()])
        else:
            self._must_resubscribe.clear()
            self._queue_may_have_jobs.set()
            self._has_work.set()

    def _run_sender(self) -> None:
        try:
            self._exchange_until_done()
            if self._is_stalled():
                self.quit(f"a step has hung for {self._watchdog.waited:.0f} s")
            if fault := self._fault:
                log.error("%s: handing over all requests, and exiting", fault)
                self._broker.record_fault(fault)
            with suppress(RedisError):  # then the lease runs out, to the same effect
                if not fault:  # or else the next worker writes the unsent tokens again
                    self._flush()
                self._broker.retire(has_failed=self._has_failed or bool(fault))
            if fault:
                self._on_fault()
        finally:
            self._closed.set()
            self.inbox.close()
            if self._draft_channel:
                self._draft_channel.close()

    def _exchange_until_done(self) -> None:
        outage, delay = OutageLog(), 0.0
        while True:
            self._has_work.wait(min(delay, self._leave_by - time.monotonic()))
            self._has_work.clear()
            if self._is_done() or self._is_stalled():
                return
            try:
                delay = self._exchange()
            except RedisError as error:
                outage.failed(error)
                delay, self._next_beat = 0.0, 0.0
                time.sleep(min(_RETRY_SECONDS, self._broker.beat_seconds / 2))
                continue
            outage.succeeded()

    def _is_done(self) -> bool:
        is_relieved = self._successor_beats > 1 or not self._ledger.attempts
        return time.monotonic() >= self._leave_by or (self._broker.is_draining and is_relieved)

    def _is_stalled(self) -> bool:
        has_work = not self.inbox.is_idle
        return self._watchdog.is_stalled(time.monotonic(), self._outbox.loops, has_work=has_work)

    def _exchange(self) -> float:
        """Sends the heartbeat, commit and claim that are due. Returns the seconds until more is."""
        if self._leave_by < math.inf and not self._broker.is_draining:
            self._broker.is_draining, self._next_beat = True, 0.0
        if time.monotonic() >= self._next_beat:
            self._beat()
        if self._ledger.unconfirmed or not self._outbox.is_holding(time.monotonic()):
            self._flush()
        due_at = min(self._next_beat, self._outbox.due_at)
        if self._room() and self._queue_may_have_jobs.is_set():
            self._queue_may_have_jobs.clear()
            self.inbox.fill(self._claim)
            if self._room() and self._queue_may_have_jobs.is_set():
                due_at = min(due_at, time.monotonic() + BALANCING_SECONDS)
        if self._ledger.unconfirmed or self._is_done():
            return 0.0
        return due_at - time.monotonic()

    def _beat(self) -> None:
        now = time.monotonic()
        if now >= self._next_metrics:
            self._metrics_text = self._metrics.text()
            self._next_metrics = now + _METRICS_SECONDS - self._broker.beat_seconds
        beat = self._broker.heartbeat(self._reported, self._metrics_text)
        self._next_beat = now + self._broker.beat_seconds
        self._successor_beats = self._successor_beats + 1 if beat.has_successor else 0
        if self._successor_beats == 1:
            self._next_beat = min(self._next_beat, now + _SUCCESSOR_SECONDS)
        if beat.served_elsewhere >= _MAX_SERVED_ELSEWHERE:
            self.quit(f"it failed {beat.served_elsewhere} requests that other workers then served")
        for label, is_same_model in beat.other_weights.items():
            log.warning(_OTHER_QUANTIZATION if is_same_model else _OTHER_MODEL, label)
        if not beat.is_subscribed:
            self._must_resubscribe.set()
        self._queue_may_have_jobs.set()

    def _room(self) -> int:
        if self._fault or self._successor_beats or not self._outbox.status.wants_jobs:
            return 0
        return len(self._reported) - len(self._ledger.attempts)

    def _flush(self) -> None:
        events, (slots, self._broker.cache_summary, _) = self._outbox.take()
        # Asked after the events were taken, so none is sent that changed weights have computed.
        if fault := self.find_fault():
            self.quit(fault)
            return
        ledger = self._ledger
        for request_id, event in events:
            ledger.add(request_id, event)
        if not ledger.unconfirmed and slots == self._reported and self._broker.is_summary_sent:
            return
        # If this fails, the same entries go again under the same numbers.
        result = self._broker.commit(ledger.unconfirmed, ledger.attempts, slots)
        for seconds in result.cancel_seconds:
            self._metrics.cancel_latency.observe(seconds)
        ledger.confirm(result.behind)
        self._reported = slots
        self.inbox.cancel(ledger.attempts.keys() & result.to_cancel)

    def _claim(self) -> list[Job]:
        room = self._room()
        claim = self._broker.claim(room, self._ledger.attempts)
        if claim.ask_again or len(claim.jobs) == room:
            self._queue_may_have_jobs.set()
        jobs = []
        for request_id, claimed in claim.jobs.items():
            self._metrics.queue_wait.observe(claimed.queue_seconds)
            if claimed.failovers:
                self._metrics.failovers.inc()
            try:
                jobs.append(self._ledger.open(request_id, claimed))
            except ValueError as error:
                self._ledger.add(request_id, Failed("worker_error", f"Bad job: {error}"))
        return jobs
