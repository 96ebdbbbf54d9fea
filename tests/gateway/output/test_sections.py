"""What a worker is told of a reply's syntax must agree with the parser and the grammar."""

import pytest

from gateway.output.grammar import constrain
from gateway.output.sections import reasoning_endings, sections_of
from gateway.request import Format, Tools
from tests.gateway.output.test_grammar import allows
from tests.gateway.output.test_parser import parse
from tests.gateway.prompt.test_templates import (
    CALLS,
    SAMPLES,
    TEXT,
    THOUGHT,
    TOOLS,
    WITH_CALLS,
    exchange,
    renderer_of,
    written,
)
from worker.slots.sections import Place, scan

ANSWER = '{"a": "Lastword"}'
REPLY = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
SHAPES = [name for name in WITH_CALLS if name in SAMPLES or renderer_of(name).format.content]


def content_of(sections, parts):
    place, content = Place(), ""
    for part in [*parts, None]:
        runs, place = scan(sections, place, part or "", has_ended=part is None)
        content += "".join(text for text, is_content in runs if is_content)
    return content


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_worker_and_the_parser_agree_on_what_is_content(name):
    calls = renderer_of(name).format.calls
    for later in ([REPLY], exchange(CALLS[1:]), exchange(CALLS[1:], TEXT)):
        text, syntax = written(name, later, "Lastword")
        for tools in (Tools(TOOLS[1:]), None) if later == [REPLY] else [Tools(TOOLS[1:])]:
            parsing = constrain(syntax, calls, tools, None)[1]
            expected = "".join(it for kind, it in parse(parsing, [text]) if kind == "content")
            if sections := sections_of(parsing):
                assert content_of(sections, [text]) == content_of(sections, text) == expected
            else:
                assert text == expected


@pytest.mark.parametrize("name", [name for name in SHAPES if renderer_of(name).format.reasoning])
def test_every_grammar_lets_an_answer_or_a_call_follow_a_forced_ending(name):
    format, schema = renderer_of(name).format, Format("format", {"type": "object"})
    text, syntax = written(name, exchange(CALLS[1:]), "Lastword")
    opening, closing = syntax.reasoning
    thought, call = ("" if syntax.is_reasoning else opening) + "Hm", text.partition(closing)[2]
    for tools, answer in ((None, schema), (Tools(TOOLS), None), (Tools(TOOLS), schema)):
        grammar, parsing = constrain(syntax, format.calls, tools, answer)
        reply = thought + reasoning_endings(parsing, must_call=False)[-1] + ANSWER
        assert allows(grammar, reply), reply
        assert parse(parsing, [reply]) == [("reasoning", "Hm"), ("content", ANSWER)]
    grammar, parsing = constrain(syntax, format.calls, Tools(TOOLS, is_required=True), None)
    first, *later = reasoning_endings(parsing, must_call=True)
    assert allows(grammar, thought + first + call)
    for ending in later:
        start = ending.removeprefix(closing).lstrip()
        assert allows(grammar, thought + ending + call[call.index(start) + len(start) :])
