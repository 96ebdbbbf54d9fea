"""Opens connections to Redis with the options that Paceline depends on."""

from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio

from common.errors import SetupError

TIMEOUT_SECONDS = 5.0
OLDEST_SERVER = "6.2"
_ASYNC_CONNECTIONS = 32

# Clients come from `from_url`, which never retries: a blind retry can run a command twice.
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": TIMEOUT_SECONDS,
    "socket_connect_timeout": TIMEOUT_SECONDS,
}


def connect(url: str) -> redis.Redis:
    """A client whose server has answered."""
    try:
        client = redis.Redis.from_url(url, **_OPTIONS)
    except (ValueError, TypeError) as error:
        raise SetupError(f"--redis-url is not a Redis URL: {error}") from None
    try:
        version = str(client.info("server")["redis_version"])
    except (redis.RedisError, TypeError) as error:
        raise SetupError(f"cannot reach Redis at {_without_secrets(url)}: {error}") from None
    if not is_new_enough(version):
        raise SetupError(
            f"Redis at {_without_secrets(url)} is {version}; Paceline needs {OLDEST_SERVER}"
        )
    return client


def is_new_enough(version: str) -> bool:
    found, oldest = ([int(n) for n in text.split(".")[:2]] for text in (version, OLDEST_SERVER))
    return found >= oldest


def connect_async(url: str) -> redis.asyncio.Redis:
    # This pool makes a burst of requests wait for a connection, where the default one raises.
    pool = redis.asyncio.BlockingConnectionPool.from_url(
        url, max_connections=_ASYNC_CONNECTIONS, timeout=TIMEOUT_SECONDS, **_OPTIONS
    )
    return redis.asyncio.Redis.from_pool(pool)


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
