"""The routes for chat and plain completions, with and without /v1."""

from starlette.requests import Request
from starlette.responses import Response

from common.protocol.card import VISION
from common.protocol.listing import ListedModel
from gateway.dialects.counting import serve_count
from gateway.dialects.fields import Json
from gateway.dialects.openai.replies import FORMATTERS
from gateway.dialects.openai.requests import ChatBody, CompletionBody, parse_chat, parse_completion
from gateway.dialects.serving import serve
from gateway.generation.service import Service
from gateway.web.body import read_json_object
from gateway.web.http import JsonResponse
from gateway.web.openapi import get, post

# Each state in llama-server's words. Any other is "unloaded".
_LLAMA_STATES = {"loaded": "loaded", "downloading": "downloading"}
_LLAMA_STATES |= dict.fromkeys(("loading", "waiting", "reloading"), "loading")


class OpenAiRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            route
            for prefix in ("/v1", "")
            for route in (
                post(f"{prefix}/chat/completions", self._chat, ChatBody),
                post(f"{prefix}/chat/completions/input_tokens", self._count_tokens, ChatBody),
                post(f"{prefix}/completions", self._complete, CompletionBody),
                get(f"{prefix}/models", self._models),
                get(f"{prefix}/models/{{name:path}}", self._model),
            )
        ]

    async def _chat(self, request: Request) -> Response:
        """OpenAI's chat completion"""
        parsed = parse_chat(await read_json_object(request))
        return serve(self._service, request, parsed, FORMATTERS["chat"])

    async def _count_tokens(self, request: Request) -> Response:
        """The tokens of a chat completion's prompt"""
        parsed = parse_chat(await read_json_object(request))
        return serve_count(self._service, request, parsed, object="response.input_tokens")

    async def _complete(self, request: Request) -> Response:
        """OpenAI's plain completion"""
        form = "completion" if request.scope["path"].startswith("/v1/") else "bare_completion"
        parsed = parse_completion(await read_json_object(request), form)
        return serve(self._service, request, parsed, FORMATTERS[form])

    async def _models(self, request: Request) -> Response:
        """The models that are served, or that load on demand"""
        catalog = self._service.catalog
        await catalog.refresh()
        models = [self._entry(catalog.describe(name)) for name in catalog.names()]
        return JsonResponse({"object": "list", "data": models})

    async def _model(self, request: Request) -> Response:
        """The model that this name reaches"""
        model = await self._service.catalog.look_up(request.path_params["name"])
        return JsonResponse(self._entry(model))

    def _entry(self, model: ListedModel) -> Json:
        status = {"value": _LLAMA_STATES.get(model.state, "unloaded")}
        inputs = ["text", "image"] if VISION in model.abilities else ["text"]
        return {
            "id": model.name,
            "aliases": model.aliases,
            "object": "model",
            "created": self._service.catalog.started_at,
            "owned_by": "paceline",
            "max_model_len": model.context_limit,
            "capabilities": model.abilities,
            "state": model.shown_state,
            "status": status | ({"failed": True, "error": model.error} if model.error else {}),
            "architecture": {"input_modalities": inputs},
        }
