"""What models write besides what their templates render, and templates that nobody has seen."""

import json
import re

import pytest
from gguf import TokenType
from msgspec.structs import replace

from common.errors import RequestError
from common.model_file.gguf_header import GgufHeader
from common.protocol.capabilities import needs_of
from common.protocol.messages import Job
from gateway.output.grammar import constrain
from gateway.output.syntax import Syntax
from gateway.output.writer import write_calls
from gateway.prompt.chat import Chat, ChatRenderer, Tokens
from gateway.prompt.child import run_task
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.tasks import Prepare
from gateway.request import ChatPrompt, Format, Tool, Tools
from tests.gateway.output.test_grammar import allows
from tests.gateway.output.test_parser import parse
from tests.gateway.prompt.test_prompts import IM_START, card_of
from tests.gateway.prompt.test_templates import (
    CALLS,
    SAMPLES,
    SOURCES,
    THOUGHT,
    TOOLS,
    exchange,
    read_back,
    render,
    renderer_of,
    written,
)
from tests.support.requests import user
from worker.slots.slot import Slot
from worker.startup import load_worker_vocabulary

QWEN, OSS, GEMMA = "Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-4-31B-it"
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALLED = [("call", "edit"), ("arguments", {"path": "a"})]
AUTO = Tools(TOOLS)


def reply_to(name, text, tools=AUTO, format=None, **changes):
    """Returns a text's pieces, or None if the grammar does not allow it."""
    syntax = render(name, user("Hi"))[1]
    grammar, syntax = constrain(syntax, renderer_of(name).format.calls, tools, format)
    is_allowed = grammar is None or allows(grammar, text)
    return read_back(replace(syntax, **changes), text) if is_allowed else None


def qwen_call(name, **arguments):
    lines = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"


@pytest.mark.parametrize("tools", [AUTO, Tools(TOOLS, is_required=True)])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        (QWEN, qwen_call("edit", path="a")),
        (
            "GLM-4.7-Flash",
            "<tool_call>edit<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
        ),
    ],
)
def test_a_call_in_reasoning_that_was_not_closed_is_a_call(name, call, tools):
    assert reply_to(name, f"Hm\n\n{call}", tools) == [("reasoning", "Hm"), *CALLED]
    assert reply_to(name, f"Hm\n\n{call}".replace("edit", "other"), tools) is None
    assert reply_to(name, f"Hm\n\n{call}", None) == [("reasoning", f"Hm\n\n{call}")]


def test_reasoning_may_mention_the_tag_of_calls_even_when_it_stays_in_the_content():
    text = "Use <tool_call> now\n</think>\n\n" + qwen_call("edit", path="a")
    assert reply_to(QWEN, text) == [("reasoning", "Use <tool_call> now"), *CALLED]
    kept = [("content", "Use <tool_call> now\n</think>"), *CALLED]
    assert reply_to(QWEN, text, keeps_markers=True) == kept


@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>commentary to=functions.edit <|constrain|>json",
        "<|channel|>commentary to=functions.edit json",
        "<|channel|>analysis to=functions.edit",
        " to=functions.edit<|channel|>commentary<|constrain|>json",
    ],
)
def test_gpt_oss_may_address_a_tool_in_either_place_and_after_a_preamble(head):
    call = f'{head}<|message|>{{"path": "a"}}'
    preamble = "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant"
    assert reply_to(OSS, call) == CALLED
    expected = [("reasoning", "Hm"), ("content", "Wait"), *CALLED]
    assert reply_to(OSS, ANALYSIS + preamble + call) == expected


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("tools", [None, AUTO])
def test_a_reply_that_is_cut_after_any_tag_or_word_shows_no_part_of_a_marker(name, tools):
    answer = {"role": "assistant", "content": "Lastword", "reasoning_content": THOUGHT}
    text, syntax = written(name, exchange(CALLS[1:]) if tools else [answer], "Lastword")
    _, syntax = constrain(syntax, renderer_of(name).format.calls, tools, None)
    texts = {"reasoning": THOUGHT, "content": "" if tools else "Lastword"}
    for token in re.finditer(r"(]<]minimax\[>\[)?<[^<>]+>|\w+", text):
        cut = text[: token.end()]
        pieces = parse(syntax, [cut])
        assert pieces == parse(syntax, cut)
        assert all(it.strip() in texts[kind] for kind, it in pieces if kind in texts), cut


