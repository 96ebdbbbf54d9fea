"""Opens connections to Redis with the options that Paceline depends on."""

import logging
import re
import threading
import time
from types import ModuleType
from typing import Any, cast
from urllib.parse import urlsplit

import redis
import redis.asyncio
from redis.connection import parse_url
from redis.exceptions import NoPermissionError

from common.broker import scripts
from common.broker.refusals import PERMISSIONS, UNSUPPORTED, explain, refusal_of
from common.errors import SetupError
from common.protocol.messages import encode

TIMEOUT_SECONDS = 5.0
OLDEST_SERVER = "6.2"
_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT_SECONDS = 1.0  # then the next Sentinel is tried
_RETRY_SECONDS = 1.0

# Clients come from a pool, which never retries: only the caller knows what is safe to run twice.
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": TIMEOUT_SECONDS,
    "socket_connect_timeout": TIMEOUT_SECONDS,
}
_TCP_OPTIONS = _OPTIONS | {"socket_keepalive": True}

log = logging.getLogger(__name__)


class Unreachable(SetupError):
    """Redis does not answer, but may later."""


def connect(url: str) -> redis.Redis:
    """Returns a client once its server has replied. Raises SetupError otherwise."""
    client = _client(url)
    _check(client, url)
    return client


def connect_for_serving(url: str) -> redis.Redis:
    """Returns a client even if Redis is not up yet, since processes may start in any order.
    Raises SetupError for a mistake that shows at once, such as a wrong password or ACL."""
    client = _client(url)
    try:
        _check_for_serving(client, url)
    except Unreachable as error:
        log.warning("%s; will keep trying", str(error).rstrip("."))
        threading.Thread(target=_check_once_up, args=(client, url), daemon=True).start()
    return client


def connect_async(url: str) -> redis.asyncio.Redis:
    return cast(redis.asyncio.Redis, _open(redis.asyncio, url))


def is_new_enough(version: str) -> bool:
    found, oldest = ([int(n) for n in text.split(".")[:2]] for text in (version, OLDEST_SERVER))
    return found >= oldest


def _open(library: ModuleType, url: str) -> object:
    """Makes a client with `redis` or `redis.asyncio`. Besides redis-py's own URLs, it takes
    redis[s]+sentinel://[USER:PASSWORD@]HOST[:PORT],.../SERVICE[/DB][?OPTIONS]."""
    if not re.match(r"rediss?\+sentinel:", url, re.IGNORECASE):
        options = _OPTIONS if url.startswith("unix:") else _TCP_OPTIONS
        return library.Redis.from_url(url, **options)
    match = re.fullmatch(r"(\w+)\+\w+://([^/]*@)?([^/@]+)/([^/?]+)(.*)", url)
    if not match:
        raise ValueError("a Sentinel's has the form redis+sentinel://HOST:PORT,HOST:PORT/SERVICE")
    scheme, user, hosts, service, rest = match.groups("")
    server = _TCP_OPTIONS | parse_url(f"{scheme}://{user}{rest}")  # type: ignore[no-untyped-call]
    if server.pop("connection_class", None):
        server["ssl"] = True
    options = {name: value for name, value in server.items() if name.startswith("ssl")} | {
        "protocol": 2,
        "username": server.pop("sentinel_username", None),
        "password": server.pop("sentinel_password", None),
        "socket_timeout": _SENTINEL_TIMEOUT_SECONDS,
        "socket_connect_timeout": _SENTINEL_TIMEOUT_SECONDS,
    }
    addresses = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    pairs = [(each.hostname or "localhost", each.port or _SENTINEL_PORT) for each in addresses]
    return library.Sentinel(pairs, sentinel_kwargs=options).master_for(service, **server)


def _client(url: str) -> redis.Redis:
    try:
        return cast(redis.Redis, _open(redis, url))
    except (ValueError, TypeError) as error:
        # The error's text may quote a part of a password that was not percent-encoded.
        cause = "percent-encode its password, or use --redis-password" if "@" in url else error
        raise SetupError(f"--redis-url is not a Redis URL: {cause}") from None


def _check(client: redis.Redis, url: str) -> dict[str, Any]:
    try:
        info: dict[str, Any] = client.info()
    except NoPermissionError as error:
        raise _cannot_use(url, explain(error)) from None
    except (redis.RedisError, TypeError) as error:
        # redis-py also reports a refused password or certificate as a connection error.
        # A Sentinel's error names its causes in its text, beside a dump of each client.
        cause = re.sub(r"<redis\..*?> - ", "", str(error))
        is_refusal = re.search(
            "AuthenticationError|CERTIFICATE_", f"{type(error).__name__} {cause}"
        )
        is_down = isinstance(error, redis.ConnectionError | redis.TimeoutError) and not is_refusal
        kind = Unreachable if is_down else SetupError
        raise kind(f"cannot reach Redis at {_without_secrets(url)}: {cause}") from None
    if not is_new_enough(version := str(info["redis_version"])):
        raise SetupError(
            f"Redis at {_without_secrets(url)} is {version}; Paceline needs {OLDEST_SERVER}"
        )
    return info


def _check_for_serving(client: redis.Redis, url: str) -> None:
    """Raises SetupError if the server could never serve. A state that may pass gets a warning."""
    info = _check(client, url)
    _warn_of_eviction(info)
    if info.get("cluster_enabled"):
        raise _cannot_use(url, UNSUPPORTED.message)
    check = client.register_script(scripts.source("check"))
    try:
        check(args=[encode({"commands": scripts.data_commands()})])
    except redis.RedisError as error:
        if refusal_of(error) in (PERMISSIONS, UNSUPPORTED):
            raise _cannot_use(url, explain(error)) from None
        log.warning("%s", explain(error))


def _cannot_use(url: str, cause: str) -> SetupError:
    return SetupError(f"cannot use {_without_secrets(url)}: {cause}")


def _check_once_up(client: redis.Redis, url: str) -> None:
    while True:
        time.sleep(_RETRY_SECONDS)
        try:
            return _check_for_serving(client, url)
        except Unreachable:
            continue
        except SetupError as error:
            return log.error("%s", error)


def _warn_of_eviction(info: dict[str, Any]) -> None:
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        log.warning(
            "Redis has maxmemory-policy %s, and may evict open requests: set it to noeviction",
            policy,
        )


def _without_secrets(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if "?" in rest.rpartition("@")[0]:  # the ? or the @ may be a part of a secret
        return f"{scheme}://..."
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
