"""Submits a parsed request, and sends its reply in its dialect, as a stream or whole."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import anyio
from redis import RedisError
from starlette.requests import Request
from starlette.responses import Response

from common.errors import RequestError
from gateway.dialects.options import ParsedRequest
from gateway.generation.early_stream import EarlyStream
from gateway.generation.redis_health import redis_unavailable
from gateway.generation.reply import Reply
from gateway.generation.request_log import log_refusal
from gateway.generation.service import Service
from gateway.generation.streams import Formatter, idle_frame, plain_frames, waiting_frame
from gateway.web.http import JsonResponse, Respond, WhileConnected, event_stream

_SIZE_SECONDS = 5.0


def serve(
    service: Service,
    request: Request,
    parsed: ParsedRequest,
    formatter: Formatter,
    once_queued: Callable[[Reply], Awaitable[None]] | None = None,
) -> Response:
    async def handle(respond: Respond) -> None:
        await _Exchange(service, request, parsed, formatter, respond).run(once_queued)

    return WhileConnected(handle)


@dataclass
class _Exchange:
    _service: Service
    _request: Request
    _parsed: ParsedRequest
    _formatter: Formatter
    _respond: Respond
    _reply: Reply | None = None
    _early: tuple[EarlyStream, asyncio.Task[None]] | None = None  # with the task that sends it

    async def run(self, once_queued: Callable[[Reply], Awaitable[None]] | None) -> None:
        parsed, submit = self._parsed, self._service.submitter.submit
        try:
            async with submit(
                parsed.generation, parsed.view, self._request.user, self._open
            ) as reply:
                self._reply = reply
                if once_queued:
                    await once_queued(reply)
                await (self._finish_early(reply) if self._early else self._send(reply))
        except (RequestError, RedisError) as cause:
            if not self._early:
                raise
            error = cause if isinstance(cause, RequestError) else redis_unavailable(cause)
            self._service.metrics.refusals.labels(error.status).inc()
            log_refusal(self._request.scope["path"], error)
            await self._finish_early(error)
        finally:
            if self._early:
                self._early[1].cancel()

    async def _send(self, reply: Reply) -> None:
        formatter = self._formatter
        if self._parsed.is_streamed:
            if reply.view.has_images:
                await _wait_for_prompt_size(reply)
            frames, idle = plain_frames(reply, formatter), partial(idle_frame, reply, formatter)
            await self._respond(self._stream(reply.model, frames, idle))
        else:
            # The headers wait for the outcome, so that a failure has a real status.
            headers = {"X-Request-Id": reply.id}
            await self._respond(JsonResponse(await formatter.whole(reply), headers=headers))

    def _open(self, model: str) -> None:
        parsed = self._parsed
        if parsed.is_streamed and not self._early:
            early = EarlyStream(parsed.generation.id, model, parsed.view, self._formatter)
            response = self._stream(model, early.frames(), early.idle_frame)
            self._early = early, asyncio.create_task(self._respond(response))

    async def _finish_early(self, outcome: Reply | RequestError) -> None:
        assert self._early
        stream, sending = self._early
        stream.settle(outcome)
        await sending

    def _stream(
        self, model: str, frames: AsyncIterator[bytes], idle_event: Callable[[], bytes | None]
    ) -> Response:
        headers = {"X-Request-Id": self._parsed.generation.id}
        if state := self._service.catalog.wait_state(model):
            headers["X-Model-State"] = state
            if first := self._waiting_frame(model):
                frames = _preceded_by(first, frames)
        seconds = self._service.config.keep_alive_seconds
        return event_stream(
            frames, headers, seconds, idle_event=lambda: self._waiting_frame(model) or idle_event()
        )

    def _waiting_frame(self, model: str) -> bytes | None:
        """Only a client that asked for progress expects a chunk before its reply has begun."""
        generation, blank = self._parsed.generation, self._formatter.blank
        state = self._service.catalog.wait_state(model)
        has_begun = self._reply and self._reply.choices[0].buffer.last_number
        if has_begun or not (state and blank and generation.reports_progress):
            return None
        return waiting_frame(blank(generation.id, model, self._parsed.view), state, self._formatter)


async def _preceded_by(first: bytes, frames: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for frame in frames:
        yield frame


async def _wait_for_prompt_size(reply: Reply) -> None:
    """Holds a stream's headers until a worker has sized its images, so that a prompt which is too
    long gets a real status. A request that waits longer gets that error as an event."""
    with anyio.move_on_after(_SIZE_SECONDS):
        await reply.wait_for_size()
    await reply.raise_if_failed()
