"""The routes for responses, with and without /v1."""

from starlette.requests import Request
from starlette.responses import Response

from gateway.dialects.counting import serve_count
from gateway.dialects.fields import Json, invalid
from gateway.dialects.responses.replies import FORMATTERS, response_so_far
from gateway.dialects.responses.requests import ResponsesBody, echo_of, parse_body, parse_response
from gateway.dialects.responses.store import Store, pack_conversation
from gateway.dialects.serving import serve
from gateway.generation.reply import Reply
from gateway.generation.service import Service
from gateway.generation.streams import Position
from gateway.routes.requests import id_of, resume
from gateway.web.body import read_json_object
from gateway.web.held_bytes import refuse_if_full
from gateway.web.http import JsonResponse
from gateway.web.openapi import delete, get, post


class ResponsesRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            route
            for path in ("/v1/responses", "/responses")
            for route in (
                post(path, self._create, ResponsesBody),
                post(f"{path}/input_tokens", self._count, ResponsesBody),
                get(f"{path}/{{id}}", self._retrieve),
                delete(f"{path}/{{id}}", self._delete),
                post(f"{path}/{{id}}/cancel", self._cancel),
            )
        ]

    async def _create(self, request: Request) -> Response:
        """OpenAI's response"""
        given = parse_body(body := await read_json_object(request))
        store = Store(self._service, request.user)
        messages, is_stored = await store.messages(given), given.store and store.seconds > 0
        messages = await store.shrunk(messages) if is_stored else messages
        echo = echo_of(body, given) | {"store": is_stored}
        conversation = pack_conversation(messages, echo) if is_stored else b""
        parsed = parse_response(given, messages, conversation, store.seconds if is_stored else 0.0)

        async def once_queued(reply: Reply) -> None:
            reply.echo = echo

        formatter = FORMATTERS["response"]
        formatter = formatter._replace(whole=_queued) if given.background else formatter
        return serve(self._service, request, parsed, formatter, once_queued)

    async def _count(self, request: Request) -> Response:
        """The tokens of a response request's prompt"""
        given, caller = parse_body(await read_json_object(request)), request.user
        parsed = parse_response(given, await Store(self._service, caller).messages(given))
        return serve_count(self._service, request, parsed, object="response.input_tokens")

    async def _retrieve(self, request: Request) -> Response:
        """A response as it stands, or with `?stream=true`, its events after `starting_after`"""
        refuse_if_full(request)
        store, response_id = Store(self._service, request.user), id_of(request)
        echo = await store.echo(response_id)
        if request.query_params.get("stream", "").lower() != "true" or request.method == "HEAD":
            return JsonResponse(await store.response(response_id, echo))
        last = request.query_params.get("starting_after", "")
        if last and not (last.isascii() and last.isdigit() and len(last) < 9):
            raise invalid("starting_after", "must be the `sequence_number` of an event")
        await store.response(response_id, {})  # refuses the id of another dialect's request
        return resume(self._service, request, FORMATTERS, [Position(int(last or -1) + 1)], echo)

    async def _delete(self, request: Request) -> Response:
        """Removes a response that has ended"""
        await Store(self._service, request.user).remove(id_of(request))
        return JsonResponse({"id": id_of(request), "object": "response", "deleted": True})

    async def _cancel(self, request: Request) -> Response:
        """Stops a response, and returns it"""
        store, response_id = Store(self._service, request.user), id_of(request)
        await store.cancel(response_id)
        echo = await store.echo(response_id)
        return JsonResponse(await store.response(response_id, echo, waits=True))


async def _queued(reply: Reply) -> Json:
    return response_so_far(reply, "queued")
