"""Finding reasoning and tool calls in a reply."""

from itertools import groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.output.parser import ReplyParser
from gateway.output.syntax import Syntax
from tests.support.tools import PARIS, TWO_CALLS, hermes_call

THINK = ("<think>", "</think>")
HERMES = Syntax(reasoning=THINK, style="hermes", openers=("<tool_call>",))
XML = Syntax(style="qwen_xml", openers=("<tool_call>",), bare_parameters={"f": ["a"]})
LLAMA = Syntax(style="llama3", openers=("<|python_tag|>", '{"name": "'), calls_come_first=True)
MISTRAL = Syntax(style="mistral_list", openers=("[TOOL_CALLS]",))
ARGS = Syntax(reasoning=("[THINK]", "[/THINK]"), style="mistral_args", openers=("[TOOL_CALLS]",))
TRICKY = r'{"a": "}\"</tool_call>\\", "b": {"name": "x", "arguments": {}}}'


def call(name, arguments):
    return [("call", name), ("arguments", arguments)]


CASES = [
    (HERMES, " plain <b> \n", [("content", " plain <b> \n")]),
    (HERMES, "<think>\nhm\n</think>\n\nSo", [("reasoning", "hm"), ("content", "So")]),
    (HERMES, "<think>\n\n</think>\n\nSo", [("content", "So")]),
    (HERMES, "<think>a <tool_call> b</thi", [("reasoning", "a <tool_call> b</thi")]),
    (HERMES, "Say <think>x</think>", [("content", "Say <think>x</think>")]),
    (HERMES, "ends in <tool_", [("content", "ends in <tool_")]),
    (
        Syntax(reasoning=THINK, is_reasoning=True),
        "hm</think>So",
        [("reasoning", "hm"), ("content", "So")],
    ),
    (
        HERMES,
        TWO_CALLS,
        [("content", "Let me look."), *call("weather", PARIS), *call("clock", "{}")],
    ),
    (HERMES, hermes_call("f", TRICKY), call("f", TRICKY)),
    (HERMES, hermes_call("f", PARIS)[:51], call("f", '{"city": "Pa')),
    (
        XML,
        '<tool_call>\n<function=f>\n<parameter=a>\nsay "é"\n\n</parameter>\n<parameter=b>\n[1]\n'
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
        [*call("f", r'{"a": "say \"é\"\n", "b": [1]}'), *call("g", "{}")],
    ),
    (LLAMA, f'<|python_tag|>{{"name": "f", "parameters": {PARIS}}}', call("f", PARIS)),
    (LLAMA, ' {"name": "f", "parameters": {}}', call("f", "{}")),
    (LLAMA, 'Use {"name": "f"}', [("content", 'Use {"name": "f"}')]),
    (
        MISTRAL,
        '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a"}, {"name": "g", "arguments": {}}]',
        [*call("f", "{}"), *call("g", "{}")],
    ),
    (
        ARGS,
        f"[THINK]hm[/THINK][TOOL_CALLS]f[ARGS]{PARIS}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{{}}",
        [("reasoning", "hm"), *call("f", PARIS), *call("g", "{}")],
    ),
]


def parse(syntax, parts):
    parser = ReplyParser(syntax)
    pieces = [piece for part in parts for piece in parser.add(part)] + parser.add("", is_last=True)
    runs = groupby(pieces, key=lambda piece: piece.kind)
    return [(kind, "".join(piece.text for piece in run)) for kind, run in runs]


def split(text, cuts):
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]


@pytest.mark.parametrize(("syntax", "text", "expected"), CASES)
@given(cuts=st.lists(st.integers(0, 200), max_size=30))
def test_a_reply_is_parsed_alike_however_it_is_split(syntax, text, expected, cuts):
    assert parse(syntax, split(text, [cut for cut in cuts if cut < len(text)])) == expected


FRAGMENTS = [
    *["<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"],
    *['{"name": "f", "arguments": ', "f[ARGS]", "<function=f>", "<parameter=a>\n", "</function>"],
    *["\n</parameter>", "<parameter=b>\n", "<|python_tag|>", *'{}"\\<[ \na한'],
]


@pytest.mark.parametrize("syntax", [HERMES, XML, LLAMA, MISTRAL, ARGS], ids=lambda s: s.style)
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=25))
def test_any_text_is_parsed_alike_whole_by_fragments_and_by_characters(syntax, fragments):
    for start in ("", syntax.openers[0]):
        text = start + "".join(fragments)
        assert parse(syntax, [text]) == parse(syntax, [start, *fragments]) == parse(syntax, text)


def test_text_is_emitted_as_soon_as_it_cannot_be_a_tag():
    parser = ReplyParser(HERMES)
    assert parser.add("Hi <") == [("content", "Hi")]
    assert parser.add("b>") == [("content", " <b>")]
    assert parser.add('<tool_call>\n{"name": "f", "arguments": {"a') == call("f", '{"a')
