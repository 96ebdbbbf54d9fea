"""Carries messages between a worker's decode loop and remote drafters, through Redis.

Sending never waits: a thread does it. Both ways, the oldest messages go when too many pile up.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import redis

from common.broker.publisher import Publisher
from common.broker.worker_side import WorkerBroker
from common.protocol.drafts import DrafterReport, WorkerMessage, pack, read_from_drafter
from worker.speculation.drafters.remote import Arrival

_MAX_WAITING = 256
_LARGEST_MESSAGE = 2**18


class RedisDraftChannel:
    def __init__(self, broker: WorkerBroker, on_garbled: Callable[[], None]) -> None:
        self.worker, self.card_id = broker.name, broker.card_id
        self._publisher = Publisher(broker.client)
        self._on_garbled = on_garbled
        self._outbox = deque[tuple[str, WorkerMessage]](maxlen=_MAX_WAITING)
        self._has_outgoing = threading.Event()
        self._is_closed = False
        self._arrived = threading.Condition()
        self._incoming = deque[Arrival](maxlen=_MAX_WAITING)
        self._reports: dict[str, Arrival] = {}  # only each drafter's latest
        threading.Thread(target=self._send, daemon=True).start()

    def send(self, drafter: str, message: WorkerMessage) -> None:
        self._outbox.append((drafter, message))
        self._has_outgoing.set()

    def receive(self, seconds: float) -> list[Arrival]:
        with self._arrived:
            if seconds > 0 and not self._incoming:
                self._arrived.wait(seconds)
            arrivals = [*self._reports.values(), *self._incoming]
            self._reports.clear()
            self._incoming.clear()
        return arrivals

    def deliver(self, data: bytes) -> None:
        """Takes a drafter's message from the link's listening thread."""
        message = read_from_drafter(data) if len(data) <= _LARGEST_MESSAGE else None
        if message is None:
            return self._on_garbled()
        arrival = Arrival(time.perf_counter(), message)
        with self._arrived:
            if isinstance(message, DrafterReport):
                self._reports.pop(message.name, None)
                self._reports[message.name] = arrival
                if len(self._reports) > _MAX_WAITING:
                    del self._reports[next(iter(self._reports))]
            else:
                self._incoming.append(arrival)
                self._arrived.notify()
        return None

    def close(self) -> None:
        self._is_closed = True
        self._has_outgoing.set()

    def _send(self) -> None:
        while not self._is_closed:
            self._has_outgoing.wait()
            self._has_outgoing.clear()
            while self._outbox:
                drafter, message = self._outbox.popleft()
                with suppress(redis.RedisError):
                    self._publisher.publish("to_drafter", drafter, pack(message))
        self._publisher.close()
