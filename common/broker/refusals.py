"""Tells a Redis that refuses a call from one that cannot be reached, and names the cause."""

import logging
import re
from typing import NamedTuple

from redis import AuthenticationError, RedisError, ResponseError

log = logging.getLogger(__name__)


class Refusal(NamedTuple):
    cause: str  # a metric's label
    message: str  # for anyone to read, so it quotes nothing of Redis's reply
    pattern: str  # in the error's class or text. Redis 6.2 wraps a script's errors in its own


MEMORY = Refusal(
    "memory",
    "Redis has reached its maxmemory, so it takes no new request.",
    r"OutOfMemoryError|OOM command",
)
PERMISSIONS = Refusal(
    "permissions",
    "Redis refuses Paceline's password, or its ACL denies a command, key or channel.",
    r"NoPermissionError|AuthenticationError|ACL failure|The user executing the script can't",
)
UNSUPPORTED = Refusal(
    "unsupported",
    "Redis is a cluster, or wants scripts to declare their keys. Paceline needs a single server.",
    r"(?i:cluster|non local key|same slot|slot not served)"
    r"|MovedError|undeclared key|without any input keys",
)
REFUSALS = (
    MEMORY,
    PERMISSIONS,
    Refusal(
        "replica",
        "Redis is a read-only replica, and Paceline needs the primary.",
        r"ReadOnlyError|READONLY|MasterDownError",
    ),
    Refusal(
        "persistence",
        "Redis takes no writes, since it cannot save to its disk or has too few replicas.",
        r"MISCONF|NOREPLICAS",
    ),
    UNSUPPORTED,
)


def refusal_of(error: RedisError) -> Refusal | None:
    """Returns None for an error that may pass by itself, such as a lost connection."""
    is_reply = isinstance(error, ResponseError | AuthenticationError)
    text = f"{type(error).__name__} {error}" if is_reply else ""
    return next((each for each in REFUSALS if re.search(each.pattern, text)), None)


def explain(error: RedisError) -> str:
    """Returns the cause of an error and Redis's own words, for a log."""
    refusal = refusal_of(error)
    return f"{refusal.message} It said: {error}" if refusal else f"Redis failed: {error}"


class OutageLog:
    """Logs once when Redis fails, when the cause changes, and when Redis works again."""

    def __init__(self) -> None:
        self._is_failing = False
        self._refusal: Refusal | None = None

    def failed(self, error: RedisError) -> None:
        refusal = refusal_of(error)
        if refusal and refusal != self._refusal:
            log.warning("%s", explain(error))
        elif not self._is_failing or refusal != self._refusal:
            log.warning("lost Redis, and will keep trying: %s", error)
        self._is_failing, self._refusal = True, refusal

    def succeeded(self) -> None:
        if self._is_failing:
            log.info("Redis is back")
        self._is_failing, self._refusal = False, None
