"""The routes about one request, whatever dialect it came in: status, stop and resume."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from common.broker.gateway_side import RequestRecord
from common.errors import RequestError
from gateway.generation import streams
from gateway.generation.service import Service
from gateway.generation.streams import Formatter, Position
from gateway.request import REQUEST_ID, request_not_found
from gateway.web.held_bytes import refuse_if_full
from gateway.web.http import JsonResponse, Respond, WhileConnected, event_stream
from gateway.web.openapi import get, post

# With a blank line after it, some clients would take the last id for an event with no data.
_KEEP_ALIVE = b":\n"


class RequestRoutes:
    def __init__(self, service: Service, formatters: Mapping[str, Formatter]) -> None:
        self._service = service
        self._formatters = formatters
        self.routes = [
            get("/v1/requests/{id}", self._status),
            post("/v1/requests/{id}/stop", self._stop),
            get("/v1/requests/{id}/events", self._events),
        ]

    async def _stop(self, request: Request) -> Response:
        """Stops a request, and returns its status"""
        await self._service.records.cancel(id_of(request), request.user)
        return await self._status(request)

    async def _status(self, request: Request) -> Response:
        """A request's status"""
        records = await self._service.records.status(id_of(request), request.user)
        # Of several choices, show one that is still open, or else one that has failed.
        shown = min(records, key=lambda each: (each.state == "finished", each.outcome != "error"))
        status = {name: getattr(shown, name) for name in RequestRecord.__struct_fields__}
        for name in ("completion_tokens", "failovers"):
            status[name] = sum(getattr(record, name) for record in records)
        is_waiting = shown.state in ("preparing", "queued")
        status["model_state"] = (
            self._service.catalog.wait_state(shown.model) if is_waiting else None
        )
        return JsonResponse(status | {"id": id_of(request)})

    async def _events(self, request: Request) -> Response:
        """A reply's events, after any `Last-Event-ID`"""
        if request.method == "HEAD":  # it must not count as a reader
            return await self._status(request)
        id_of(request)  # a malformed id is a 404, whatever the event id
        # An EventSource sets the header itself when it reconnects, but cannot on the first try.
        given = request.headers.get("last-event-id") or request.query_params.get("last_event_id")
        after = streams.parse_event_id(given or "")
        return resume(self._service, request, self._formatters, after, echo={})


def resume(
    service: Service,
    request: Request,
    formatters: Mapping[str, Formatter],
    after: list[Position],
    echo: dict[str, Any],
) -> Response:
    """Streams the rest of the reply whose id is in the path."""
    refuse_if_full(request)

    async def handle(respond: Respond) -> None:
        async with service.records.follow(id_of(request), request.user) as reply:
            if reply.view.form not in formatters:
                message = "A request to embed or to rerank has no events."
                raise RequestError(message, status=409, code="cannot_resume")
            reply.echo, formatter = echo, formatters[reply.view.form]
            headers = {"X-Request-Id": reply.id, "Cache-Control": "no-store"}
            frames = streams.resumed_frames(reply, formatter, after)
            if reply.is_complete:
                # An EventSource reconnects after every stream, until it gets a 204 or an error.
                body = b"".join([frame async for frame in frames])
                await respond(Response(body, 200 if body else 204, headers, "text/event-stream"))
            else:
                frames = streams.with_errors(frames, formatter)
                seconds = service.config.keep_alive_seconds
                idle_event = partial(streams.idle_frame, reply, formatter)
                await respond(event_stream(frames, headers, seconds, _KEEP_ALIVE, idle_event))

    return WhileConnected(handle)


def id_of(request: Request) -> str:
    request_id: str = request.path_params["id"]
    if not REQUEST_ID.fullmatch(request_id):
        raise request_not_found()
    return request_id
