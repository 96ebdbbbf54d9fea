"""Frames a reply's chunks as server-sent events: for its first reader, and for one who resumes.

A position is NUMBER-DIGEST: a count of one choice's chunks from 1, and a checksum of its text so
far. An event's id is the positions of all choices, joined by dots, since two readers may see the
choices interleaved differently. A resume formats the whole reply again and skips what was received.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from common.errors import RequestError
from common.protocol.messages import encode
from gateway.generation.reply import REWRITTEN, Reply, View

_Data = dict[str, Any] | bytes
Chunk = tuple[int, _Data]  # with its choice's index, or 0 if it is about the whole reply


class Formatter(NamedTuple):
    """How a dialect writes a reply. `whole` and `chunks` raise the `RequestError` that ends one."""

    whole: Callable[[Reply], Awaitable[Any]]
    chunks: Callable[[Reply], AsyncIterator[Chunk]]
    error: Callable[[RequestError], dict[str, Any]]  # as a stream's last event
    names_events: bool = False  # each gets an `event:` line with its `type`
    failed: Callable[[Reply, RequestError], dict[str, Any]] | None = None  # follows `error`
    # Makes a chunk that adds nothing to a reply, from its id, its model's name and its view.
    blank: Callable[[str, str, View], dict[str, Any]] | None = None


class Position(NamedTuple):
    number: int = 0
    digest: int | None = None

    def __str__(self) -> str:
        return str(self.number) + ("" if self.digest is None else f"-{self.digest:08x}")


def parse_event_id(event_id: str) -> list[Position]:
    positions = []
    for part in (event_id.strip() or "0").split("."):
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9a-f]{8}))?", part)):
            message = "`Last-Event-ID` must be the id of an event, or a count of chunks."
            raise RequestError(message, param="Last-Event-ID")
        positions.append(Position(int(match[1]), int(match[2], 16) if match[2] else None))
    return positions


async def plain_frames(reply: Reply, formatter: Formatter) -> AsyncIterator[bytes]:
    """Frames a first stream. It has no `id:` lines and no CRLF, on which popular clients fail."""
    positions = [Position()] * len(reply.choices)
    async for (index, data), position in _positioned(reply, formatter):
        if position and reply.view.has_event_ids and isinstance(data, dict):
            positions[index] = position
            data["event_id"] = _event_id(positions)
        yield _frame(data, formatter)


async def resumed_frames(
    reply: Reply, formatter: Formatter, after: list[Position]
) -> AsyncIterator[bytes]:
    """Frames the events that follow `after`. Raises `RequestError` if there is no such event."""
    choices = len(reply.choices)
    positions = after * choices if after == [Position()] else list(after)
    if len(positions) != choices:
        raise _cannot_resume(f"`Last-Event-ID` must have a place for each of {choices} choices.")
    counts, is_own_error = [0] * choices, False
    async for (index, data), position in _positioned(reply, formatter):
        if position is None:
            is_own_error = True
            yield _frame(data, formatter)
            continue
        received, counts[index] = positions[index], position.number
        if position.number > received.number:
            positions[index] = position
            event_id = _event_id(positions)
            if isinstance(data, dict):
                data["event_id"] = event_id
            yield b"id: %b\n%b" % (event_id.encode(), _frame(data, formatter))
        elif position.number == received.number and received.digest not in (None, position.digest):
            raise _cannot_resume(REWRITTEN)
    for count, (number, _) in zip(counts, positions, strict=True):
        if count < number and not (is_own_error or (reply.error and choices > 1)):
            raise _cannot_resume(f"`Last-Event-ID` is {number}, but the reply has {count} events.")


def idle_frame(reply: Reply, formatter: Formatter) -> bytes | None:
    """Frames the dialect's keep-alive event, if it has one. It has no position in the stream."""
    return _frame(reply.keep_alive(), formatter) if reply.keep_alive else None


def waiting_frame(blank: dict[str, Any], state: str, formatter: Formatter) -> bytes:
    """Frames what a request's model is doing. It has no position in the stream."""
    return _frame(blank | {"model_state": state}, formatter)


def refusal_frames(reply: Reply, error: RequestError, formatter: Formatter) -> bytes:
    """Frames the whole stream of a request that is refused after its status was sent."""
    return b"".join(_frame(data, formatter) for data in _endings(reply, error, formatter, 0))


async def with_errors(frames: AsyncIterator[bytes], formatter: Formatter) -> AsyncIterator[bytes]:
    """Turns an error into the last event, for a stream whose status has been sent."""
    try:
        async for frame in frames:
            yield frame
    except RequestError as error:
        yield _frame(formatter.error(error), formatter)


async def _positioned(
    reply: Reply, formatter: Formatter
) -> AsyncIterator[tuple[Chunk, Position | None]]:
    """Gives each chunk a position. This reader's own error has none, as it is not stored."""
    counts = [0] * len(reply.choices)

    def advance(index: int) -> Position:
        counts[index] += 1
        return Position(counts[index], reply.choices[index].digest)

    try:
        async for chunk in formatter.chunks(reply):
            yield chunk, advance(chunk[0])
    except RequestError as error:
        failed = reply.failed_choice
        for data in _endings(reply, error, formatter, counts[0]):
            yield ((failed.index, data), advance(failed.index)) if failed else ((0, data), None)


def _endings(
    reply: Reply, error: RequestError, formatter: Formatter, sent: int
) -> list[dict[str, Any]]:
    """Returns the last events of a stream that fails after `sent` others."""
    endings = [formatter.error(error)]
    endings += [formatter.failed(reply, error)] if formatter.failed else []
    for number, data in enumerate(endings, sent):
        if "sequence_number" in data:
            data["sequence_number"] = number
    return endings


def _event_id(positions: Sequence[Position]) -> str:
    return ".".join(map(str, positions))


def _frame(data: _Data, formatter: Formatter) -> bytes:
    if isinstance(data, bytes):
        return b"data: %b\n\n" % data
    name = b"event: %b\n" % data["type"].encode() if formatter.names_events else b""
    return b"%bdata: %b\n\n" % (name, encode(data))


def _cannot_resume(message: str) -> RequestError:
    return RequestError(message, param="Last-Event-ID", status=409, code="cannot_resume")
