"""Runs the gateway under uvicorn, and drains it on a signal."""

import gc
import ipaddress
import logging
import math
import resource
import signal
import socket
import time
from contextlib import suppress
from types import FrameType

import uvicorn
import uvloop
from sse_starlette.sse import AppStatus

from common.broker.connection import TIMEOUT_SECONDS, connect_for_serving
from common.errors import SetupError
from gateway.app import create_app
from gateway.config import GatewayConfig
from gateway.generation.service import Service
from gateway.web.connection import connection_class

_BACKLOG = 2048
_SHUTDOWN_SECONDS = TIMEOUT_SECONDS + 1  # so that a call to a stalled Redis can end by itself
# The kernel drops a client that has taken no data for this long, which is then a disconnect.
_STALLED_CLIENT_SECONDS = 120
_MAX_FILES = 2**16
_YOUNG_OBJECTS = 20_000  # allocations between garbage collections

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, service: Service, *, is_loopback: bool) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(service, is_loopback=is_loopback),
                http=connection_class(service.config.limits.read_timeout),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                backlog=_BACKLOG,
                timeout_graceful_shutdown=round(_SHUTDOWN_SECONDS),
            )
        )
        self._drain, self._drain_seconds = service.drain, service.config.limits.drain
        self._exit_by = math.inf
        AppStatus.enable_automatic_graceful_drain = False  # or it would cut our streams on exit

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begins the drain. SIGINT, or a second signal, gives open replies no time to finish."""
        is_graceful = sig == signal.SIGTERM and not self._drain.has_begun
        self._exit_by = time.monotonic() + (self._drain_seconds if is_graceful else 0)
        self._drain.has_begun = True
        if is_graceful and self._drain.open_replies:
            log.info("draining, for at most %g s", self._drain_seconds)

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to exit. Until then the port stays open, for Stop and health checks."""
        is_drained = self._drain.has_begun and not self._drain.open_replies
        return await super().on_tick(counter) or is_drained or time.monotonic() >= self._exit_by

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._drain.end()
        await super().shutdown(sockets)


def bind(host: str, port: int) -> socket.socket:
    """Takes the port. Connections are refused until a gateway listens on it."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(f"{host}:{port}", error) from None
    return listener


def url_of(listener: socket.socket) -> str:
    """A URL at which this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_gateway(config: GatewayConfig, listener: socket.socket) -> None:
    connect_for_serving(config.redis_url).close()
    service = Service(config)
    _tune_for_many_streams(listener)
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _cannot_listen(url_of(listener), error) from None
    warn_if_exposed(listener, has_keys=service.keys.is_required)
    server = _Server(service, is_loopback=_is_loopback(listener))
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn takes these only once its loop runs
        signal.signal(number, server.handle_exit)
    log.info("listening on %s", url_of(listener))
    uvloop.run(_serve(server, service, listener))


def warn_if_exposed(listener: socket.socket, *, has_keys: bool) -> None:
    if not (has_keys or _is_loopback(listener)):
        log.warning("anyone who reaches this port can use the models: see --api-key and --keys")


def _is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _tune_for_many_streams(listener: socket.socket) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_FILES)
    with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it
        milliseconds = 1000 * _STALLED_CLIENT_SECONDS
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    gc.freeze()  # a full collection stalls every stream, so it skips start-up's objects
    gc.set_threshold(_YOUNG_OBJECTS)


async def _serve(server: _Server, service: Service, listener: socket.socket) -> None:
    async with service.running():
        await server.serve([listener])


def _cannot_listen(where: str, error: Exception) -> SetupError:
    reason = getattr(error, "strerror", None) or error
    return SetupError(f"cannot listen on {where}: {reason}; choose another --host or --port")