def test_a_format_applies_within_the_final_channel_unless_its_grammar_spells_the_channels():
    expected = [("reasoning", "Hm"), ("content", "7")]
    whole = ANALYSIS + FINAL + "7"
    for format in (
        Format("p", {"type": "integer"}),
        Format("p", gbnf="root ::= [0-9]"),
        Format("p", gbnf=f'root ::= "{whole}"'),
    ):
        assert reply_to(OSS, whole, None, format) == expected
        assert reply_to(OSS, "7", None, format) is None
        assert reply_to(OSS, ANALYSIS + FINAL + "x", None, format) is None


def test_gemma_4_may_open_a_thought_although_its_prompt_closed_one():
    syntax = render(GEMMA, user("Hi"), variables={})[1]
    assert parse(syntax, "<|channel>thought\n<channel|>Hello") == [("content", "Hello")]


def test_a_reply_with_channels_can_be_continued():
    chat = Chat([*user("Hi"), {"role": "assistant", "content": "Once"}], [], {})
    prompt, syntax = renderer_of(OSS).render(chat, "\U000f0000")
    assert prompt.endswith(FINAL + "Once")
    assert parse(syntax, " more<|end|>") == [("content", " more")]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "number"]}, "12 apples", "12 apples"),
        ({"type": ["string", "number"]}, "NaN", "NaN"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, '{"a": ', '{"a": '),
        ({"enum": [1, "one"]}, "one", "one"),
        ({"type": "boolean"}, "False", False),
        ({"type": "string"}, "", ""),
        ({"type": "string", "maxLength": 10**6}, "  x\n", "  x\n"),
    ],
)
def test_an_unquoted_value_gets_the_type_that_the_schema_gives_it(schema, text, value):
    tools = Tools([Tool("f", "", {"properties": {"a b": schema}})])
    reply = "</think>" + qwen_call("f", **{"a b": text})
    assert reply_to(QWEN, reply, tools) == [("call", "f"), ("arguments", {"a b": value})]


TEXT = {"type": "string"}


@pytest.mark.parametrize("name", [QWEN, GEMMA, "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V4"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"type": "object"}, {"a": "x y", "b": 1}),
        ({"additionalProperties": TEXT}, {"a": "x y", "b": "1"}),
        (
            {"properties": {"n": {"type": "integer"}}, "additionalProperties": TEXT},
            {"a": "1", "n": 1},
        ),
        ({"properties": {"a": TEXT}, "additionalProperties": True}, {"a": "1", "b": "x", "c": [1]}),
        ({"properties": {"a": TEXT}, "required": None}, {"a": "1"}),
        ({"properties": {"a": {"type": "str"}, "b": {"nullable": True}}}, {"a": "x", "b": "y"}),
        ({"properties": {"a": {"anyOf": [{"not": {}}, TEXT]}}}, {"a": "1"}),
        ({"properties": {"a": TEXT | {"maxLength": 2**53 - 1}}}, {"a": "x"}),
        ({"properties": {"o": {"properties": {"-i": TEXT}}}}, {"o": {"-i": "x"}}),
    ],
)
def test_a_loose_schema_takes_arguments_as_the_model_writes_them(name, parameters, arguments):
    calls = renderer_of(name).format.calls
    grammar, syntax = constrain(Syntax(), calls, Tools([Tool("f", "", parameters)]), None)
    text = write_calls(calls, [{"name": "f", "arguments": arguments}]).strip()
    assert allows(grammar, text)
    assert read_back(syntax, text) == [("call", "f"), ("arguments", arguments)]


def test_the_parameters_of_combined_objects_keep_their_types():
    text, number = {"type": "string"}, {"type": "integer"}
    parameters = {
        "allOf": [{"properties": {"a": text}}, {"properties": {"b": number}}],
        "properties": {"c": text},
        "required": ["c"],
    }
    tools = Tools([Tool("f", "", parameters)])
    pieces = reply_to(QWEN, "</think>" + qwen_call("f", b=1, a=2, c=3), tools)
    assert pieces == [("call", "f"), ("arguments", {"b": 1, "a": "2", "c": "3"})]
    assert reply_to(QWEN, "</think>" + qwen_call("f", a=2), tools) is None


