"""A worker as a process: its decode loop, and how signals end it."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import redis

from common.broker.worker_side import WorkerBroker
from common.errors import DamagedModelError
from common.host.naming import new_name
from common.protocol.card import ModelCard
from common.protocol.defaults import STALL_SECONDS
from common.protocol.messages import Declined
from worker.config import Timeouts
from worker.embedding.engine import EmbeddingEngine, EmbeddingParts
from worker.engine.assembly import build_engine
from worker.engine.engine import Engine, EngineParts
from worker.link.draft_channel import RedisDraftChannel
from worker.link.link import Link
from worker.model_files import ModelFiles
from worker.signals import stop_signals

# The longest that the link's threads can keep the decode loop waiting for the GIL. Python's own
# 5 ms is a whole pass on a GPU.
_SWITCH_SECONDS = 0.0002

log = logging.getLogger(__name__)


class Worker:
    """An engine, its link to Redis, and the decode loop that joins them."""

    def __init__(
        self,
        parts: EngineParts | EmbeddingParts,
        broker: WorkerBroker,
        stall_seconds: float = STALL_SECONDS,
        on_fault: Callable[[], None] = lambda: None,
    ) -> None:
        metrics, channel = parts.metrics, None
        self.engine: Engine | EmbeddingEngine
        if isinstance(parts, EmbeddingParts):
            self.engine = EmbeddingEngine(parts)
        else:
            if parts.drafting:
                channel = RedisDraftChannel(broker, metrics.remote_garbled.inc)
            self.engine = build_engine(parts, channel)
        self.link = Link(broker, self.engine.report(), metrics, stall_seconds, on_fault, channel)

    def serve(self) -> None:
        """Runs the decode loop until the link's inbox is closed."""
        engine, link = self.engine, self.link
        self._report()
        link.start()
        try:
            while not link.inbox.is_closed:
                jobs, cancels = link.inbox.take(wait=engine.is_idle)
                for job in jobs:
                    engine.admit(job)
                for request_id in cancels:
                    engine.cancel(request_id)
                # After a job or a cancel, it reports first, so a freed slot shows at once.
                if not (jobs or cancels or engine.is_idle):
                    engine.step()
                self._report()
        except DamagedModelError as error:
            link.quit(link.find_fault() or str(error))
        except BaseException:
            link.close(has_failed=True)
            raise
        link.close()
        if link.crash:
            raise link.crash

    def _report(self) -> None:
        engine = self.engine
        events, wants_jobs = engine.take_events(), not engine.is_short_of_cells
        for request_id, event in events:
            if isinstance(event, Declined):
                log.warning("declined request %s: %s", request_id, event.message)
        self.link.report(events, engine.report(), engine.cache_summary(), wants_jobs=wants_jobs)


def run_worker(
    parts: EngineParts | EmbeddingParts,
    card: ModelCard,
    client: redis.Redis,
    timeouts: Timeouts,
    files: ModelFiles | None = None,
    watch_devices: Callable[[Callable[[str], None]], None] = lambda on_loss: None,
) -> None:
    """Serves until a signal drains the worker, or until it hangs, loses a device or finds its
    model damaged."""
    broker = WorkerBroker(
        client, new_name(), card, timeouts.lease, files.weights if files else None
    )
    if files:
        parts = replace(parts, check_embeddings=files.check_embeddings)
    # A thread that hangs in native code can be stopped only by ending the process.
    worker = Worker(parts, broker, timeouts.stall, on_fault=lambda: os._exit(1))
    if files:
        worker.link.find_fault = files.change
    _leave_on_signals(worker.link, timeouts.drain)
    watch_devices(partial(_leave_at_once, worker.link))
    log.info("%s serves %s in %d slots", broker.name, card.name, parts.slot_count)
    tune_interpreter()
    try:
        worker.serve()
    except Exception as error:
        broker.record_fault(f"it crashed with {type(error).__name__}")
        raise


def tune_interpreter() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # a full collection would walk all that start-up made, in the middle of a step


def _leave_at_once(link: Link, cause: str) -> None:
    """Returns only when the requests have been handed over."""
    link.quit(cause)
    link.close()


def _leave_on_signals(link: Link, seconds: float) -> None:
    """Gives running requests `seconds` after SIGTERM or SIGHUP, and none after SIGINT or a second
    signal. SIGHUP is never the second, since a closing terminal may send it twice."""
    # Python runs a handler only after the pass under way, but writes to this pipe at once.
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # A pass gets SIGBUS if its mapped file is truncated. With a handler it retries without end,
    # which lets the link say why and hand the requests over before it ends the process.
    for number in (*stop_signals(), signal.SIGBUS):
        signal.signal(number, lambda *_: None)

    def listen() -> None:
        is_first = True
        while (number := os.read(signals, 1)[0]) != signal.SIGBUS:
            name = signal.Signals(number).name
            if number == signal.SIGHUP or (is_first and number == signal.SIGTERM):
                log.info("got %s: draining, for at most %g s", name, seconds)
                link.drain(seconds)
            else:
                log.info("got %s: stopping", name)
                link.drain(0)
            is_first = False
        link.quit(link.find_fault() or "its memory or a mapped file cannot be read (SIGBUS)")

    threading.Thread(target=listen, daemon=True).start()
