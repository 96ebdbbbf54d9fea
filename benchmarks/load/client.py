"""A streaming client on bare sockets. An HTTP library would cost more than the gateway does."""

import asyncio
import json
import re
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any, cast
from urllib.parse import urlsplit

_STAMP = re.compile(rb"@([0-9.]+)@")


class Stream(asyncio.Protocol):
    def __init__(self, tokens: int) -> None:
        self.sent_at = 0.0
        self.arrivals: list[float] = []
        self.delays: list[float] = []  # from the worker's writing of each token
        self._tokens = tokens
        self._pending = self._latest = b""
        self._closed = asyncio.Event()

    @property
    def has_begun(self) -> bool:
        return bool(self.arrivals) or self._closed.is_set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        whole, _, self._pending = (self._pending + data).rpartition(b"\n")
        for stamp in _STAMP.findall(whole):
            self.arrivals.append(now)
            self.delays.append(now - float(stamp))
        self._latest = self._latest[-300:] + data[-300:]

    def connection_lost(self, error: Exception | None) -> None:
        self._closed.set()

    async def finish(self) -> "Stream":
        self.transport.resume_reading()
        await self._closed.wait()
        if len(self.arrivals) != self._tokens or b"[DONE]" not in self._latest:
            ending = (self._latest + self._pending).decode(errors="replace")
            raise SystemExit(f"a reply has {len(self.arrivals)} of {self._tokens} tokens: {ending}")
        return self


async def open_stream(
    url: str, model: str, tokens: int, *, padding: int = 0, is_read: bool = True
) -> Stream:
    address, stream = urlsplit(url), Stream(tokens)
    messages = [{"role": "user", "content": "Tell me a story about a fox and a lighthouse."}]
    fields: dict[str, Any] = {"model": model, "messages": messages, "stream": True}
    body = json.dumps(fields | {"max_tokens": tokens, "seed": padding}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(lambda: stream, "127.0.0.1", address.port or 80)
    if not is_read:
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        transport.pause_reading()
    stream.sent_at = time.monotonic()
    transport.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    return stream


async def time_get(url: str, path: str) -> float:
    """Returns the seconds to the response's first byte."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    start = time.monotonic()
    writer.write(f"GET {path} HTTP/1.1\r\nHost: {address.netloc}\r\n\r\n".encode())
    await reader.readexactly(1)
    writer.close()
    return time.monotonic() - start


async def closed_loop(count: int, clients: int, request: Callable[[], Awaitable[Stream]]) -> None:
    """Runs `count` requests. Each client sends its next when its last has ended."""
    remaining = iter(range(count))

    async def client() -> None:
        for _ in remaining:
            await (await request()).finish()

    await asyncio.gather(*(client() for _ in range(clients)))
