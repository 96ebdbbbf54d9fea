"""The Starlette application: all routes, and one handler for every error."""

import logging

from redis import RedisError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from common.broker.refusals import explain
from common.errors import RequestError
from gateway.auth.guard import Guard
from gateway.dialects import shared_json
from gateway.dialects.anthropic import replies as anthropic
from gateway.dialects.anthropic.routes import PATH as ANTHROPIC_PATH
from gateway.dialects.anthropic.routes import AnthropicRoutes
from gateway.dialects.embeddings.routes import EmbeddingRoutes
from gateway.dialects.llama import replies as llama
from gateway.dialects.llama.routes import LlamaRoutes
from gateway.dialects.openai import replies as openai
from gateway.dialects.openai.routes import OpenAiRoutes
from gateway.dialects.responses import replies as responses
from gateway.dialects.responses.routes import ResponsesRoutes
from gateway.generation.redis_health import redis_unavailable
from gateway.generation.request_log import log_refusal
from gateway.generation.service import Service
from gateway.page import page_routes
from gateway.routes.fleet import FleetRoutes
from gateway.routes.requests import RequestRoutes
from gateway.web.held_bytes import HeldBytes
from gateway.web.http import JsonResponse
from gateway.web.openapi import describe, get

log = logging.getLogger(__name__)

# How errors are written under each path. Elsewhere they are as in OpenAI's chat completions.
_ERROR_BODIES = {
    ANTHROPIC_PATH: anthropic.error_body,
    **dict.fromkeys(["/v1/responses", "/responses"], responses.error_body),
    **dict.fromkeys(["/completion", "/infill", "/embedding", "/embeddings"], llama.error_body),
}


def create_app(service: Service, *, is_loopback: bool) -> ASGIApp:
    async def respond(request: Request, cause: Exception) -> Response:
        error = _explain(request, cause)
        headers = dict(cause.headers or {}) if isinstance(cause, HTTPException) else {}
        if error.retry_after:
            headers["Retry-After"] = str(error.retry_after)
        if error.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        if error.request_id:  # it has been counted and logged, with its outcome
            headers["X-Request-Id"] = error.request_id
        elif request.method == "POST":  # GETs are mostly probes and polls, which would be noise
            service.metrics.refusals.labels(error.status).inc()
            log_refusal(request.scope["path"], error)
        path = request.scope["path"] + "/"
        writers = (write for root, write in _ERROR_BODIES.items() if path.startswith(f"{root}/"))
        return JsonResponse(next(writers, shared_json.error_body)(error), error.status, headers)

    async def openapi(request: Request) -> Response:
        return JsonResponse(description)

    handled = (RequestError, HTTPException, RedisError, ClientDisconnect, Exception)
    access = service.config.access
    formatters = openai.FORMATTERS | responses.FORMATTERS | anthropic.FORMATTERS | llama.FORMATTERS
    dialects = (OpenAiRoutes, ResponsesRoutes, AnthropicRoutes, LlamaRoutes, EmbeddingRoutes)
    operations = [route for dialect in dialects for route in dialect(service).routes]
    operations += RequestRoutes(service, formatters).routes + FleetRoutes(service).routes
    description = describe(operations)
    guard = Middleware(
        Guard, access=access, keys=service.keys, is_loopback=is_loopback, refuse=respond
    )
    app = Starlette(
        routes=[*operations, get("/openapi.json", openapi), *page_routes()],
        middleware=[guard, Middleware(HeldBytes, limit=service.config.limits.held_bytes)],
        exception_handlers=dict.fromkeys(handled, respond),
    )
    app.state.max_body_bytes = service.config.limits.body_bytes
    if not access.cors_origins:
        return app
    # CORS wraps the application, and is not in its stack, so that a page can read a 500 as well.
    return CORSMiddleware(
        app,
        allow_origins=access.cors_origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["X-Request-Id", "Retry-After", "X-Model-State"],
    )


def _explain(request: Request, cause: Exception) -> RequestError:
    match cause:
        case RequestError():
            return cause
        case HTTPException(status_code=status, detail=detail):
            message = f"{detail}: {request.method} {request.scope['path'][:200]}"
            return RequestError(message, status=status, code="unknown_route")
        case RedisError():
            log.warning("%s", explain(cause))
            return redis_unavailable(cause)
        case ClientDisconnect():
            return RequestError("The body ended early.")
    return RequestError("The gateway failed; see its log.", status=500, code="internal_error")
