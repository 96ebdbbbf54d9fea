"""Each of llama.cpp's chat templates: what it renders as a reply, its format must read back."""

import copy
import functools
import json
import random
import re

import jsonschema
import pytest

from gateway.output.grammar import constrain
from gateway.output.syntax import Syntax
from gateway.prompt.chat import Chat, ChatRenderer, Tokens
from gateway.prompt.overlap import common_start
from gateway.request import Format, Tool, Tools
from tests.gateway.output.test_grammar import allows, wander
from tests.gateway.output.test_parser import parse, split
from tests.support.processes import ROOT
from tests.support.requests import user
from tests.support.tools import TEMPLATES

SOURCES = {path.stem: path.read_text() for path in sorted(TEMPLATES.glob("*.jinja"))}
WITH_CALLS = [name for name, source in SOURCES.items() if "tool_calls" in source]
# These have no way to write a second call into one reply, so two calls take two replies.
ONE_CALL = re.compile("meta-llama|GigaChat|gpt-oss")
# It writes a double quote within a string as it is, so that the string seems to end there.
UNREADABLE = "LFM2.5-VL"
# These do not render text before calls as content.
DROPS_TEXT = re.compile(
    "meta-llama|oss-120b|llm-jp|gemma-4|Hermes|Mistral-|R1|r1|Cohere2|r7b|2.5-VL|M1|glimmer|Solar"
)
# It moves the system message into the last message, if that is the user's.
MOVES_SYSTEM = "mistralai-Mistral-Nemo-Instruct-2407"
FOR_CHAT = [name for name in SOURCES if not re.search("tts|ASR|translate", name)]
# One of each shape.
SAMPLES = {
    "openai-gpt-oss-120b": "Harmony",
    "google-gemma-4-31B-it": "Gemma 4",
    "GLM-4.7-Flash": "GLM",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek",
    "deepseek-ai-DeepSeek-V4": "DeepSeek DSML",
    "Kimi-K2-Thinking": "Kimi K2",
    "Kimi-K3": "Kimi K3",
    "MiniMax-M2": "MiniMax",
    "MiniMax-M3": "MiniMax",
    "ByteDance-Seed-OSS": "Seed-OSS",
    "Qwen3.5-4B": "Qwen XML",
    "LFM2.5-Instruct": "LFM",
    "HuggingFaceTB-SmolLM3-3B": "generic",
    "thinkingmachines-Inkling": "the template's own",
}

# The tokens that end these models' replies. The formats are inferred without them.
ENDS = [
    *["<E>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|call|>", "<|return|>", "[e~["],
    *["<|calls|>", "<|end_of_text|>", "<turn|>", "<|tool_response>", "<seed:eos>", "<|role_end|>"],
    *["<|END_OF_TURN_TOKEN|>", "<|ifm|im_end|>", "<|end_of_msg|>", "<end_of_sentence>", "<sep>"],
    *["<SPECIAL_12>", "</assistant>", "<|content_model_end_sampling|>", "<|observation|>"],
    *["<\uff5cend\u2581of\u2581sentence\uff5c>", "<\uff5chy_eos:opensource\uff5c>", "<|user|>"],
    *["<|message_sep|>", "<|START_OF_TURN_TOKEN|>", "<|assistant_end|>", "<|end|>", "[Sunny"],
    *["<end_of_turn>", "<|assistant|>", "<|assistant_start|>"],
]
THINKING = {"enable_thinking": True, "reasoning_effort": "high"}
QUESTION = "Edit it"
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


def without_reminders(prompt, question):
    """Removes the generic format's repeats of the question, which is a pattern here."""
    return re.sub(f"\nUsing this result, [^:]*: {question}", "", prompt)


def written(name, later, last_word, tools=TOOLS):
    """Returns what a model writes after the question, cut out of the prompt of the next turn."""
    prompt, syntax = render(name, user(QUESTION), tools)
    grown = without_reminders(render(name, user(QUESTION) + later, tools)[0], re.escape(QUESTION))
    before, after = (each.rpartition(QUESTION)[2] for each in (prompt, grown))
    text = after.removeprefix(common_start(before, after))
    text = text.removeprefix("<|CHATBOT_TOKEN|>")  # Command R+ has instructions before this
    last = text.index(last_word)
    text = text[: min((at for end in ENDS if (at := text.find(end, last)) >= 0), default=None)]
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


def pieces_of(calls):
    return [piece for call in calls for piece in zip(("call", "arguments"), call, strict=True)]


def thought_in(syntax):
    return [("reasoning", THOUGHT)] if syntax.reasoning else []


def round_trip(name, calls, last_word):
    text, syntax = written(name, exchange(calls), last_word)
    for is_required in (False, True):
        tools = Tools(TOOLS, is_required=is_required)
        grammar, parsing = constrain(syntax, renderer_of(name).format.calls, tools, None)
        assert read_back(parsing, text) == thought_in(syntax) + pieces_of(calls), text
        assert allows(grammar, text), text
    assert not allows(grammar, text.replace("path", "other"))


