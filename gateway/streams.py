"""Frames a reply's chunks as server-sent events: for its first reader, and for one who resumes.

An event's id is NUMBER-DIGEST: it counts chunks from 1, and has a checksum of the text so far. A
resume formats the whole reply again, and leaves out what the client has.
"""

import re
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from common.errors import RequestError
from common.messages import encode
from gateway.reply import REWRITTEN, Reply

Chunk = dict[str, Any] | bytes


class Form(NamedTuple):
    """How a dialect streams."""

    chunks: Callable[[Reply], AsyncIterator[Chunk]]  # raises the `RequestError` that ends a reply
    error: Callable[[RequestError], dict[str, Any]]


class Place(NamedTuple):
    number: int = 0
    digest: int | None = None

    @classmethod
    def parse(cls, event_id: str) -> "Place":
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9a-f]{8}))?", event_id.strip() or "0")):
            raise RequestError(
                "`Last-Event-ID` must be the id of an event, or a count of chunks.",
                param="Last-Event-ID",
            )
        return cls(int(match[1]), int(match[2], 16) if match[2] else None)


async def plain_frames(reply: Reply, form: Form) -> AsyncIterator[bytes]:
    """`data:` lines and LF only: clients in wide use fail on CRLF and on `id:` lines."""
    async for number, chunk in _numbered(reply, form):
        if number and reply.view.has_event_ids and isinstance(chunk, dict):
            chunk["event_id"] = _event_id(number, reply)
        yield _data(chunk)


async def resumed_frames(reply: Reply, form: Form, after: Place) -> AsyncIterator[bytes]:
    """Raises `RequestError`, before any frame, if the reply has no such place."""
    last = 0
    async for number, chunk in _numbered(reply, form):
        if number is None:
            yield _data(chunk)
            return
        if number > after.number:
            event_id = _event_id(number, reply)
            if isinstance(chunk, dict):
                chunk["event_id"] = event_id
            yield b"id: %b\n%b" % (event_id.encode(), _data(chunk))
        elif number == after.number and after.digest not in (None, reply.digest):
            raise _no_such_place(REWRITTEN)
        last = number
    if last < after.number:
        raise _no_such_place(f"`Last-Event-ID` is {after.number}, but the reply has {last} events.")


async def ending_in_error(frames: AsyncIterator[bytes], form: Form) -> AsyncIterator[bytes]:
    try:
        async for frame in frames:
            yield frame
    except RequestError as error:
        yield _data(form.error(error))


async def _numbered(reply: Reply, form: Form) -> AsyncIterator[tuple[int | None, Chunk]]:
    """An error that ends this reader alone has no number: a resume goes on from before it."""
    number = 0
    try:
        async for chunk in form.chunks(reply):
            number += 1
            yield number, chunk
    except RequestError as error:
        yield number + 1 if reply.is_final else None, form.error(error)


def _event_id(number: int, reply: Reply) -> str:
    return f"{number}-{reply.digest:08x}"


def _data(chunk: Chunk) -> bytes:
    return b"data: %b\n\n" % (chunk if isinstance(chunk, bytes) else encode(chunk))


def _no_such_place(message: str) -> RequestError:
    return RequestError(message, param="Last-Event-ID", status=409, code="cannot_resume")
