"""The routes for messages."""

from starlette.requests import Request
from starlette.responses import Response

from gateway.dialects.anthropic.replies import FORMATTERS
from gateway.dialects.anthropic.requests import MessagesBody, parse_messages
from gateway.dialects.counting import serve_count
from gateway.dialects.serving import serve
from gateway.generation.service import Service
from gateway.web.body import read_json_object
from gateway.web.openapi import post

PATH = "/v1/messages"


class AnthropicRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            post(PATH, self._create, MessagesBody),
            post(f"{PATH}/count_tokens", self._count, MessagesBody),
        ]

    async def _create(self, request: Request) -> Response:
        """Anthropic's message"""
        parsed = parse_messages(await read_json_object(request))
        return serve(self._service, request, parsed, FORMATTERS["anthropic"])

    async def _count(self, request: Request) -> Response:
        """The tokens of a message request's prompt"""
        return serve_count(self._service, request, parse_messages(await read_json_object(request)))
