"""Counts the tokens of a parsed request's prompt, for each dialect's counting route."""

from secrets import token_hex

from starlette.requests import Request
from starlette.responses import Response

from gateway.dialects.options import ParsedRequest
from gateway.generation.reply import View
from gateway.generation.service import Service
from gateway.prompt.tasks import Prepare
from gateway.request import GenerationRequest
from gateway.web.http import JsonResponse, Respond, WhileConnected


def serve_count(
    service: Service, request: Request, parsed: ParsedRequest, **fields: str
) -> Response:
    """Answers with the size of a request's prompt. With images, a worker has to tell it."""
    model, prompts, caller = parsed.generation.model, parsed.generation.prompts, request.user

    async def handle(respond: Respond) -> None:
        prepared = await service.preprocessor.run(model, Prepare(prompts[0]), caller)
        count = len(prepared.tokens)
        if prepared.images:
            counting = GenerationRequest(
                id=f"count-{token_hex(16)}",
                model=model,
                prompts=prompts,
                counts_only=True,
                cache_prompt=False,  # so it is not left to a busy worker that has its prefix
            )
            async with service.submitter.submit(counting, View(), caller) as reply:
                await reply.gather()
            count = reply.prompt_tokens
        await respond(JsonResponse(fields | {"input_tokens": count}))

    return WhileConnected(handle)
