"""Runs the gateway under uvicorn."""

import logging
import socket

import uvicorn
import uvloop
from sse_starlette.sse import AppStatus

from common.broker.connection import connect
from common.errors import SetupError
from gateway.app import create_app
from gateway.config import GatewayConfig
from gateway.service import Service

_BACKLOG = 2048
_SHUTDOWN_SECONDS = 3

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(service),
                http="httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                backlog=_BACKLOG,
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )
        )
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.shut_down()
        await super().shutdown(sockets)


def bind(host: str, port: int) -> socket.socket:
    """Takes the port. Connections are refused until a gateway listens on it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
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
    connect(config.redis_url).close()
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _cannot_listen(url_of(listener), error) from None
    # Left to itself, sse-starlette would end streams at shutdown as if they were complete.
    AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]
    log.info("listening on %s", url_of(listener))
    uvloop.run(_serve(config, listener))


async def _serve(config: GatewayConfig, listener: socket.socket) -> None:
    service = Service(config)
    async with service.running():
        await _Server(service).serve([listener])


def _cannot_listen(where: str, error: Exception) -> SetupError:
    reason = getattr(error, "strerror", None) or error
    return SetupError(f"cannot listen on {where}: {reason}; choose another --host or --port")
