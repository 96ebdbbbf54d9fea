"""Answers a parsed request in its dialect's form, as a stream or whole."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response

from gateway.auth.guard import caller_of
from gateway.dialects.options import ParsedRequest
from gateway.generation.reply import Reply
from gateway.generation.service import Service
from gateway.generation.streams import Form, plain_frames
from gateway.web.http import EventStream, JsonResponse, Respond, WhileConnected


def serve(
    service: Service,
    request: Request,
    parsed: ParsedRequest,
    form: Form,
    once_queued: Callable[[Reply], Awaitable[None]] | None = None,
) -> Response:
    async def handle(respond: Respond) -> None:
        async with service.generate(parsed.generation, parsed.view, caller_of(request)) as reply:
            headers = {"X-Request-Id": reply.id}
            if once_queued:
                await once_queued(reply)
            if parsed.is_streamed:
                keep_alive = service.config.keep_alive_seconds
                await respond(EventStream(plain_frames(reply, form), headers, keep_alive))
            else:
                # The headers wait for the outcome, so that a failure has a real status.
                await respond(JsonResponse(await form.whole(reply), headers=headers))

    return WhileConnected(handle)
