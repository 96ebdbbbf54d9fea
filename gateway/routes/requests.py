"""The routes about one request, whatever dialect it came in: status, stop and resume."""

from collections.abc import Mapping, Sequence

from starlette.requests import Request
from starlette.responses import Response

from common.broker.gateway_side import Followed, RequestRecord
from gateway.auth.guard import caller_of
from gateway.config import GatewayConfig
from gateway.generation import streams
from gateway.generation.reply import Reply
from gateway.generation.service import Service
from gateway.request import REQUEST_ID, request_not_found
from gateway.web.http import EventStream, JsonResponse, Respond, WhileConnected
from gateway.web.openapi import get, post

# With a blank line after it, some clients would take the last id for an event with no data.
_KEEP_ALIVE = b":\n"


class RequestRoutes:
    def __init__(self, service: Service, forms: Mapping[str, streams.Form]) -> None:
        self._service = service
        self._broker = service.broker
        self._forms = forms
        self.routes = [
            get("/v1/requests/{id}", self._status),
            post("/v1/requests/{id}/stop", self._stop),
            get("/v1/requests/{id}/events", self._events),
        ]

    async def _stop(self, request: Request) -> Response:
        """Stops a request, and returns its status"""
        await self._service.stop(id_of(request), caller_of(request))
        return await self._status(request)

    async def _status(self, request: Request) -> Response:
        """A request's status"""
        first = await self._record(caller_of(request).stored_id(id_of(request)))
        if first is None:
            raise request_not_found()
        records = [
            first,
            *filter(None, [await self._record(each) for each in first.others.split()]),
        ]
        # Of several choices, one that is still open speaks for all, or else one that has failed.
        shown = min(
            records, key=lambda record: (record.state == "finished", record.outcome != "error")
        )
        status = {name: getattr(shown, name) for name in RequestRecord.__struct_fields__}
        for name in ("completion_tokens", "failovers"):
            status[name] = sum(getattr(record, name) for record in records)
        return JsonResponse(status | {"id": id_of(request)})

    async def _record(self, stored_id: str) -> Followed | None:
        return await self._service.retry(lambda: self._broker.status(stored_id))

    async def _events(self, request: Request) -> Response:
        """A reply's events, after any `Last-Event-ID`"""
        if request.method == "HEAD":  # a reader that would never read
            return await self._status(request)
        request_id = id_of(request)
        # An EventSource sets the header itself when it reconnects, but cannot on the first try.
        given = request.headers.get("last-event-id") or request.query_params.get("last_event_id")
        after = streams.parse_event_id(given or "")

        async def handle(respond: Respond) -> None:
            async with self._service.follow(request_id, caller_of(request)) as reply:
                form = self._forms[reply.view.form]
                await respond(await rest_of(reply, form, after, self._service.config))

        return WhileConnected(handle)


async def rest_of(
    reply: Reply, form: streams.Form, after: Sequence[streams.Place], config: GatewayConfig
) -> Response:
    headers, frames = {"X-Request-Id": reply.id}, streams.resumed_frames(reply, form, after)
    if not reply.is_complete:
        frames = streams.ending_in_error(frames, form)
        return EventStream(frames, headers, config.keep_alive_seconds, _KEEP_ALIVE)
    # An EventSource reconnects after every stream, until it gets a 204 or an error.
    body = b"".join([frame async for frame in frames])
    headers["Cache-Control"] = "no-store"
    return Response(body, 200 if body else 204, headers, "text/event-stream")


def id_of(request: Request) -> str:
    request_id: str = request.path_params["id"]
    if not REQUEST_ID.fullmatch(request_id):
        raise request_not_found()
    return request_id
