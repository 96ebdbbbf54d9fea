"""The routes about one request, whatever dialect it came in: status, stop and resume."""

from collections.abc import Mapping

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway import streams
from gateway.guard import caller_of
from gateway.http import EventStream, JsonResponse, Respond, WhileConnected
from gateway.reply import Reply
from gateway.request import REQUEST_ID, request_not_found
from gateway.service import Service

# With a blank line after it, some clients would take the last id for an event with no data.
_KEEP_ALIVE = b":\n"


class RequestRoutes:
    def __init__(self, service: Service, forms: Mapping[str, streams.Form]) -> None:
        self._service = service
        self._broker = service.broker
        self._forms = forms
        self.routes = [
            Route("/v1/requests/{id}", self._status),
            Route("/v1/requests/{id}/stop", self._stop, methods=["POST"]),
            Route("/v1/requests/{id}/events", self._events),
        ]

    async def _stop(self, request: Request) -> Response:
        stored_id = caller_of(request).stored_id(_id_of(request))
        await self._service.insist(lambda: self._broker.cancel(stored_id))
        return await self._status(request)

    async def _status(self, request: Request) -> Response:
        stored_id = caller_of(request).stored_id(_id_of(request))
        record = await self._service.insist(lambda: self._broker.status(stored_id))
        if record is None:
            raise request_not_found()
        return JsonResponse(replace(record, id=_id_of(request)))

    async def _events(self, request: Request) -> Response:
        if request.method == "HEAD":  # a reader that would never read
            return await self._status(request)
        request_id = _id_of(request)
        # An EventSource sets the header itself when it reconnects, but cannot on the first try.
        given = request.headers.get("last-event-id") or request.query_params.get("last_event_id")
        after = streams.Place.parse(given or "")

        async def handle(respond: Respond) -> None:
            async with self._service.follow(request_id, caller_of(request)) as reply:
                await respond(await self._rest_of(reply, after))

        return WhileConnected(handle)

    async def _rest_of(self, reply: Reply, after: streams.Place) -> Response:
        form, headers = self._forms[reply.view.form], {"X-Request-Id": reply.id}
        frames = streams.resumed_frames(reply, form, after)
        if not reply.is_complete:
            seconds = self._service.config.keep_alive_seconds
            return EventStream(streams.ending_in_error(frames, form), headers, seconds, _KEEP_ALIVE)
        # An EventSource reconnects after every stream, until it gets a 204 or an error.
        body = b"".join([frame async for frame in frames])
        headers["Cache-Control"] = "no-store"
        return Response(body, 200 if body else 204, headers, "text/event-stream")


def _id_of(request: Request) -> str:
    request_id: str = request.path_params["id"]
    if not REQUEST_ID.fullmatch(request_id):
        raise request_not_found()
    return request_id
