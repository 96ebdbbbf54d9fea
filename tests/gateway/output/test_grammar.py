"""The grammars that the gateway writes, as a worker follows them."""

import json

import jsonschema
import numpy as np
import pytest

from common.errors import RequestError
from gateway.output import formats
from gateway.output.grammar import constrain
from gateway.output.syntax import Syntax
from gateway.request import Format, Tool, Tools
from tests.gateway.output.test_parser import THINK, parse
from tests.support.scripted import BYTES, EOS
from tests.support.tools import CLOCK, PARIS, STYLES, TWO_CALLS, WEATHER, hermes_call
from worker.sampling.grammar import GrammarError

BOTH = [Tool(**WEATHER), Tool(**CLOCK)]
NUMBER = Format("response_format", {"type": "object", "properties": {"name": {"type": "integer"}}})
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
    r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
MAY_THINK = Syntax(reasoning=THINK)


def allows(grammar, text):
    constraint = BYTES.grammars.compile(grammar, []).result()
    try:
        for token in text.encode():
            if not constraint.mask(())[token]:
                return False
            constraint.append(token)
        return bool(constraint.mask(())[EOS])
    except GrammarError:
        return False


def grammar_of(tools=None, format=None, style="hermes", syntax=Syntax()):  # noqa: B008
    return constrain(syntax, formats.STYLES[style], tools, format)[0]


def wander(grammar, seed):
    """Returns a random text of the grammar, favouring tokens that close a string or object."""
    constraint, rng, text = (
        BYTES.grammars.compile(grammar, []).result(),
        np.random.default_rng(seed),
        b"",
    )
    weights = np.ones(EOS + 1)
    weights[[*b'"}]<[,', EOS]] = 30
    while not constraint.is_complete:
        chances = constraint.mask(())[: EOS + 1] * weights
        token = int(rng.choice(EOS + 1, p=chances / chances.sum()))
        if token == EOS:
            break
        constraint.append(token)
        text += bytes([token])
    return text.decode()


