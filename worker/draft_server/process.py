"""A drafter as a process. One thread hears, drafts and answers; another beats."""

import logging
import signal
import threading
from contextlib import suppress

import redis
from msgspec.structs import replace
from redis.client import PubSub

from common.broker.drafter_side import DrafterBroker, Roster
from common.broker.publisher import Publisher
from common.model_file.gguf_header import GgufHeader
from common.protocol.drafts import (
    BEAT_SECONDS,
    LEASE_SECONDS,
    DrafterReport,
    pack,
    read_from_worker,
)
from worker.draft_server.engine import DraftEngine
from worker.draft_server.fit import Fit

_LISTEN_SECONDS = 0.25
_RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)


class Drafter:
    def __init__(self, engine: DraftEngine, header: GgufHeader, client: redis.Redis) -> None:
        self._engine = engine
        self._broker = DrafterBroker(client, engine.name)
        self._publisher = Publisher(client)
        self._fit = Fit(header, self._broker.card)
        self._stopped = threading.Event()
        self._crash: Exception | None = None
        self._redis_seconds = 0.0
        # Each is replaced whole by one thread, and read by the other.
        self._standing: tuple[float, DrafterReport] | None = None  # when the loop last went round
        self._roster: tuple[float, Roster] | None = None  # when it was asked for

    def stop(self) -> None:
        self._stopped.set()

    def run(self) -> None:
        beats = threading.Thread(target=self._keep_beating, daemon=True)
        beats.start()
        is_down = False
        try:
            while not self._stopped.is_set():
                try:
                    with self._broker.subscribe() as subscription:
                        if is_down:
                            log.info("Redis is back")
                        is_down = False
                        self._serve(subscription, self._engine.pool.clock())
                except redis.RedisError as error:
                    if not is_down:
                        log.warning("lost Redis, and will keep trying: %s", error)
                    is_down, self._standing = True, None
                    self._stopped.wait(_RETRY_SECONDS)
                self._engine.keep_only((), float("inf"))
        finally:
            self.stop()
            beats.join(BEAT_SECONDS)
            self._publisher.close()
        if self._crash:
            raise self._crash

    def _serve(self, subscription: PubSub, subscribed_at: float) -> None:
        """Until it is stopped, or Redis no longer has its subscription."""
        engine, is_busy, seen = self._engine, False, None
        while not self._stopped.is_set():
            patience = 0.0 if is_busy else _LISTEN_SECONDS
            while message := subscription.get_message(timeout=patience):
                patience = 0.0
                if message["type"] == "message" and (letter := read_from_worker(message["data"])):
                    engine.read(letter)
                    self._answer()  # what a worker waits for may be at hand
            if (sighting := self._roster) and sighting is not seen:
                seen = asked_at, roster = sighting
                engine.keep_only(roster.workers, asked_at)
                if not roster.is_subscribed and asked_at > subscribed_at + BEAT_SECONDS:
                    return
            self._standing = engine.pool.clock(), engine.report([], {}, self._redis_seconds)
            is_busy = engine.step()
            self._answer()

    def _answer(self) -> None:
        for worker, answer in self._engine.take_answers():
            self._publisher.publish("answers", worker, pack(answer))

    def _keep_beating(self) -> None:
        try:
            self._beat()
        except Exception as error:  # it must not live on unheard
            self._crash = error
            self.stop()

    def _beat(self) -> None:
        """Only while the loop goes round, so that a drafter that hangs is seen to be gone."""
        report, delay, has_failed = None, 0.0, False
        while not self._stopped.wait(delay):
            standing, now, delay = self._standing, self._engine.pool.clock(), _RETRY_SECONDS
            if not standing or now - standing[0] > LEASE_SECONDS:
                continue
            report = replace(standing[1], serves=self._fit.serves, unused=self._fit.unused)
            try:
                self._roster = now, (roster := self._broker.beat(report))
                self._redis_seconds = min(self._engine.pool.clock() - now, LEASE_SECONDS)
                delay, has_failed = 0.0 if self._fit.update(roster.cards) else BEAT_SECONDS, False
            except redis.RedisError as error:
                if not has_failed:
                    log.warning("cannot tell the workers that it is here: %s", error)
                has_failed = True
        if report:
            with suppress(redis.RedisError):
                self._broker.beat(replace(report, serves=[]), lease=0)


def run_drafter(drafter: Drafter) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: drafter.stop())
    drafter.run()
