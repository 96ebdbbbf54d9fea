"""Submits a parsed request, and sends its reply in its dialect, as a stream or whole."""

from collections.abc import Awaitable, Callable
from functools import partial
from secrets import token_hex

import anyio
from starlette.requests import Request
from starlette.responses import Response

from gateway.dialects.options import ParsedRequest
from gateway.generation.reply import Reply, View
from gateway.generation.service import Service
from gateway.generation.streams import Formatter, idle_frame, plain_frames
from gateway.prompt.tasks import Prepare
from gateway.request import GenerationRequest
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
        async with service.submitter.submit(parsed.generation, parsed.view, request.user) as reply:
            headers = {"X-Request-Id": reply.id}
            if once_queued:
                await once_queued(reply)
            if parsed.is_streamed:
                if reply.view.has_images:
                    await _check_size(reply)
                frames, seconds = plain_frames(reply, formatter), service.config.keep_alive_seconds
                idle_event = partial(idle_frame, reply, formatter)
                await respond(event_stream(frames, headers, seconds, idle_event=idle_event))
            else:
                # The headers wait for the outcome, so that a failure has a real status.
                await respond(JsonResponse(await formatter.whole(reply), headers=headers))

    return WhileConnected(handle)


def serve_count(
    service: Service, request: Request, parsed: ParsedRequest, **fields: str
) -> Response:
    """Answers with the size of a request's prompt. With images, a worker has to tell it."""
    model, prompts, caller = parsed.generation.model, parsed.generation.prompts, request.user

    async def handle(respond: Respond) -> None:
        prepared = await service.preprocessor.run(model, Prepare(prompts[0]), caller)
        count = len(prepared.tokens)
        if prepared.images:
            name = f"count-{token_hex(16)}"
            counting = GenerationRequest(id=name, model=model, prompts=prompts, counts_only=True)
            async with service.submitter.submit(counting, View(), caller) as reply:
                await reply.gather()
            count = reply.prompt_tokens
        await respond(JsonResponse(fields | {"input_tokens": count}))

    return WhileConnected(handle)


async def _check_size(reply: Reply) -> None:
    """Holds a stream's headers until a worker has sized its images, so that a prompt which is too
    long gets a real status. A request that waits longer gets that error as an event."""
    with anyio.move_on_after(_SIZE_SECONDS):
        await reply.wait_for_size()
    await reply.raise_if_failed()
