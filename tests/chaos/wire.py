"""One process's way to Redis, which can be cut."""

import asyncio
from contextlib import suppress


class Wire:
    def __init__(self, socket_path):
        self._socket_path = socket_path
        self._is_whole = asyncio.Event()
        self._is_whole.set()
        self._is_refusing = False
        self._writers = set()

    async def open(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self):
        self._server.close()
        self._drop_connections()

    async def cut(self, seconds):
        """Connections break, and so do new ones."""
        self._is_refusing = True
        self._drop_connections()
        await asyncio.sleep(seconds)
        self._is_refusing = False

    async def silence(self, seconds):
        """Nothing arrives and nothing breaks. What was sent meanwhile arrives late."""
        self._is_whole.clear()
        await asyncio.sleep(seconds)
        self._is_whole.set()

    def _drop_connections(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            if not self._is_refusing:
                far_reader, far_writer = await asyncio.open_unix_connection(self._socket_path)
                await asyncio.gather(
                    self._carry(reader, far_writer), self._carry(far_reader, writer)
                )
        writer.close()

    async def _carry(self, reader, writer):
        self._writers.add(writer)
        with suppress(OSError):
            while data := await reader.read(2**16):
                await self._is_whole.wait()
                writer.write(data)
                await writer.drain()
        self._writers.discard(writer)
        writer.close()
