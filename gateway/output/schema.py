"""Rewrites a caller's JSON schema for llguidance, and loosens it only if told to."""

import json
from collections.abc import Iterator
from typing import Any

from gateway.output.keywords import lists_its_properties, rewrite_keywords
from gateway.output.patterns import enforceable

# Any other `format` is a mere annotation, which llguidance would refuse.
_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri".split()  # noqa: SIM905
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_ITEMS = ("items", "prefixItems", "additionalItems")
_NESTED = (*_ITEMS, "additionalProperties", "anyOf", "oneOf", "allOf")
# With one spacing, the text between two values is forced, and a model cannot loop on whitespace.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance's parser keeps four items for each optional property that may come next, and a worker
# allows 10,000. Validation does not find that out, and a worker only after seconds of compiling.
_MAX_OPTIONAL = 2500


def json_rule(schema: Any, *, is_lenient: bool = False, has_patterns: bool = True) -> str:
    """Returns a Lark rule's body. With `is_lenient`, unenforceable keywords are ignored."""
    schema = json.loads(json.dumps({} if schema is True else schema))
    if not isinstance(schema, dict):
        raise ValueError("a schema must be an object")
    for node in list(_nodes(schema)):
        rewrite_keywords(node, schema)
    nodes = list({id(node): node for node in _nodes(schema)}.values())  # a rewrite may share some
    if problem := next(filter(None, map(too_many_optional, nodes)), None):
        raise ValueError(problem)
    can_close = not any(map(_combines_objects, nodes))
    for node in nodes:
        if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
            del node["format"]
        if not has_patterns:
            node.pop("pattern", None)
        _rewrite_pattern(node)
        if can_close and lists_its_properties(node):
            node["additionalProperties"] = False  # or a model would make up more
    options = {"lenient": is_lenient, "json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | options})


def too_many_optional(node: dict[str, Any]) -> str | None:
    """Returns the problem if an object has more optional properties than a worker can follow."""
    properties, required = node.get("properties"), node.get("required")
    names = set(properties) if isinstance(properties, dict) else set()
    count = len(names.difference(map(str, required if isinstance(required, list) else ())))
    problem = f"an object has {count} optional properties, and may have {_MAX_OPTIONAL}"
    return problem if count > _MAX_OPTIONAL else None


def _rewrite_pattern(node: dict[str, Any]) -> None:
    if isinstance(node.get("pattern"), str) and isinstance(node.get("allOf", []), list):
        node["pattern"], *others = enforceable(node["pattern"])
        if others:
            node["allOf"] = node.get("allOf", []) + [{"pattern": other} for other in others]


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
    """Whether a schema combines objects, so that closing one would change what the others mean."""
    has_own = bool(node.keys() & {"properties", "required"})
    return bool(node.keys() & {"allOf", "oneOf"} or (has_own and node.keys() & {"anyOf", "$ref"}))
