"""HTTP mechanics that all dialects share: JSON, streaming, and noticing a disconnect."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import anyio
import msgspec
from sse_starlette import EventSourceResponse
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

# A stream that has had an event this recently needs only a comment to keep it alive.
_IDLE_SECONDS = 1.0


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class _EventStream(EventSourceResponse):
    last_event_at = 0.0

    async def _send_with_timeout(self, send: Send, message: Message) -> None:
        """Skips the library's cancel scope for each event, since no send timeout is set."""
        if not message.get("body", b"").startswith(b":"):
            self.last_event_at = time.monotonic()
        await send(message)


def event_stream(
    frames: AsyncIterator[bytes],
    headers: dict[str, str],
    keep_alive_seconds: float,  # 0 sends none
    keep_alive: Any = b":\n\n",  # bytes, since some clients stall on a comment that has any text
    idle_event: Callable[[], bytes | None] = lambda: None,  # for timers that ignore comments
) -> Response:
    def ping() -> Any:
        is_idle = time.monotonic() - response.last_event_at >= _IDLE_SECONDS
        return (is_idle and idle_event()) or keep_alive

    response = _EventStream(
        frames, headers=headers, ping=keep_alive_seconds, ping_message_factory=ping
    )
    del response.headers["Connection"]  # uvicorn decides whether a connection stays open
    # The library's lock yields before a keep-alive is sent, which could then follow the last event.
    response._send_lock = anyio.Lock(fast_acquire=True)
    return response


Respond = Callable[[Response], Coroutine[Any, Any, None]]


class WhileConnected(Response):
    """Runs a handler that sends its own response, and cancels it if the client goes away.

    Starlette lets a handler run on after a disconnect, and ends it before a stream begins. This
    one covers a request from tokenizing to its last byte, so one `finally` sees every ending.
    A disconnect also follows the last byte, so only `finally` is sure to run after `respond`.
    """

    def __init__(self, handler: Callable[[Respond], Coroutine[Any, Any, None]]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def never() -> Message:
            """The inner response's `receive`: only the listener below may take the disconnect."""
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
