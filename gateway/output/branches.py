"""Takes a tool's JSON schema apart, as far as a grammar for its arguments needs."""

from typing import Any, NamedTuple

from gateway.output.literals import type_of
from gateway.output.schema import too_many_optional

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
COMBINING = frozenset({"anyOf", "oneOf", "allOf", "$ref"})

_ANNOTATIONS = {"description", "title", "default", "examples", "$schema", "$comment", "deprecated"}
_DEEPEST = 16  # references and unions within each other
_UNBOUNDED = 2**31 - 1  # as a length, which no reply reaches
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_TYPES = ("string", "number", "integer", "boolean", "null", "object", "array")
_COUNTS = {"array": ("minItems", "maxItems"), "string": ("minLength", "maxLength")}


class Members(NamedTuple):
    required: dict[str, Any]
    optional: dict[str, Any]
    others: Any = None  # the schema of properties that are not listed, if there may be any


class Branches:
    """Reads the parts of one schema. Unless it `is_strict`, unknown keywords are ignored."""

    def __init__(self, root: Schema, *, is_strict: bool) -> None:
        self._root, self._is_strict = root, is_strict

    def of(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Returns a schema's alternatives, each of one type where that can be told."""
        given = schema if isinstance(schema, dict) else {}
        schema = {k: v for k, v in given.items() if k not in _ANNOTATIONS and k not in DEFINITIONS}
        if depth < _DEEPEST and (choices := self._choices(schema)):
            branches = [branch for choice in choices for branch in self.of(choice, depth + 1)]
            # Zod writes an optional value as a union with a schema that nothing matches.
            return [branch for branch in branches if branch.get("not") != {}] or branches
        return [schema]

    def is_untyped(self, branch: Schema) -> bool:
        """Whether a value may be of any type: the schema names none, or none that JSON has."""
        is_typed = branch.get("type") in _TYPES or branch.keys() & {"properties", "items"}
        return not is_typed and self._has_only(branch, set())

    def members(self, branch: Schema) -> Members | None:
        """Returns the properties of an object that lists them, and else None."""
        properties, required = branch.get("properties"), branch.get("required") or []
        is_listed = isinstance(properties, dict) and isinstance(required, list)
        if branch.get("type", "object") != "object" or not is_listed or too_many_optional(branch):
            return None
        if not self._has_only(branch, _OBJECT_KEYWORDS) or "patternProperties" in branch:
            return None
        listed = {k: v for k, v in branch["properties"].items() if v is not False}
        needed = {key: listed.get(key, {}) for key in map(str, required)}
        optional = {key: each for key, each in listed.items() if key not in needed}
        others = branch.get("additionalProperties", False)
        return Members(needed, optional, None if others is False else others)

    def all_members(self, schema: Any, depth: int = 0) -> Members:
        """Returns the properties of all the objects that a schema combines, in whatever way. Only
        those that every alternative requires are required."""
        found = []
        for branch in self.of(schema):
            own = {key: value for key, value in branch.items() if key in _OBJECT_KEYWORDS}
            members = self.members({"properties": {}} | own) or Members({}, {}, others={})
            lists = (branch.get(key) for key in sorted(COMBINING) if depth < _DEEPEST)
            parts = [part for each in lists if isinstance(each, list) for part in each]
            inner = [self.all_members(part, depth + 1) for part in parts]
            found.append(_joined([members, *inner], set(members.required)))
        return _joined(found, set.intersection(*(set(each.required) for each in found)))

    def counts(self, branch: Schema, kind: str) -> str | None:
        """Returns the bounds of a plain array's or string's length as "LEAST,MOST", else None."""
        least, most = _COUNTS[kind]
        bounds = branch.get(least, 0), branch.get(most, _UNBOUNDED)
        is_valid = all(type(bound) is int for bound in bounds) and 0 <= bounds[0] <= bounds[1]
        is_plain = self._has_only(branch, {"type", "items", least, most})
        if branch.get("type") != kind or not (is_valid and is_plain) or "prefixItems" in branch:
            return None
        return f"{bounds[0]},{bounds[1] if bounds[1] < _UNBOUNDED else ''}"

    def _has_only(self, branch: Schema, keywords: set[str]) -> bool:
        unknown = branch.keys() - keywords
        return not (unknown if self._is_strict else unknown & {*COMBINING, "enum"})

    def _choices(self, schema: Schema) -> list[Any]:
        """Takes one step: follows a reference, or splits a union. Returns [] if there is none."""
        match schema:
            case {"$ref": str(reference), **rest}:
                return _merged([self._target(reference)], rest)
            case {"allOf": [only], **rest}:
                return _merged([only], rest)
            case {"anyOf": list(choices), **rest}:
                return _merged(choices, rest)
            case {"oneOf": list(choices), **rest} if not self._is_strict:
                return _merged(choices, rest)
            case {"const": value, **rest}:
                return [rest | {"enum": [value]}]
            case {"enum": list(values)} if not isinstance(schema.get("type"), str):
                kinds = dict.fromkeys(map(type_of, values))
                return [
                    schema | {"type": kind, "enum": [v for v in values if type_of(v) == kind]}
                    for kind in kinds
                ]
            case {"type": list(kinds)} if all(isinstance(kind, str) for kind in kinds):
                return [schema | {"type": kind} for kind in kinds]
        return []

    def _target(self, reference: str) -> Any:
        start, *steps = reference.split("/")
        found: Any = self._root if start == "#" else None
        for step in steps:
            found = found.get(step) if isinstance(found, dict) else None
        return found


def _joined(parts: list[Members], required: set[str]) -> Members:
    schemas: dict[str, list[Any]] = {}
    for part in parts:
        for key, schema in (part.required | part.optional).items():
            known = schemas.setdefault(key, [])
            known += [schema] if schema and schema not in known else []
    listed = {key: {"anyOf": each} if each else {} for key, each in schemas.items()}
    return Members(
        {key: schema for key, schema in listed.items() if key in required},
        {key: schema for key, schema in listed.items() if key not in required},
        next((part.others for part in parts if part.others is not None), None),
    )


def _merged(choices: list[Any], rest: Schema) -> list[Schema]:
    """Adds `rest` to each choice. Returns [] if that would change what one of them means."""
    is_safe = all(
        isinstance(choice, dict)
        and all(choice.get(key, value) == value for key, value in rest.items())
        and not ("properties" in choice and "additionalProperties" in rest)
        for choice in choices
    )
    return [choice | rest for choice in choices] if is_safe else []
