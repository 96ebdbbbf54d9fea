"""Frames a reply's chunks as server-sent events: for its first reader, and for one who resumes.

A place is NUMBER-DIGEST: it counts a choice's chunks from 1, and has a checksum of its text so far.
An event's id is the places of all choices, joined by dots, since two readers may see the choices
take other turns. A resume formats the whole reply again, and leaves out what the client has.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from common.errors import RequestError
from common.protocol.messages import encode
from gateway.generation.reply import REWRITTEN, Reply

Chunk = dict[str, Any] | bytes


class Form(NamedTuple):
    """How a dialect answers. The first two raise the `RequestError` that ends a reply."""

    whole: Callable[[Reply], Awaitable[Any]]
    chunks: Callable[[Reply], AsyncIterator[Chunk]]
    error: Callable[[RequestError], dict[str, Any]]  # as a chunk
    names_events: bool = False  # each by its chunk's `type`


class Place(NamedTuple):
    number: int = 0
    digest: int | None = None

    def __str__(self) -> str:
        return str(self.number) + ("" if self.digest is None else f"-{self.digest:08x}")


def parse_event_id(event_id: str) -> list[Place]:
    places = []
    for part in (event_id.strip() or "0").split("."):
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9a-f]{8}))?", part)):
            raise RequestError(
                "`Last-Event-ID` must be the id of an event, or a count of chunks.",
                param="Last-Event-ID",
            )
        places.append(Place(int(match[1]), int(match[2], 16) if match[2] else None))
    return places


async def plain_frames(reply: Reply, form: Form) -> AsyncIterator[bytes]:
    """LF only, and no `id:` lines: clients in wide use fail on those, and on CRLF."""
    places = [Place()] * len(reply.choices)
    async for place, chunk in _placed(reply, form):
        if place and reply.view.has_event_ids and isinstance(chunk, dict):
            places[reply.current.index] = place
            chunk["event_id"] = _event_id(places)
        yield _frame(chunk, form)


async def resumed_frames(reply: Reply, form: Form, after: Sequence[Place]) -> AsyncIterator[bytes]:
    """Raises `RequestError` if the reply has no such place."""
    places = [Place()] * len(reply.choices) if list(after) == [Place()] else list(after)
    if len(places) != len(reply.choices):
        raise _no_such_place(
            f"`Last-Event-ID` must have a place for each of {len(reply.choices)} choices."
        )
    counts = [0] * len(places)
    async for place, chunk in _placed(reply, form):
        if place is None:
            yield _frame(chunk, form)
            return
        had = places[index := reply.current.index]
        counts[index] = place.number
        if place.number > had.number:
            places[index] = place
            event_id = _event_id(places)
            if isinstance(chunk, dict):
                chunk["event_id"] = event_id
            yield b"id: %b\n%b" % (event_id.encode(), _frame(chunk, form))
        elif place.number == had.number and had.digest not in (None, place.digest):
            raise _no_such_place(REWRITTEN)
    for count, had in zip(counts, places, strict=True):
        if count < had.number and not (reply.error and reply.choices[1:]):
            raise _no_such_place(
                f"`Last-Event-ID` is {had.number}, but the reply has {count} events."
            )


async def ending_in_error(frames: AsyncIterator[bytes], form: Form) -> AsyncIterator[bytes]:
    try:
        async for frame in frames:
            yield frame
    except RequestError as error:
        yield _frame(form.error(error), form)


async def _placed(reply: Reply, form: Form) -> AsyncIterator[tuple[Place | None, Chunk]]:
    """An error that ends this reader alone has no place: a resume goes on from before it."""
    counts = [0] * len(reply.choices)

    def advance() -> Place:
        counts[reply.current.index] += 1
        return Place(counts[reply.current.index], reply.current.digest)

    try:
        async for chunk in form.chunks(reply):
            yield advance(), chunk
    except RequestError as error:
        chunk = form.error(error)
        if "sequence_number" in chunk:
            chunk["sequence_number"] = counts[0]
        yield advance() if reply.is_final else None, chunk


def _event_id(places: Sequence[Place]) -> str:
    return ".".join(map(str, places))


def _frame(chunk: Chunk, form: Form) -> bytes:
    if isinstance(chunk, bytes):
        return b"data: %b\n\n" % chunk
    name = b"event: %b\n" % chunk["type"].encode() if form.names_events else b""
    return b"%bdata: %b\n\n" % (name, encode(chunk))


def _no_such_place(message: str) -> RequestError:
    return RequestError(message, param="Last-Event-ID", status=409, code="cannot_resume")
