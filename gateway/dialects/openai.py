"""The OpenAI routes."""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.body import read_json_object
from gateway.dialects import openai_replies as replies
from gateway.dialects.openai_requests import OpenAiRequest, parse_chat, parse_completion
from gateway.guard import caller_of
from gateway.http import EventStream, JsonResponse, Respond, WhileConnected
from gateway.keys import Caller
from gateway.reply import View
from gateway.service import Service
from gateway.streams import plain_frames


class OpenAiRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/models", self._models),
        ]

    async def _chat(self, request: Request) -> Response:
        parsed = parse_chat(await read_json_object(request))
        return self._generate(parsed, "chat", caller_of(request))

    async def _complete(self, request: Request) -> Response:
        parsed = parse_completion(await read_json_object(request))
        return self._generate(parsed, "completion", caller_of(request))

    def _generate(self, request: OpenAiRequest, form: str, caller: Caller) -> Response:
        view = View(
            form=form,
            created=int(time.time()),
            include_usage=request.include_usage,
            has_origins=request.generation.token_origins,
            has_event_ids=request.generation.grace_seconds > 0,
        )

        async def handle(respond: Respond) -> None:
            async with self._service.generate(request.generation, view, caller) as reply:
                headers = {"X-Request-Id": reply.id}
                if request.stream:
                    frames = plain_frames(reply, replies.FORMS[form])
                    keep_alive = self._service.config.keep_alive_seconds
                    await respond(EventStream(frames, headers, keep_alive))
                else:
                    # The headers wait for the outcome, so that a failure has a real status.
                    body = await replies.whole_reply(reply)
                    await respond(JsonResponse(body, headers=headers))

        return WhileConnected(handle)

    async def _models(self, request: Request) -> Response:
        catalog = self._service.catalog
        models = [
            {
                "id": name,
                "object": "model",
                "created": catalog.started_at,
                "owned_by": "paceline",
                "max_model_len": served.card.context_limit,
            }
            for name, served in sorted((await catalog.refresh()).items())
        ]
        return JsonResponse({"object": "list", "data": models})
