"""Each of llama.cpp's chat templates: what it renders as a reply, its format must read back."""

import copy
import functools
import json
import random
import re

import pytest

from gateway.output.grammar import constrain
from gateway.prompt.chat import Chat, ChatRenderer, Tokens
from gateway.prompt.overlap import common_start
from gateway.request import Tool, Tools
from tests.gateway.output.test_grammar import allows
from tests.gateway.output.test_parser import parse, split
from tests.support.requests import user
from tests.support.tools import TEMPLATES

SOURCES = {path.stem: path.read_text() for path in sorted(TEMPLATES.glob("*.jinja"))}
WITH_CALLS = [name for name, source in SOURCES.items() if "tool_calls" in source]
# These have no way to write a second call into one reply, so two calls take two replies.
ONE_CALL = re.compile("meta-llama|GigaChat|gpt-oss")

# The tokens that end these models' replies. The formats are inferred without them.
ENDS = [
    *["<E>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|call|>", "<|return|>", "[e~["],
    *["<|calls|>", "<|end_of_text|>", "<turn|>", "<|tool_response>", "<seed:eos>", "<|role_end|>"],
    *["<|END_OF_TURN_TOKEN|>", "<|ifm|im_end|>", "<|end_of_msg|>", "<end_of_sentence>", "<sep>"],
    *["<SPECIAL_12>", "</assistant>", "<|content_model_end_sampling|>", "<|observation|>"],
    *["<\uff5cend\u2581of\u2581sentence\uff5c>", "<\uff5chy_eos:opensource\uff5c>", "<|user|>"],
    *["<|message_sep|>", "<|START_OF_TURN_TOKEN|>", "<|assistant_end|>", "<|end|>", "[Sunny"],
    *["<end_of_turn>"],
]
THINKING = {"enable_thinking": True, "reasoning_effort": "high"}
THOUGHT, TEXT = "The user wants <b>two</b> things.\nSo be it.", "Let me look."

EDIT = {"old": {"type": "string"}, "line": {"type": "integer"}}
PROPERTIES = {
    "path": {"type": "string"},
    "limit": {"type": "integer"},
    "mode": {"type": "string", "enum": ["fast", "slow"]},
    "force": {"type": "boolean"},
    "digits": {"type": "string"},
    "edits": {"type": "array", "items": {"type": "object", "properties": EDIT}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
TOOLS = [Tool("edit_file", "Edits a file", PARAMETERS), Tool("edit", "Edits", PARAMETERS)]
# Neither the arguments nor the nested properties are in the schema's order.
FIRST = {
    "force": True,
    "path": 'say "é" {\n  a < b\n} done',
    "edits": [{"line": 3, "old": "x, y"}, {"old": "7"}],
    "digits": "42",
    "limit": -5,
}
CALLS = [("edit_file", FIRST), ("edit", {"mode": "slow", "path": "Lastword"})]


@functools.cache
def renderer_of(name):
    return ChatRenderer(SOURCES[name], Tokens("<B>", "<E>", ends=["<E>"]))


def render(name, messages, tools=TOOLS, variables=THINKING):
    chat = Chat(copy.deepcopy(messages), [tool.definition for tool in tools], variables)
    return renderer_of(name).render(chat, None)


def exchange(calls, text="", start=0):
    """Returns a reply with reasoning and calls, and their results."""
    made = [
        {"id": f"call_{at}", "type": "function", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls, start)
    ]
    reply = {"role": "assistant", "content": text, "reasoning_content": THOUGHT, "tool_calls": made}
    return [reply, *({"role": "tool", "content": "Sunny", "tool_call_id": c["id"]} for c in made)]


def written(name, later, last_word, tools=TOOLS):
    """Returns what a model writes after the question, cut out of the prompt of the next turn."""
    prompt, syntax = render(name, user("Edit it"), tools)
    before, after = (
        p.rpartition("Edit it")[2]
        for p in (prompt, render(name, user("Edit it") + later, tools)[0])
    )
    text = after.removeprefix(common_start(before, after))
    text = text.removeprefix("<|CHATBOT_TOKEN|>")  # Command R+ has instructions before this
    last = text.index(last_word)
    text = text[: min(at for end in ENDS if (at := text.find(end, last)) >= 0)]
    if THOUGHT not in text and syntax.reasoning:  # the template leaves it out of later turns
        opening, closing = syntax.reasoning
        text = text.lstrip().removeprefix(opening).lstrip().removeprefix(closing)
        text = ("" if syntax.is_reasoning else opening) + THOUGHT + closing + text
    return text.rstrip(), syntax


def read_back(syntax, text):
    """Parses a text whole, by characters and in random parts, which must all agree."""
    rng = random.Random(text)
    splits = [text, *(split(text, rng.sample(range(len(text)), 9)) for _ in range(5))]
    pieces = parse(syntax, [text])
    assert all(parse(syntax, parts) == pieces for parts in splits)
    return [(kind, json.loads(it) if kind == "arguments" else it.strip()) for kind, it in pieces]


def test_all_the_templates_are_there():
    assert len(WITH_CALLS) > 60


# It writes a quote within a string as it is, so that the string seems to end there.
UNREADABLE = "LFM2.5-VL"


@pytest.mark.parametrize("name", [name for name in WITH_CALLS if name != UNREADABLE])
def test_a_rendered_reply_with_reasoning_and_calls_is_allowed_and_parsed_back(name):
    format = renderer_of(name).format
    assert format.name != "generic"
    for calls in [[call] for call in CALLS] if ONE_CALL.search(name) else [CALLS]:
        text, syntax = written(name, exchange(calls), "Lastword" if CALLS[1] in calls else "done")
        expected = [("reasoning", THOUGHT)] if syntax.reasoning else []
        expected += [p for call in calls for p in zip(("call", "arguments"), call, strict=True)]
        for is_required in (False, True):
            tools = Tools(TOOLS, is_required=is_required)
            grammar, parsing = constrain(syntax, format.calls, tools, None)
            assert read_back(parsing, text) == expected, text
            assert allows(grammar, text), text
        assert not allows(grammar, text.replace("path", "other"))