@pytest.mark.parametrize("style", STYLES)
def test_whatever_a_required_call_allows_is_parsed_as_valid_calls(style):
    grammar, syntax = constrain(
        Syntax(), formats.STYLES[style], Tools(BOTH, is_required=True), None
    )
    names, most = set(), 0
    for seed in range(40):
        pieces = parse(syntax, [wander(grammar, seed)])
        assert [kind for kind, _ in pieces] == ["call", "arguments"] * max(len(pieces) // 2, 1)
        for (_, name), (_, arguments) in zip(pieces[::2], pieces[1::2], strict=True):
            schema = WEATHER["parameters"] if name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(arguments), schema)
            names.add(name)
        most = max(most, len(pieces) // 2)
    assert names == {"weather", "clock"}
    assert (most > 1) == (style != "llama3")


CLOCK_CALLS = {
    "hermes": hermes_call("clock", "{}"),
    "qwen_xml": "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "llama3": '{"name": "clock", "parameters": {}}',
    "mistral_list": '[TOOL_CALLS][{"name": "clock", "arguments": {}, "id": "abcDEF123"}]',
    "mistral_args": "[TOOL_CALLS]clock[ARGS]{}",
}


@pytest.mark.parametrize(("style", "call"), CLOCK_CALLS.items())
@pytest.mark.parametrize("thought", ["", "<think>\nMaybe <tool_call> or {}\n</think>\n\n"])
def test_each_tool_choice_allows_what_it_should(style, call, thought):
    def allowed(tools, format=None):
        grammar = grammar_of(tools, format, style, MAY_THINK)
        tag = "<|python_tag|>" if format and style == "llama3" else ""
        texts = {"text": "No {tool} <b>", "call": tag + call, "json": '{"name": 1}'}
        texts["unknown"] = tag + call.replace("clock", "other")
        return {name for name, text in texts.items() if allows(grammar, thought + text)}

    assert allowed(Tools(BOTH)) == {"text", "json", "call"}
    assert allowed(Tools(BOTH, is_required=True)) == {"call"}
    assert allowed(Tools(BOTH, ["weather"], is_required=True)) == set()
    assert allowed(Tools(BOTH), NUMBER) == {"call", "json"}
    assert allowed(None, NUMBER) == {"json"}


def test_text_may_precede_calls_and_parallel_calls_can_be_forbidden():
    assert allows(grammar_of(Tools(BOTH)), TWO_CALLS)
    assert not allows(grammar_of(Tools(BOTH)), TWO_CALLS.replace('"days": 2', '"days": 20'))
    assert not allows(grammar_of(Tools(BOTH, is_parallel=False)), TWO_CALLS)
    assert allows(grammar_of(Tools(BOTH, is_parallel=False)), hermes_call("weather", PARIS))


def test_reasoning_that_the_prompt_opened_must_end_before_the_json():
    grammar = grammar_of(None, NUMBER, syntax=Syntax(reasoning=THINK, is_reasoning=True))
    assert allows(grammar, 'hm\n</think>\n\n{"name": 1}')
    assert not allows(grammar, '{"name": 1}')


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {}}, "type": "object"}, '{"a": 1}', '{"a": 1, "b": 2}'),
        ({"properties": {"a": {}}, "required": ["b"]}, '{"b": 1}', '{"a": 1}'),
        ({"allOf": [{"properties": {"a": {}}}, {"required": ["b"]}]}, '{"b": 1}', "{}"),
        ({"type": "string", "format": "binary"}, '"x"', "1"),
        ({"type": "string", "format": "date"}, '"2020-01-31"', '"x"'),
        ({"const": {"format": "x", "properties": {}}}, '{"format": "x", "properties": {}}', "{}"),
        ({"type": "array", "items": {"$ref": "#"}, "uniqueItems": False}, "[[], [[]]]", "[1]"),
        ({"definitions": {"n": {"enum": ["é"]}}, "$ref": "#/definitions/n"}, '"é"', '"e"'),
        ({}, "null", "nul"),
        ({"type": "object", "propertyNames": {"type": "string"}}, '{"a": 1}', "1"),
        ({"type": "string", "pattern": ZOD_EMAIL}, '"a.b@c.org"', '"a..b@c.org"'),
    ],
)
def test_schemas_as_people_write_them_work(schema, good, bad):
    grammar = grammar_of(format=Format("json_schema", schema))
    assert (allows(grammar, good), allows(grammar, bad)) == (True, False)


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": {"type": "string"}}}}},
        {"properties": {"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}}},
        {"additionalProperties": {"type": "string"}},
    ],
)
def test_qwens_parameters_follow_schemas_of_other_shapes(parameters):
    grammar, syntax = constrain(
        Syntax(), formats.QWEN_XML, Tools([Tool("f", "", parameters)]), None
    )
    call = "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>"
    text = f"<tool_call>\n{call}\n</tool_call>"
    assert allows(grammar, text)
    assert parse(syntax, [text]) == [("call", "f"), ("arguments", '{"a": "x"}')]


