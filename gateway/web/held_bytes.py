"""Bounds the bytes of bodies and unsent responses that one API key makes this gateway hold."""

from collections import Counter
from functools import partial

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from common.errors import RequestError

_PIECE_BYTES = 2**16
_CHECK = "paceline.check_held_bytes"  # in the ASGI scope


class HeldBytes:
    """ASGI middleware. A body counts until its request ends, and a response until it is sent."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app, self._limit = app, limit
        self._held = Counter[str | None]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "user" not in scope:  # an open route, which reads no body
            return await self._app(scope, receive, send)
        key, received = scope["user"].scope, 0
        scope[_CHECK] = partial(self._check, key)

        async def counted_receive() -> Message:
            nonlocal received
            message = await receive()
            if scope["method"] == "POST" and (size := len(message.get("body", b""))):
                received += size
                self._held[key] += size
                self._check(key)
            return message

        async def counted_send(message: Message) -> None:
            if len(body := message.get("body", b"")) <= _PIECE_BYTES:
                return await send(message)
            # The server would buffer it whole. In pieces, each waits for the client to read.
            self._held[key] += len(body)
            try:
                for end in range(_PIECE_BYTES, len(body) + _PIECE_BYTES, _PIECE_BYTES):
                    has_more = end < len(body) or message.get("more_body", False)
                    piece = body[end - _PIECE_BYTES : end]
                    await send(message | {"body": piece, "more_body": has_more})  # type: ignore[operator]
            finally:
                self._held[key] -= len(body)

        try:
            await self._app(scope, counted_receive, counted_send)
        finally:
            self._held[key] -= received

    def _check(self, key: str | None) -> None:
        if self._held[key] > self._limit:
            message = (
                f"This key's open requests and unread replies fill its {self._limit >> 20} MiB "
                "of this gateway (--max-held)."
            )
            raise RequestError(message, status=429, code="memory_limit", retry_after=1)


def refuse_if_full(request: Request) -> None:
    """Refuses a request that has no body but would load a reply, if its key is at the bound."""
    request.scope[_CHECK]()
