"""The OpenAI routes."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.dialects import openai_replies as replies
from gateway.dialects.openai_requests import OpenAiRequest, parse_chat, parse_completion
from gateway.http import JsonResponse, Respond, WhileConnected, event_stream, read_json_object
from gateway.service import Service


class OpenAiRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/models", self._models),
        ]

    async def _chat(self, request: Request) -> Response:
        return self._generate(parse_chat(await read_json_object(request)), replies.CHAT)

    async def _complete(self, request: Request) -> Response:
        return self._generate(parse_completion(await read_json_object(request)), replies.COMPLETION)

    def _generate(self, request: OpenAiRequest, shape: replies.Shape) -> Response:
        async def handle(respond: Respond) -> None:
            async with self._service.generate(request.generation) as reply:
                headers = {"X-Request-Id": reply.id}
                if request.stream:
                    chunks = replies.chunks(reply, shape, include_usage=request.include_usage)
                    keep_alive = self._service.config.keep_alive_seconds
                    await respond(event_stream(chunks, headers, keep_alive))
                else:
                    # The headers wait for the outcome, so that a failure has a real status.
                    body = await replies.whole_reply(reply, shape)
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
