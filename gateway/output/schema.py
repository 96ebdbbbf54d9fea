"""Readies a caller's JSON schema for llguidance. What the result allows, the schema allows too."""

import json
from collections.abc import Iterator
from typing import Any

# Any other `format` is a mere annotation, which llguidance would refuse.
_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri".split()  # noqa: SIM905
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_NESTED = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
)
_OPEN_ENDED = {"additionalProperties", "patternProperties", "minProperties"}
# With one spacing, the text between two values is forced, and a model cannot go on in blanks.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Any, *, is_lenient: bool = False) -> str:
    """A rule's body. If it `is_lenient`, keywords that cannot be enforced are ignored."""
    schema = json.loads(json.dumps({} if schema is True else schema))
    if not isinstance(schema, dict):
        raise ValueError("a schema must be an object")
    nodes = list(_nodes(schema))
    can_close = not any(map(_combines_objects, nodes))
    for node in nodes:
        if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
            del node["format"]
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if can_close and _lists_its_properties(node):
            node["additionalProperties"] = False  # or a model would make up more
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": is_lenient}})


def _nodes(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for each in node:
            yield from _nodes(each)
    elif isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            if keyword in _MAPS and isinstance(value, dict):
                yield from _nodes(list(value.values()))
            elif keyword in _NESTED:
                yield from _nodes(value)


def _combines_objects(node: dict[str, Any]) -> bool:
    """Then closing one object to further properties would change what the others mean."""
    has_own = bool(node.keys() & {"properties", "required"})
    return bool(node.keys() & {"allOf", "oneOf"} or (has_own and node.keys() & {"anyOf", "$ref"}))


def _lists_its_properties(node: dict[str, Any]) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    has_all = all(isinstance(name, str) and name in properties for name in required)
    return has_all and not node.keys() & (_OPEN_ENDED | {"const", "enum"})
