"""The Starlette application: all routes, and one shape for every error."""

import logging

from redis import RedisError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from common.errors import RequestError
from gateway.control import ControlRoutes
from gateway.dialects.openai import OpenAiRoutes
from gateway.dialects.openai_replies import error_body
from gateway.http import JsonResponse
from gateway.relay import redis_unavailable
from gateway.service import Service

log = logging.getLogger(__name__)


def create_app(service: Service) -> Starlette:
    async def respond(request: Request, cause: Exception) -> Response:
        error = _explain(request, cause)
        service.metrics.refusals.labels(error.status).inc()
        headers = cause.headers if isinstance(cause, HTTPException) else None
        return JsonResponse(error_body(error), error.status, headers)

    handled = (RequestError, HTTPException, RedisError, ClientDisconnect, Exception)
    return Starlette(
        routes=[*OpenAiRoutes(service).routes, *ControlRoutes(service).routes],
        exception_handlers=dict.fromkeys(handled, respond),
    )


def _explain(request: Request, cause: Exception) -> RequestError:
    match cause:
        case RequestError():
            return cause
        case HTTPException(status_code=status, detail=detail):
            message = f"{detail}: {request.method} {request.scope['path'][:200]}"
            return RequestError(message, status=status, code="unknown_route")
        case RedisError():
            log.warning("Redis failed: %s", cause)
            return redis_unavailable()
        case ClientDisconnect():
            return RequestError("The body ended early.")
    return RequestError("The gateway failed; see its log.", status=500, code="internal_error")