def test_gbnf_is_followed():
    gbnf = 'root ::= word ("," ws word)*  # a list\nword ::= [a-z]+ | "é"\nws ::= " "?\n'
    grammar = grammar_of(format=Format("grammar", gbnf=gbnf), syntax=MAY_THINK)
    assert [allows(grammar, text) for text in ("a, é,bc", "<think></think>a", "a,", "A")] == [
        1,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        (Format("p", {"type": "strin"}), "strin"),
        (Format("p", {"$ref": "#/$defs/none"}), "none"),
        (Format("p", {"$ref": "other.json"}), "other.json"),
        (Format("p", {"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Format("p", {"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (Format("p", {"enum": ["x" * 2**20]}), "1 MiB"),
        (Format("p", gbnf="root ::= other"), "other"),
        (Format("p", gbnf='root ::= ("a"'), r"\)"),
    ],
)
def test_a_bad_schema_or_grammar_is_a_400_that_names_the_cause(format, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        grammar_of(format=format)
    assert (refusal.value.status, refusal.value.param) == (400, "p")


def test_a_tool_that_cannot_be_enforced_fails_only_if_it_is_strict():
    parameters = {"properties": {"a": {"type": "string", "pattern": "(?!x)"}}}
    assert allows(grammar_of(Tools([Tool("f", "", parameters)])), hermes_call("f", '{"a": "y"}'))
    assert not allows(grammar_of(Tools([Tool("f", "", parameters)])), hermes_call("f", '{"a": 1}'))
    with pytest.raises(RequestError, match="The tool is f"):
        grammar_of(Tools([Tool("f", "", parameters, is_strict=True)]))


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize(
    ("arguments", "is_allowed"),
    [
        ('{"path": "a", "limit": 9, "offset": 5}', True),
        ('{"limit": 9, "next": {"limit": 1, "path": "b"}, "path": "a"}', True),
        ('{"more": {"y": 1, "other": 2, "x": 3}, "path": "a"}', True),
        ('{"more": {"x": "3"}, "path": "a"}', False),
        ('{"limit": 9}', False),
        ('{"path": "a", "limit": 9, "limit": 9}', False),
        ('{"path": "a", "next": {}}', False),
        ('{"path": "a", "other": 1}', False),
    ],
)
def test_arguments_come_in_any_order_and_once_each(arguments, is_allowed, is_strict):
    number = {"type": "integer"}
    more = {"properties": {"x": number, "y": number}, "additionalProperties": True}
    properties = {"path": {"type": "string"}, "offset": number, "limit": number, "more": more}
    parameters = {"properties": properties | {"next": {"$ref": "#"}}, "required": ["path"]}
    grammar = grammar_of(Tools([Tool("f", "", parameters, is_strict)]))
    assert allows(grammar, hermes_call("f", arguments)) == is_allowed


@pytest.mark.parametrize("required", [0, 64, 70])
def test_a_tool_may_have_more_arguments_than_the_grammar_has_bits_for(required):
    keys = [f"p{n}" for n in range(72)]
    parameters = {"properties": {key: {"const": 1} for key in keys}, "required": keys[:required]}
    grammar = grammar_of(Tools([Tool("f", "", parameters)]))
    order = [keys[71], *keys[63::-1], *keys[64:70]]
    assert allows(grammar, hermes_call("f", json.dumps(dict.fromkeys(order, 1))))
    assert allows(grammar, hermes_call("f", '{"p0": 1}')) == (required == 0)


CAT = {"properties": {"kind": {"const": "cat"}, "lives": {"type": "integer"}}, "required": ["kind"]}
CART = {"properties": {"kind": {"const": "cart"}, "load": {"type": "number"}}, "required": ["kind"]}
LABELS = {"type": "object", "additionalProperties": {"type": "string"}}


@pytest.mark.parametrize(
    ("choices", "good", "bad"),
    [
        ([CAT, CART], [{"lives": 9, "kind": "cat"}, {"kind": "cart", "load": 1.5}], {"kind": "c"}),
        ([CAT, CART], [{"load": 1, "kind": "cart"}], {"lives": 9, "kind": "cart"}),
        ([CAT, LABELS], [{"kind": "cat", "lives": 9}, {"k": "v"}], {"k": 1}),
        ([CAT, {"type": "integer"}, {"type": "number"}, {"type": "null"}], [1, 1.5, None], "a"),
        ([{"type": "array", "items": CAT, "minItems": 1}], [[{"kind": "cat"}] * 3], []),
    ],
)
def test_each_choice_of_a_union_can_be_written(choices, good, bad):
    grammar = grammar_of(Tools([Tool("f", "", {"properties": {"a": {"anyOf": choices}}})]))
    for value in (*good, bad):
        assert allows(grammar, hermes_call("f", json.dumps({"a": value}))) == (value is not bad)
