"""Submits a parsed request, and sends its reply in its dialect, as a stream or whole."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from gateway.dialects.options import ParsedRequest
from gateway.generation.reply import Reply
from gateway.generation.service import Service
from gateway.generation.streams import Formatter, idle_frame, plain_frames
from gateway.web.http import JsonResponse, Respond, WhileConnected, event_stream


def serve(
    service: Service,
    request: Request,
    parsed: ParsedRequest,
    formatter: Formatter,
    once_queued: Callable[[Reply], Awaitable[None]] | None = None,
) -> Response:
    async def handle(respond: Respond) -> None:
        async with service.submitter.submit(parsed.generation, parsed.view, request.user) as reply:
            headers = {"X-Request-Id": reply.id}
            if once_queued:
                await once_queued(reply)
            if parsed.is_streamed:
                frames, seconds = plain_frames(reply, formatter), service.config.keep_alive_seconds
                idle_event = partial(idle_frame, reply, formatter)
                await respond(event_stream(frames, headers, seconds, idle_event=idle_event))
            else:
                # The headers wait for the outcome, so that a failure has a real status.
                await respond(JsonResponse(await formatter.whole(reply), headers=headers))

    return WhileConnected(handle)
