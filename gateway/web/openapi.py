"""Routes that know their body's type, and the OpenAPI description that is made from them."""

import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

Handler = Callable[[Request], Awaitable[Response]]

_SCHEMAS = "#/components/schemas/{name}"


class Operation(Route):
    """A route for the OpenAPI description. Its handler's docstring is its summary there."""

    def __init__(self, method: str, path: str, handler: Handler, body: type | None = None) -> None:
        super().__init__(path, handler, methods=[method])
        self.method, self.body = method, body


get, post, delete = (partial(Operation, method) for method in ("GET", "POST", "DELETE"))


class ErrorDetails(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(msgspec.Struct):
    error: ErrorDetails


def describe(operations: Sequence[Operation]) -> dict[str, Any]:
    bodies = [ErrorBody, *dict.fromkeys(each.body for each in operations if each.body)]
    references, schemas = msgspec.json.schema_components(bodies, ref_template=_SCHEMAS)
    contents = {
        body: {"content": {"application/json": {"schema": reference}}}
        for body, reference in zip(bodies, references, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for each in operations:
        path, method = each.path_format, each.method.lower()
        entry = paths.setdefault(path, {})[method] = {
            "operationId": re.sub(r"\W+", "_", method + path).strip("_"),
            "summary": each.endpoint.__doc__,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in each.param_convertors
            ],
            "responses": {
                "200": {"description": "The answer, or its stream of server-sent events"},
                "default": {"description": "An error", **contents[ErrorBody]},
            },
        }
        if each.body:
            entry["requestBody"] = {"required": True, **contents[each.body]}
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Paceline", "version": version("paceline")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": keys},
        "security": [{}, *({name: []} for name in keys)],
    }
