"""HTTP mechanics that all dialects share: JSON, streaming, and noticing a disconnect."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

import anyio
import msgspec
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

_UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class EventStream(Response):
    """For use within `WhileConnected`. A frame takes no lock and opens no cancel scope, since a
    busy gateway writes ten thousand a second."""

    media_type = "text/event-stream"

    def __init__(
        self,
        frames: AsyncIterator[bytes],
        headers: dict[str, str],
        keep_alive_seconds: float,
        keep_alive: bytes = b":\n\n",  # some clients stall on a comment that has any text
    ) -> None:
        self.status_code = 200
        self.init_headers(headers | _UNBUFFERED)
        self._frames = frames
        self._keep_alive, self._keep_alive_seconds = keep_alive, keep_alive_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def write(body: bytes) -> Awaitable[None]:
            return send({"type": "http.response.body", "body": body, "more_body": True})

        async def keep_alive() -> None:
            while self._keep_alive_seconds:
                await asyncio.sleep(self._keep_alive_seconds)
                await write(self._keep_alive)

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keeper = asyncio.create_task(keep_alive())
        try:
            async for frame in self._frames:
                await write(frame)
        finally:
            keeper.cancel()
        await send({"type": "http.response.body"})


Respond = Callable[[Response], Coroutine[Any, Any, None]]


class WhileConnected(Response):
    """Runs a handler that sends its own response, and cancels it if the client goes away.

    Starlette lets a handler run on after a disconnect, and ends it before a stream begins. This
    one covers a request from tokenizing to its last byte, so one `finally` sees every ending.
    """

    def __init__(self, handler: Callable[[Respond], Coroutine[Any, Any, None]]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def never() -> Message:
            """The disconnect is heard here alone, not by the inner response as well."""
            return await asyncio.Future[Message]()

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        # Unlike a task's, a scope's cancellation holds until the scope is left. A library that
        # swallows one cancellation therefore cannot keep the request alive.
        with anyio.CancelScope() as work:
            listener = asyncio.create_task(cancel_on_disconnect())
            try:
                await self._handler(lambda response: response(scope, never, send))
            finally:
                listener.cancel()
