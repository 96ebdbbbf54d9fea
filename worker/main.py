"""A worker as a process: it serves until a signal drains it, or until its decode loop hangs."""

import gc
import logging
import os
import signal
import sys
import threading

import redis

from common.broker.worker_side import WorkerBroker
from common.host.naming import new_name
from common.protocol.card import ModelCard
from worker.config import Patience
from worker.engine.engine import Engine
from worker.link.link import Link
from worker.loop import serve

# The longest that the link's threads can keep the decode loop waiting for the GIL. Python's own
# 5 ms is a whole pass on a GPU.
_SWITCH_SECONDS = 0.0002

log = logging.getLogger(__name__)


def run_worker(engine: Engine, card: ModelCard, client: redis.Redis, patience: Patience) -> None:
    broker = WorkerBroker(client, new_name(), card, patience.lease)
    slots = engine.report()
    # A thread that hangs in native code lets nothing but the end of the process stop it.
    link = Link(broker, slots, engine.metrics, patience.stall, on_stall=lambda: os._exit(1))
    _drain_on_signals(link, patience.drain)
    log.info("%s serves %s in %d slots", broker.name, card.name, len(slots))
    tune_interpreter()
    serve(engine, link)


def tune_interpreter() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # a full collection would walk all that start-up made, in the middle of a step


def _drain_on_signals(link: Link, seconds: float) -> None:
    """Python runs a handler only when the pass under way has ended, but writes to this pipe at
    once. SIGINT, or a second signal, leaves no time to finish."""
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)

    def listen() -> None:
        if os.read(signals, 1)[0] == signal.SIGTERM:
            link.drain(seconds)
            log.info("draining, for at most %g s", seconds)
            os.read(signals, 1)
        link.drain(0)

    threading.Thread(target=listen, daemon=True).start()
