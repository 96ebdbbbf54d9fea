"""HTTP mechanics that all dialects share: reading JSON, streaming, and noticing a disconnect."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import anyio
import msgspec
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from common.errors import RequestError

MAX_BODY_BYTES = 8 * 2**20


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


async def read_json_object(request: Request) -> dict[str, Any]:
    """Any content type will do: `curl -d` sends JSON as a form."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            limit = MAX_BODY_BYTES // 2**20
            raise RequestError(f"The body is over {limit} MiB.", status=413, code="body_too_large")
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not a JSON object in UTF-8: {error}") from None
    except RecursionError:
        raise RequestError("The body is nested too deeply.") from None


class _KeepAlive(ServerSentEvent):
    def encode(self) -> bytes:
        return b":\n\n"  # some clients stall on a comment that has any text


def event_stream(
    payloads: AsyncIterator[bytes], headers: dict[str, str], keep_alive_seconds: float
) -> Response:
    """`data:` lines and LF only: clients in wide use fail on CRLF and on `id:` lines."""
    return EventSourceResponse(
        (b"data: " + payload + b"\n\n" async for payload in payloads),
        headers=headers,
        sep="\n",
        ping=keep_alive_seconds,
        ping_message_factory=_KeepAlive,
    )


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
