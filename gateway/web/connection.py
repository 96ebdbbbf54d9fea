"""Adds to uvicorn's HTTP connection the deadlines and bounds that it lacks.

Headers have `read_timeout` seconds in all. A body starts with as long, and earns a second for each
KiB, but can never save up more than that. No deadline runs while it is the gateway's turn.
"""

import asyncio
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from common.protocol.messages import encode

_SLOWEST_BYTES_PER_SECOND = 1024
_LARGEST_HEAD = 64 * 2**10
_MAX_PIPELINED = 64  # requests that wait behind another on one connection


def connection_class(seconds: float) -> type[asyncio.Protocol]:
    """Returns the class for uvicorn's `http` option, with this read timeout."""
    return type("Connection", (_Connection,), {"read_timeout": seconds})


class _Connection(HttpToolsProtocol):
    read_timeout: ClassVar[float]
    _read_by: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = 0  # received since the last headers or piece of a body
        self._restart_clock()
        self._timer = self.loop.call_at(self._read_by, self._check_clock)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _LARGEST_HEAD:
            message = f"The headers are over {_LARGEST_HEAD >> 10} KiB."
            self._refuse(431, "headers_too_large", message)
        elif len(self.pipeline) > _MAX_PIPELINED:
            self.transport.close()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._restart_clock()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._head_bytes = 0
        self._restart_clock()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0
        earned = self._read_by + len(body) / _SLOWEST_BYTES_PER_SECOND
        self._read_by = min(earned, self.loop.time() + self.read_timeout)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._read_by = self.loop.time() + self.read_timeout

    def _check_clock(self) -> None:
        cycle = self.cycle
        is_answering = cycle and not cycle.response_complete and not cycle.more_body
        # An idle connection has uvicorn's own keep-alive deadline.
        if is_answering or self.flow.read_paused or self.timeout_keep_alive_task:
            self._restart_clock()
        if self.loop.time() < self._read_by:
            self._timer = self.loop.call_at(self._read_by, self._check_clock)
        else:
            message = (
                f"The request did not arrive in time: its headers may take {self.read_timeout:g} s "
                "(--read-timeout), and its body may fall that far behind 1 KiB a second."
            )
            self._refuse(408, "request_timeout", message)

    def _refuse(self, status: int, code: str, message: str) -> None:
        """Closes the connection, with an error if a request has begun and has no answer yet."""
        cycle = self.cycle
        is_answered = cycle and cycle.response_started
        is_next = is_answered and cycle.response_complete and cycle.scope is not self.scope
        if self.scope and (is_next or not is_answered) and not self.transport.is_closing():
            error = {"message": message, "type": "invalid_request_error", "param": None}
            body = encode({"error": error | {"code": code}})
            head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d"
            self.transport.write(b"%b%b\r\n\r\n%b" % (STATUS_LINE[status], head % len(body), body))
        self.transport.close()
