"""A draft server as a process. One thread receives, drafts and sends; another sends heartbeats."""

import logging
import signal
import threading
from contextlib import suppress

import redis
from msgspec.structs import replace
from redis.client import PubSub

from common.broker.drafter_side import DrafterBroker, Roster
from common.broker.publisher import Publisher
from common.broker.refusals import OutageLog
from common.model_file.gguf_header import GgufHeader
from common.protocol import drafts as wire
from worker.draft_server.compatibility import Compatibility
from worker.draft_server.engine import DraftEngine
from worker.signals import stop_signals

_LISTEN_SECONDS = 0.25
_RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)


class DraftServer:
    def __init__(self, engine: DraftEngine, header: GgufHeader, client: redis.Redis) -> None:
        self._engine = engine
        self._broker = DrafterBroker(client, engine.name)
        self._publisher = Publisher(client)
        self._models = Compatibility(header, self._broker.card)
        self._outage = OutageLog()
        self._stopped = threading.Event()
        self._crash: Exception | None = None
        self._redis_seconds = 0.0
        # Each is replaced whole by one thread, and read by the other, so they need no lock.
        self._status: tuple[float, wire.DrafterReport] | None = None  # as of the loop's last turn
        self._roster: tuple[float, Roster] | None = None  # with the time it was asked for

    def stop(self) -> None:
        self._stopped.set()

    def run(self) -> None:
        beats = threading.Thread(target=self._keep_beating, daemon=True)
        beats.start()
        try:
            while not self._stopped.is_set():
                try:
                    with self._broker.subscribe() as subscription:
                        self._serve(subscription, self._engine.pool.clock())
                except redis.RedisError as error:
                    self._outage.failed(error)
                    self._status = None
                    self._stopped.wait(_RETRY_SECONDS)
                self._engine.keep_only((), float("inf"))
        finally:
            self.stop()
            beats.join(wire.BEAT_SECONDS)
            self._publisher.close()
        if self._crash:
            raise self._crash

    def _serve(self, subscription: PubSub, subscribed_at: float) -> None:
        """Runs until it is stopped, or Redis no longer has its subscription."""
        engine, is_busy, seen = self._engine, False, None
        while not self._stopped.is_set():
            timeout = 0.0 if is_busy else _LISTEN_SECONDS
            while message := subscription.get_message(timeout=timeout):
                timeout = 0.0
                if message["type"] == "message" and (
                    parsed := wire.read_from_worker(message["data"])
                ):
                    engine.receive(parsed)
                    self._send()  # what a worker waits for may be at hand
            if (latest := self._roster) and latest is not seen:
                seen = asked_at, roster = latest
                engine.keep_only(roster.workers, asked_at)
                if not roster.is_subscribed and asked_at > subscribed_at + wire.BEAT_SECONDS:
                    return
            self._status = engine.pool.clock(), engine.report([], {}, self._redis_seconds)
            is_busy = engine.step()
            self._send()

    def _send(self) -> None:
        for worker, message in self._engine.take_messages():
            self._publisher.publish("to_worker", worker, wire.pack(message))

    def _keep_beating(self) -> None:
        try:
            self._beat()
        except Exception as error:  # with no heartbeat, no worker would use this process
            self._crash = error
            self.stop()

    def _beat(self) -> None:
        """Sends heartbeats only while the loop turns, so that a hung server counts as gone."""
        report, delay = None, 0.0
        while not self._stopped.wait(delay):
            status, now, delay = self._status, self._engine.pool.clock(), _RETRY_SECONDS
            if not status or now - status[0] > wire.LEASE_SECONDS:
                continue
            report = replace(status[1], serves=self._models.serves, unused=self._models.unused)
            try:
                self._roster = now, (roster := self._broker.beat(report))
                self._redis_seconds = min(self._engine.pool.clock() - now, wire.LEASE_SECONDS)
                delay = 0.0 if self._models.update(roster.cards) else wire.BEAT_SECONDS
                self._outage.succeeded()
            except redis.RedisError as error:
                self._outage.failed(error)
        if report:
            with suppress(redis.RedisError):
                self._broker.beat(replace(report, serves=[]), lease=0)


def run_draft_server(server: DraftServer) -> None:
    def stop(number: int, _frame: object) -> None:
        log.info("got %s: stopping", signal.Signals(number).name)
        server.stop()

    for number in stop_signals():
        signal.signal(number, stop)
    server.run()