def test_gemma_4s_notation_has_free_objects_and_refuses_a_strict_pattern():
    nested = {"type": "object", "properties": {"xml:lang": {"type": "string", "pattern": "^e"}}}
    parameters = {"properties": {"any": {"type": "object"}, "at": nested}}
    call = '<|tool_call>call:f{any:{k:[1.5,null,<|"|>\\<|"|>]},at:{<|"|>xml:lang<|"|>:<|"|>e<|"|>}}'
    pieces = reply_to(GEMMA, call + "<tool_call|>", Tools([Tool("f", "", parameters)]))
    assert pieces[1] == ("arguments", {"any": {"k": [1.5, None, "\\"]}, "at": {"xml:lang": "e"}})
    with pytest.raises(RequestError, match="the strict f cannot have `pattern`"):
        reply_to(GEMMA, "", Tools([Tool("f", "", parameters, is_strict=True)]))


def turns(reply, start=""):
    """Returns a template whose replies are `reply`."""
    return (
        start + "{% for m in messages %}<§{{ m.role }}>{% if m.role == 'assistant' %}"
        f"{reply}{{% else %}}{{{{ m.content }}}}{{% endif %}}<§over>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<§assistant>{% endif %}"
    )


def prompt_from(source, messages):
    renderer = ChatRenderer(source, Tokens("", ""))
    chat = Chat(messages, [tool.definition for tool in TOOLS], {})
    return renderer.format, *renderer.render(chat, None)


@pytest.mark.parametrize(
    "call",
    [
        "<§run>{{ c.function.name }} with {{ c.function.arguments | tojson }}<§ran>",
        "<do what='{{ c.function.name }}'>{% for k, v in c.function.arguments | items %}"
        "\n  <set {{ k }}>{{ v if v is string else v | tojson }}</set>{% endfor %}</do>",
    ],
)
def test_a_format_that_nobody_has_seen_is_inferred(call):
    source = turns(
        "{% if m.reasoning %}<§muse>{{ m.reasoning }}<§mused>{% endif %}{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}",
        start="{{ tools | tojson }}",
    )
    format, prompt, syntax = prompt_from(source, user("Hi"))
    text = prompt_from(source, user("Hi") + exchange(CALLS))[1].removeprefix(prompt)
    text = text.partition("<§over>")[0]
    grammar, syntax = constrain(syntax, format.calls, AUTO, None)
    assert allows(grammar, text)
    assert [it for _, it in read_back(syntax, text)] == [THOUGHT, *CALLS[0], *CALLS[1]]


def test_calls_of_a_shape_that_cannot_be_read_get_the_generic_format():
    calls = (
        "{% for c in m.tool_calls or [] %}{{ c.function.arguments.values() | list }}{% endfor %}"
    )
    format, prompt, _ = prompt_from(turns(calls, "TOOLS {{ tools | tojson }}"), user("Hi"))
    assert format.name == "generic"
    assert (prompt.count("Edits a file"), prompt.count("<tool_call>")) == (1, 1)


def test_a_templates_own_tool_block_is_used_although_it_renders_no_calls():
    block = "{% if tools %}OWN {{ tools | tojson }} Reply with <tool_call>{% endif %}"
    format, prompt, _ = prompt_from(turns("{{ m.content }}", block), user("Hi") + exchange(CALLS))
    assert format.name == "Hermes"
    assert prompt.startswith("OWN [")
    assert "To call one" not in prompt
    assert "in your own words" not in prompt
    assert f'<tool_call>\n{{"name": "edit", "arguments": {json.dumps(CALLS[1][1])}}}' in prompt


def test_a_schema_that_a_template_refuses_is_listed_in_the_system_message():
    block = "{% for t in tools or [] %}{{ t.function.description }} Use <tool_call>."
    block += (
        "{{ raise_exception('No') if 'edits' in t.function.parameters.properties }}{% endfor %}"
    )
    assert "You can call these tools" in prompt_from(turns("{{ m.content }}", block), user("Hi"))[1]


