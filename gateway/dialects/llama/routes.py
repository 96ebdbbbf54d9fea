"""The routes that editor plug-ins and older web chats use."""

from importlib.metadata import version
from typing import Any

from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response

from common.protocol.card import VISION, ModelCard
from common.protocol.listing import ListedModel
from common.protocol.messages import Sampling
from common.protocol.samplers import USUAL_ORDER
from gateway.attachments import MEDIA_MARKER
from gateway.dialects.fields import parse
from gateway.dialects.llama import requests
from gateway.dialects.llama.replies import FORMATTERS
from gateway.dialects.openai.requests import ChatBody, chat_prompt
from gateway.dialects.options import ParsedRequest
from gateway.dialects.serving import serve
from gateway.generation.reply import Reply
from gateway.generation.service import Service
from gateway.prompt.tasks import Describe, Detokenize, Render, Tokenize
from gateway.request import default_sampling
from gateway.web.body import read_json_object
from gateway.web.http import JsonResponse
from gateway.web.openapi import get, post


class LlamaRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._run = service.preprocessor.run
        self.routes = [
            post("/completion", self._complete, requests.LlamaCompletionBody),
            post("/infill", self._infill, requests.InfillBody),
            post("/tokenize", self._tokenize, requests.TokenizeBody),
            post("/detokenize", self._detokenize, requests.DetokenizeBody),
            post("/apply-template", self._apply_template, ChatBody),
            get("/props", self._props),
            get("/tokenizer_info", self._tokenizer_info),
        ]

    async def _complete(self, request: Request) -> Response:
        """llama-server's completion"""
        return self._serve(request, requests.parse_completion(await read_json_object(request)))

    async def _infill(self, request: Request) -> Response:
        """Fills in the text between a prefix and a suffix"""
        return self._serve(request, requests.parse_infill(await read_json_object(request)))

    async def _tokenize(self, request: Request) -> Response:
        """A text's token ids"""
        given = parse(await read_json_object(request), requests.TokenizeBody)
        content = given.content or given.prompt or ""
        adds_bos = given.add_special or given.add_special_tokens
        parts: list[str | int] = [content] if isinstance(content, str) else content
        task = Tokenize(parts, adds_bos, given.parse_special, given.with_pieces)
        result = await self._run(given.model, task, request.user)
        pairs = zip(result.tokens, result.pieces, strict=False)
        pieces = [{"id": token, "piece": _text_or_bytes(piece)} for token, piece in pairs]
        return JsonResponse({"tokens": pieces or result.tokens})

    async def _detokenize(self, request: Request) -> Response:
        """The text of token ids"""
        given = parse(await read_json_object(request), requests.DetokenizeBody)
        result = await self._run(given.model, Detokenize(given.tokens), request.user)
        return JsonResponse({"content": result.text})

    async def _apply_template(self, request: Request) -> Response:
        """The prompt that a chat becomes"""
        given = parse(await read_json_object(request), ChatBody)
        result = await self._run(given.model, Render(chat_prompt(given)), request.user)
        return JsonResponse({"prompt": result.text})

    async def _props(self, request: Request) -> Response:
        """A model's context, template and default sampling"""
        catalog, config = self._service.catalog, self._service.config
        name, served = await catalog.find(given := request.query_params.get("model"))
        if not (served or given) and name in catalog.on_demand.models:
            return JsonResponse(_unloaded_props(catalog.describe(name)))  # it may be only a probe
        card = (served or await catalog.require(given)).card
        workers = (await catalog.fleet()).workers
        sampling = Sampling(**default_sampling(card, {"seed": -1} | config.sampling_defaults))
        params = _settings(sampling, config.max_tokens or -1, [])
        return JsonResponse(
            {
                "default_generation_settings": {"n_ctx": card.context_limit, "params": params},
                "total_slots": sum(len(w.slots) for w in workers if w.model == card.name),
                "model_alias": card.name,
                "model_path": card.name,
                "modalities": {"vision": VISION in card.abilities, "audio": False},
                "media_marker": MEDIA_MARKER,
                **await self._describe(card, request),
                "build_info": f"paceline {version('paceline')}",
                "is_sleeping": card.name not in catalog.models,
            }
        )

    async def _tokenizer_info(self, request: Request) -> Response:
        """A model's template, BOS and EOS, as vLLM gives them to evaluation harnesses"""
        card = (await self._service.catalog.require(request.query_params.get("model"))).card
        described = await self._describe(card, request)
        return JsonResponse({name: text or None for name, text in described.items()})

    async def _describe(self, card: ModelCard, request: Request) -> dict[str, str]:
        bos, eos = (await self._run(card.name, Describe(), request.user)).pieces
        return {
            "chat_template": card.chat_template or card.tool_template or "",
            "bos_token": bos.decode(errors="replace"),
            "eos_token": eos.decode(errors="replace"),
        }

    def _serve(self, request: Request, parsed: ParsedRequest) -> Response:
        async def add_settings(reply: Reply) -> None:
            if reply.job:
                reply.echo = _settings(reply.job.sampling, reply.job.max_tokens, reply.job.stop)

        return serve(self._service, request, parsed, FORMATTERS["llama"], add_settings)


def _unloaded_props(model: ListedModel) -> dict[str, Any]:
    return {
        "default_generation_settings": {"n_ctx": model.context_limit},
        "model_alias": model.name,
        "modalities": {"vision": VISION in model.abilities, "audio": False},
        "is_sleeping": True,
    }


def _settings(sampling: Sampling, n_predict: int, stop: list[str]) -> dict[str, Any]:
    settings = asdict(sampling) | {"n_predict": n_predict, "max_tokens": n_predict, "stop": stop}
    settings["samplers"] = sampling.samplers or USUAL_ORDER
    by_token = ("logit_bias", "banned", "dry_breakers")
    return {name: value for name, value in settings.items() if name not in by_token}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
