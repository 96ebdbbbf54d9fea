"""Publishes without waiting for Redis's reply, which would cost a round trip for each message."""

import time
from collections import deque
from typing import Any

import redis

from common.broker import scripts
from common.broker.connection import TIMEOUT_SECONDS


class Publisher:
    """Publishes messages that may be lost. It is not thread-safe."""

    def __init__(self, client: redis.Redis) -> None:
        self._pool = client.connection_pool
        self._connection: Any = None
        self._unanswered = deque[float]()  # the send times of those with no reply yet

    def publish(self, kind: str, name: str, message: bytes) -> None:
        now = time.monotonic()
        try:
            self._read_replies(now)
        except redis.RedisError:
            self.close()
        try:
            self._connection = self._connection or self._pool.get_connection()
            self._connection.send_command("PUBLISH", scripts.key(kind, name), message)
            self._unanswered.append(now)
        except redis.RedisError:
            self.close()
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        self._unanswered.clear()
        if connection:
            connection.disconnect()
            self._pool.release(connection)

    def _read_replies(self, now: float) -> None:
        while self._connection and self._connection.can_read(0):
            self._connection.read_response()
            self._unanswered.popleft()
        if self._unanswered and now - self._unanswered[0] > TIMEOUT_SECONDS:
            raise redis.TimeoutError("Redis does not answer")