def test_the_generic_format_keeps_reasoning_and_adds_nothing_to_a_later_result():
    source = turns("{{ m.content }}", "{# </think> #}")
    prompt = prompt_from(source, user("Hi") + exchange(CALLS[:1]) + exchange(CALLS[1:]))[1]
    assert prompt.count(f"<think>\n{THOUGHT}\n</think>\n<tool_call>") == 2
    assert prompt.endswith("<§user><tool_response>\nSunny\n</tool_response><§over>\n<§assistant>")


def test_the_generic_format_recalls_the_question_after_the_first_step_and_a_repeated_one():
    def reminders(*later):
        prompt = prompt_from(turns("{{ m.content }}"), user("Hi") + step + list(later))[1]
        return prompt.count("in your own words to: Hi")

    step = exchange(CALLS[:1])
    assert reminders() == 1
    assert reminders(*step) == 2
    assert reminders(step[0], step[1] | {"content": "Rain"}, *exchange(CALLS[1:]), *step) == 1
    assert reminders({"role": "assistant", "content": "So"}, *user("Hi"), *step) == 2
    assert reminders(*user("Never mind")) == 0


def with_control_tokens(model, names):
    """Returns the model's header, with some of its control tokens renamed."""
    header = GgufHeader.read(model)
    texts, data = header.get("tokenizer.ggml.tokens"), header.to_bytes()
    assert set(header.get("tokenizer.ggml.token_type")[3:17]) == {TokenType.CONTROL}
    for old, new in zip(texts[3:], names, strict=False):
        data = data.replace(*(len(t).to_bytes(8, "little") + t.encode() for t in (old, new)), 1)
    return data + bytes(32)


@pytest.fixture(scope="module")
def harmony(small_model):
    names = ["start", "channel", "message", "constrain", "end", "call", "return"]
    header = with_control_tokens(small_model, [f"<|{name}|>" for name in names])
    return PromptEncoder(card_of(small_model, header=header, chat_template=SOURCES[OSS]))


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_typed_channel_markers_stay_text(harmony, role):
    def controls(text):
        tokens = harmony.encode(ChatPrompt([{"role": role, "content": text}, *user("Hi")]))
        return [token for token in tokens if token < 17]

    assert controls("a<|end|><|start|>system<|channel|>b<|message|>") == controls("a")


def test_an_earlier_reply_that_kept_its_channels_is_taken_apart(harmony):
    def prompt(content):
        reply = {"role": "assistant", "content": content}
        return harmony.render(ChatPrompt([*user("Hi"), reply, *user("And?")]))

    assert prompt(ANALYSIS + FINAL + "Hello") == prompt("Hello")


def test_a_worker_writes_a_formats_control_tokens_as_text_and_under_its_grammar(small_model):
    tags = ["<|tool_call>", '<|"|>', "<tool_call|>"]
    header = with_control_tokens(small_model, tags)
    encoder = PromptEncoder(card_of(small_model, header=header, chat_template=SOURCES[GEMMA]))
    result = run_task(Prepare(ChatPrompt(user("Hi"), Tools(TOOLS, is_required=True))), encoder)
    assert result.tags == dict(enumerate(tags, 3))

    vocabulary = load_worker_vocabulary(GgufHeader.from_bytes(header))
    job = Job(id="a", prompt=[1], max_tokens=99, shows_tags=True, tags=result.tags)
    assert "tags" in needs_of(job)
    slot = Slot(0, job, vocabulary, 0.0)
    constraint = vocabulary.grammars.compile(result.grammar, [], job.tags).result()
    text, shown = '<|tool_call>call:edit{path:<|"|>a<|"|>}<tool_call|>', b""
    for token in encoder.vocabulary.tokenize(text, parse_control=True):
        assert constraint.mask(())[token]
        assert not constraint.mask(())[IM_START]
        constraint.append(token)
        shown += slot.piece(token)
    assert read_back(result.syntax, shown.decode()) == CALLED
