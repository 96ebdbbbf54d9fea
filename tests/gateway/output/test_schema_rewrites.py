"""Schemas that generators write, and that llguidance takes only once they are rewritten."""

import json

import jsonschema
import pytest
from llguidance import LLMatcher

from gateway.output.schema import json_rule
from tests.gateway.output.test_grammar import allows, wander

DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
COLOUR = {"$defs": {"Colour": {"title": "Colour", "type": "string", "enum": ["r", "g", "b"]}}}
A_COLOUR, COUNT = {"$ref": "#/$defs/Colour"}, {"type": "integer"}


def text(pattern):
    return {"type": "string", "pattern": pattern, "maxLength": 12}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def mapping(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": COUNT} | COLOUR


TREE = {"oneOf": [{"$ref": "#/$defs/Leaf"}, {"$ref": "#/$defs/Pair"}]}

# Each schema, a value that it must allow, and one that it must not.
CASES = [
    (text(DECIMAL + r"\d*\.?\d*$"), "-12.50", "."),
    (text(DECIMAL + r"\d*\.?\d{0,2}0*$"), "1234.56", "1.234"),
    (text(DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"), "123.45", "1234.5"),
    (text(DECIMAL + r"(?:\d{0,4}|(?=[\d.]{1,5}0*$)\d{0,4}\.\d{0,4}0*$)"), "0.1234", "12.345"),
    (text(r"^(?=.*[A-Z])(?=.*\d)\w{4,}$"), "abC1", "abcd1"),
    (text(r"^(?!\s*$)[a ]+"), " a", "  "),
    (text(r"^(?!ab)(?!.*c)(?!$)[abc]*$"), "aab", "abb"),
    (text(r"^(?![0-9.])[a1.]+$"), "a1", "1a"),
    (text(r"^{[^[\]]+}[^]\Z"), "{a}\n", "{[}x"),
    (text(r"^[^]]+$"), "ab", "a]"),
    ({"type": "array", "items": COUNT, "maxItems": 1, "uniqueItems": True}, [1], [1, 1]),
    (
        {"type": "array", "items": A_COLOUR, "minItems": 1, "uniqueItems": True} | COLOUR,
        ["b", "r"],
        ["r", "r"],
    ),
    (mapping(A_COLOUR), {"r": 1, "b": 2}, {"x": 1}),
    (mapping({"maxLength": 3}), {"abc": 1}, {"abcd": 1}),
    (mapping({"type": "string", "pattern": "^k[0-9]{4}$"}), {"k1234": 1}, {"k": 1}),
    ({"anyOf": [{"not": {}}, COUNT]}, 1, "a"),
    ({"not": {"type": "null"}}, "a", None),
    (COUNT | {"minimum": -(2**63), "maximum": 2**63 - 1}, -(2**53), 2**63),
    ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 0}, -1.5, 1),
    (record(a=COUNT) | {"unevaluatedProperties": False}, {"a": 1}, {"a": 1, "b": 2}),
    (
        TREE | {"$defs": {"Leaf": record(n=COUNT), "Pair": record(next=TREE)}},
        {"next": {"n": 1}},
        {"n": 1, "next": {"n": 1}},
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES, ids=range(len(CASES)))
def test_a_rewritten_schema_allows_usual_values_and_no_invalid_one(schema, good, bad):
    grammar = f"start: {json_rule(schema)}"
    assert allows(grammar, json.dumps(good))
    assert not allows(grammar, json.dumps(bad))
    if "[^]\\Z" not in schema.get("pattern", ""):  # Python cannot read this spelling
        for seed in range(5):
            jsonschema.validate(json.loads(wander(grammar, seed)), schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "maxItems": 2, "uniqueItems": True}, "uniqueItems"),
        ({"items": {"enum": list(range(7))}, "uniqueItems": True}, "uniqueItems"),
        (text("^(?=a)b|c"), "look-around"),
        (text("^(?=a)?b"), "look-around"),
        (text("^(?!a+b)"), "look-around"),
        (record(a=COUNT) | {"propertyNames": {"maxLength": 0}}, "propertyNames"),
        ({"oneOf": [record(a=COUNT), record(a=COUNT, b=COUNT)]}, "oneOf"),
        ({"allOf": [record(a=COUNT)], "unevaluatedProperties": False}, "unevaluatedProperties"),
    ],
)
def test_what_a_rewrite_would_loosen_is_still_refused(schema, cause):
    assert cause in LLMatcher.validate_grammar(f"start: {json_rule(schema)}").partition("1 |")[0]
