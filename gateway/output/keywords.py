"""Rewrites the common uses of JSON schema keywords that llguidance lacks, in keywords that it has.

A rewritten schema may be stricter than the original, and is never looser. A use that cannot be
rewritten stays, for llguidance to refuse.
"""

import math
from itertools import permutations
from typing import Any

Schema = dict[str, Any]

_TYPES = ("null", "boolean", "object", "array", "number", "string")
_ANNOTATIONS = {"title", "description", "default", "examples"}
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "if", "contains", "dependentSchemas"}
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_MOST_ARRAYS = 2000  # every ordered choice from six options
_LARGEST_BOUND = 10**18  # llguidance computes with 64 bits


def rewrite_keywords(node: Schema, root: Schema) -> None:
    """Changes one node in place. `root` has the definitions that it may refer to."""
    _unique_items(node, root)
    _property_names(node, root)
    _exclusive_objects(node, root)
    _negation(node)
    _extreme_bounds(node)
    for keyword, plain in _UNEVALUATED.items():
        if keyword in node and not node.keys() & _APPLICATORS:
            node.setdefault(plain, node.pop(keyword))


def _unique_items(node: Schema, root: Schema) -> None:
    """Uniqueness forbids nothing in an array of one. Arrays of a few options are listed."""
    least, most = node.get("minItems", 0), node.get("maxItems", math.inf)
    if not (_is_number(least) and _is_number(most)):
        return
    if node.get("uniqueItems") is False or most <= 1:
        node.pop("uniqueItems", None)
    options = _resolved(node.get("items"), root).get("enum")
    if node.get("uniqueItems") is not True or not isinstance(options, list):
        return
    if node.keys() & {"enum", "prefixItems"} or len(options) > _MOST_ARRAYS:
        return
    # Python takes 1.0 for 1, as JSON Schema does, and True too, which is only stricter.
    options = [option for at, option in enumerate(options) if option not in options[:at]]
    sizes = [size for size in range(len(options) + 1) if least <= size <= most]
    if sum(math.perm(len(options), size) for size in sizes) <= _MOST_ARRAYS:
        node["enum"] = [list(each) for size in sizes for each in permutations(options, size)]
        del node["uniqueItems"]


def _property_names(node: Schema, root: Schema) -> None:
    """Names that are listed become properties, and other limits a pattern of properties."""
    names = node.get("propertyNames")
    if not isinstance(names, dict):
        return
    names = _resolved(names, root)
    limits = {key: names[key] for key in names.keys() - _ANNOTATIONS}
    if limits.pop("type", "string") != "string":
        return
    if limits:
        if node.keys() & {"properties", "patternProperties", *_APPLICATORS}:
            return
        values = node.get("additionalProperties", {})
        if limits.keys() == {"enum"} and isinstance(limits["enum"], list):
            texts = (name for name in limits["enum"] if isinstance(name, str))
            node["properties"] = dict.fromkeys(texts, values)
        elif pattern := _name_pattern(limits):
            node["patternProperties"] = {pattern: values}
        else:
            return
        node["additionalProperties"] = False
    del node["propertyNames"]


def _name_pattern(limits: Schema) -> str | None:
    if limits.keys() <= {"minLength", "maxLength"} and all(type(n) is int for n in limits.values()):
        return f"^.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"
    if limits.keys() == {"pattern"} and isinstance(limits["pattern"], str):
        return limits["pattern"]
    return _UUID if limits == {"format": "uuid"} else None


def _exclusive_objects(node: Schema, root: Schema) -> None:
    """A `oneOf` of objects is an `anyOf` once they are closed, if each of them then lacks a
    property that any other requires."""
    if not isinstance(node.get("oneOf"), list) or node.keys() & {"anyOf", "properties", "required"}:
        return
    branches = [_resolved(branch, root) for branch in node["oneOf"]]
    if not (1 < len(branches) <= 64 and all(map(lists_its_properties, branches))):
        return
    if any(
        b.keys() & _APPLICATORS or b.get("type", node.get("type")) != "object" for b in branches
    ):
        return
    if all(any(map(_is_constant, branch["properties"].values())) for branch in branches):
        return  # llguidance tells these apart by itself
    pairs = permutations(branches, 2)
    if all(set(other.get("required", ())) - one["properties"].keys() for one, other in pairs):
        for branch in branches:
            branch["additionalProperties"] = False
        node["anyOf"] = node.pop("oneOf")


def _is_constant(node: Any) -> bool:
    return isinstance(node, dict) and "const" in node


def _negation(node: Schema) -> None:
    """Zod writes an optional value as `anyOf` with `{"not": {}}`, which nothing matches."""
    if isinstance(node.get("anyOf"), list):
        node["anyOf"] = [False if branch == {"not": {}} else branch for branch in node["anyOf"]]
    negated = node.get("not")
    if "type" not in node and negated in [{"type": kind} for kind in _TYPES]:
        node["type"] = [kind for kind in _TYPES if {"type": kind} != negated]
        del node["not"]


def _extreme_bounds(node: Schema) -> None:
    """Narrows the bounds that generators write for a 64-bit integer or a double."""
    lows, highs = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
    for sign, keywords in ((-1, lows), (1, highs)):
        for keyword in keywords:
            if _is_number(node.get(keyword)) and sign * node[keyword] >= 2**63 - 1:
                node[keyword] = sign * _LARGEST_BOUND


def lists_its_properties(node: Schema) -> bool:
    """Whether an object names its properties, and says nothing to invite others."""
    properties, required = node.get("properties"), node.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    has_all = all(isinstance(name, str) and name in properties for name in required)
    is_open = node.keys() & {"patternProperties", "minProperties", "const", "enum"}
    return has_all and not is_open and node.get("additionalProperties", False) is False


def _resolved(node: Any, root: Schema) -> Schema:
    """Follows a bare `$ref` to one of the root's definitions. What is no object gives `{}`."""
    if not isinstance(node, dict):
        return {}
    match str(node.get("$ref")).split("/"):
        case ["#", place, name] if node.keys() <= {"$ref", *_ANNOTATIONS}:
            found = root[place].get(name) if isinstance(root.get(place), dict) else None
            return found if isinstance(found, dict) else node
    return node


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
