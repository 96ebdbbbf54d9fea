"""Describes a running fleet from outside, in the same way for a release and for today's code."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

# Labels whose values name a model, a process or a key, and so differ from fleet to fleet.
_FREE_LABELS = {"model", "worker", "name", "draft_model", "key", "reason", "le"}


def request_fields(gateway):
    """Returns the fields of each route's body, by "METHOD PATH", from the OpenAPI description.

    A field reads `messages[].role: string`, `priority = low` or `messages is required`.
    """
    description = gateway.get("/openapi.json")

    def fields(schema, path):
        if reference := schema.get("$ref"):
            schema = description["components"]["schemas"][reference.rpartition("/")[2]]
        for choice in schema.get("anyOf", []):
            yield from fields(choice, path)
        if "enum" in schema:
            yield from (f"{path} = {value}" for value in schema["enum"])
        elif path and "anyOf" not in schema:
            yield f"{path}: {schema.get('type', 'any')}"
        prefix = path and f"{path}."
        yield from (f"{prefix}{name} is required" for name in schema.get("required", []))
        for name, inner in schema.get("properties", {}).items():
            yield from fields(inner, prefix + name)
        if schema.get("items"):
            yield from fields(schema["items"], f"{path}[]")

    def body_fields(operation):
        body = operation.get("requestBody")
        return (
            sorted(set(fields(body["content"]["application/json"]["schema"], ""))) if body else []
        )

    return {
        f"{method.upper()} {path}": body_fields(operation)
        for path, operations in description["paths"].items()
        for method, operation in operations.items()
    }


def metrics(gateway):
    """Returns each page's series, such as `counter paceline_requests_total model outcome=stop`."""

    def series(page):
        for family in text_string_to_metric_families(gateway.http.get(page).text):
            for sample in family.samples:
                labels = (k if k in _FREE_LABELS else f"{k}={v}" for k, v in sample.labels.items())
                yield " ".join([family.type, sample.name, *sorted(labels)])

    return {page: sorted(set(series(page))) for page in ("/metrics", "/metrics/fleet")}


def channel_kinds(redis):
    """Returns the channels that someone listens to, less the name at the end of each."""
    return sorted({re.match(r"[^:]*:[^:]*", name.decode())[0] for name in redis.pubsub_channels()})


def reply_to(gateway, path, key):
    """Returns the JSON of a GET, or a list of its events' JSON if it is a stream."""
    response = gateway.http.get(path, headers={"Authorization": f"Bearer {key}"})
    assert response.status_code == 200, response.text
    if "event-stream" not in response.headers["Content-Type"]:
        return response.json()
    return list(map(json.loads, re.findall(r"(?m)^data: ({.*)$", response.text)))