def test_the_docs_count_the_templates_and_list_those_that_fall_short():
    docs = " ".join((ROOT / "docs/tools.md").read_text().split())
    assert f"{len(WITH_CALLS)} templates" in docs
    assert UNREADABLE in docs


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_rendered_reply_with_reasoning_and_two_calls_is_allowed_and_parsed_back(name):
    assert renderer_of(name).format.name != "generic"
    if ONE_CALL.search(name):
        round_trip(name, CALLS[:1], "done")
        round_trip(name, CALLS[1:], "Lastword")
    elif name == UNREADABLE:
        round_trip(name, [("edit_file", FIRST | {"path": "a"}), CALLS[1]], "Lastword")
    else:
        round_trip(name, CALLS, "Lastword")


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_rendered_answer_is_parsed_back_without_its_markers(name):
    answer = '{"a": "Lastword"}'
    reply = {"role": "assistant", "content": answer, "reasoning_content": THOUGHT}
    text, syntax = written(name, [reply], "Lastword")
    calls, expected = renderer_of(name).format.calls, [*thought_in(syntax), ("content", answer)]
    assert read_back(syntax, text) == expected, text
    for format in (None, Format("response_format", {"type": "object"})):
        grammar, parsing = constrain(syntax, calls, Tools(TOOLS[:1]), format)
        assert read_back(parsing, text) == expected, text
        assert allows(grammar, text), text


@pytest.mark.parametrize("name", [name for name in WITH_CALLS if not DROPS_TEXT.search(name)])
def test_text_before_a_call_is_content(name):
    text, syntax = written(name, exchange(CALLS[1:], TEXT), "Lastword")
    grammar, parsing = constrain(syntax, renderer_of(name).format.calls, Tools(TOOLS), None)
    expected = [*thought_in(syntax), ("content", TEXT), *pieces_of(CALLS[1:])]
    assert read_back(parsing, text) == expected, text
    assert allows(grammar, text), text


@pytest.mark.parametrize("name", FOR_CHAT)
def test_each_step_of_an_agent_extends_the_prompt_of_the_last(name):
    messages = [{"role": "system", "content": "Be brief"}, *user(QUESTION)]
    last_word, before = QUESTION, render(name, messages)[0]
    for step in range(3):
        messages += exchange(CALLS, TEXT * (step == 1), start=2 * step)
        after = render(name, messages)[0]
        kept = before[: before.rindex(last_word)]
        assert after.startswith(kept) or name == MOVES_SYSTEM
        assert (after.count("Lastword"), after.count("Sunny")) == (step + 1, 2 * step + 2)
        last_word, before = "Sunny", after
    assert "Edits a file" in after
    messages += [{"role": "assistant", "content": "Finished"}, *user("Thanks")]
    assert re.search("(?s)Sunny.*Finished.*Thanks", render(name, messages)[0])


@pytest.mark.parametrize("name", SAMPLES)
def test_whatever_a_formats_grammar_allows_is_parsed_as_valid_calls(name):
    short = {"type": "string", "maxLength": 4}
    point = {"type": "object", "properties": {"x": {"type": "boolean"}, "y": short}}
    properties = {
        "a": short,
        "b": {"type": "integer", "minimum": 0, "maximum": 9},
        "c": {"anyOf": [{"enum": ["{name}", "z"]}, {"type": "null"}]},
        "d": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
    }
    schema = {"properties": properties, "required": ["c"], "$defs": {"Point": point}}
    format = renderer_of(name).format
    tools = Tools([Tool("f", "", schema, is_strict=True)], is_required=True, is_parallel=False)
    grammar, syntax = constrain(Syntax(content=format.content), format.calls, tools, None)
    keys = set()
    for seed in range(12):
        call, (_, arguments) = read_back(syntax, wander(grammar, seed))
        assert call == ("call", "f")
        jsonschema.validate(arguments, schema)
        keys |= arguments.keys()
    assert keys == properties.keys()


@pytest.mark.parametrize(("name", "family"), SAMPLES.items())
def test_a_format_is_named_for_its_family(name, family):
    assert renderer_of(name).description.startswith(family)


@pytest.mark.parametrize("name", ["GLM-4.7-Flash", "LFM3", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"])
def test_earlier_reasoning_stays_if_a_template_has_a_switch_for_that(name):
    reply = {"role": "assistant", "content": "So", "reasoning_content": THOUGHT}
    messages = [*user(QUESTION), reply, *user("Thanks")]
    assert render(name, messages)[0].startswith(render(name, user(QUESTION))[0] + THOUGHT)
    assert THOUGHT not in render(name, messages, variables={"preserve_reasoning": False})[0]
