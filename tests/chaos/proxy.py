"""A TCP proxy between one process and Redis, which injects network faults."""

import asyncio
from contextlib import suppress


class RedisProxy:
    def __init__(self, socket_path):
        self._socket_path = socket_path
        self._is_forwarding = asyncio.Event()
        self._is_forwarding.set()
        self._is_refusing = False
        self._writers = set()

    async def open(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self):
        self._server.close()
        self._drop_connections()

    async def cut(self, seconds):
        """Breaks every connection, and refuses new ones for so many seconds."""
        self._is_refusing = True
        self._drop_connections()
        await asyncio.sleep(seconds)
        self._is_refusing = False

    async def silence(self, seconds):
        """Holds all data back for so many seconds, with the connections left open."""
        self._is_forwarding.clear()
        await asyncio.sleep(seconds)
        self._is_forwarding.set()

    def _drop_connections(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            if not self._is_refusing:
                redis_reader, redis_writer = await asyncio.open_unix_connection(self._socket_path)
                await asyncio.gather(
                    self._forward(reader, redis_writer), self._forward(redis_reader, writer)
                )
        writer.close()

    async def _forward(self, reader, writer):
        self._writers.add(writer)
        with suppress(OSError):
            while data := await reader.read(2**16):
                await self._is_forwarding.wait()
                writer.write(data)
                await writer.drain()
        self._writers.discard(writer)
        writer.close()
