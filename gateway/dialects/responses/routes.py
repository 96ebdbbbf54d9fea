"""The routes for responses, with and without /v1."""

from starlette.requests import Request
from starlette.responses import Response

from gateway.auth.guard import caller_of
from gateway.dialects.fields import Json, invalid
from gateway.dialects.responses.replies import FORMS, response_so_far
from gateway.dialects.responses.requests import ResponsesBody, echo_of, parse_body, parse_response
from gateway.dialects.responses.store import Store
from gateway.dialects.serving import serve
from gateway.generation.reply import Reply
from gateway.generation.service import Service
from gateway.generation.streams import Place
from gateway.routes.requests import id_of, rest_of
from gateway.web.body import read_json_object
from gateway.web.http import JsonResponse, Respond, WhileConnected
from gateway.web.openapi import delete, get, post

_FORM = FORMS["response"]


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
        store = Store(self._service, caller_of(request))
        messages, is_stored = await store.messages(given), given.store and store.seconds > 0
        parsed = parse_response(given, messages, store.seconds if is_stored else 0.0)

        async def once_queued(reply: Reply) -> None:
            reply.echo = echo_of(body, given) | {"store": is_stored}
            if is_stored:
                await store.keep(reply.id, messages, reply.echo)

        form = _FORM._replace(whole=_queued) if given.background else _FORM
        return serve(self._service, request, parsed, form, once_queued)

    async def _count(self, request: Request) -> Response:
        """The tokens of a response request's prompt"""
        given, caller = parse_body(await read_json_object(request)), caller_of(request)
        parsed = parse_response(given, await Store(self._service, caller).messages(given), 0.0)
        count = await self._service.count_tokens(parsed.generation, caller)
        return JsonResponse({"object": "response.input_tokens", "input_tokens": count})

    async def _retrieve(self, request: Request) -> Response:
        """A response as it stands, or with `?stream=true`, its events after `starting_after`"""
        store, response_id = Store(self._service, caller_of(request)), id_of(request)
        echo = await store.echo(response_id)
        if request.query_params.get("stream", "").lower() != "true" or request.method == "HEAD":
            return JsonResponse(await store.response(response_id, echo))
        last = request.query_params.get("starting_after", "")
        if last and not (last.isascii() and last.isdigit() and len(last) < 9):
            raise invalid("starting_after", "must be the `sequence_number` of an event")

        async def handle(respond: Respond) -> None:
            async with self._service.follow(response_id, caller_of(request)) as reply:
                reply.echo, after = echo, [Place(int(last) + 1 if last else 0)]
                await respond(await rest_of(reply, _FORM, after, self._service.config))

        await store.response(response_id, {})  # it is one, and not another dialect's request
        return WhileConnected(handle)

    async def _delete(self, request: Request) -> Response:
        """Removes a response that has ended"""
        await Store(self._service, caller_of(request)).remove(id_of(request))
        return JsonResponse({"id": id_of(request), "object": "response", "deleted": True})

    async def _cancel(self, request: Request) -> Response:
        """Stops a response, and returns it"""
        store, response_id = Store(self._service, caller_of(request)), id_of(request)
        await self._service.stop(response_id, caller_of(request))
        return JsonResponse(
            await store.response(response_id, await store.echo(response_id), waits=True)
        )


async def _queued(reply: Reply) -> Json:
    return response_so_far(reply, "queued")
