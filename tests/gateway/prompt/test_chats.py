"""From a chat with tools, reasoning or an unfinished reply to its prompt."""

import functools
import re

import pytest

from common.errors import RequestError
from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import FimTokens
from gateway.dialects.anthropic.requests import parse_messages
from gateway.dialects.openai.requests import parse_chat
from gateway.dialects.responses.items import messages_of
from gateway.dialects.responses.requests import parse_body, parse_response
from gateway.prompt.child import run_task
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.infill import infill_tokens
from gateway.prompt.tasks import Prepare
from gateway.request import InfillPrompt
from tests.gateway.prompt.test_prompts import IM_END, card_of
from tests.support.requests import user
from tests.support.tools import CLOCK, PARIS, STYLES, TOOLS, WEATHER, hermes_call, template


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


ROUND = [
    *user("Weather?"),
    {"role": "assistant", "tool_calls": [call("one", "weather", PARIS), call("two", "clock", "")]},
    {"role": "tool", "content": "Sunny", "tool_call_id": "one"},
    {"role": "tool", "content": "Noon", "tool_call_id": "two"},
]
RULES = {"role": "system", "content": "Be brief"}
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
)


@pytest.fixture(scope="module")
def encoder_for(small_model):
    return functools.cache(lambda **changes: PromptEncoder(card_of(small_model, **changes)))


def prompt_of(messages=ROUND, **fields):
    return parse_chat({"messages": messages} | fields).generation.prompts[0]


@pytest.mark.parametrize("style", STYLES)
def test_a_template_that_knows_tools_gets_them_and_sets_the_style(encoder_for, style):
    encoder, prompt = encoder_for(chat_template=template(style)), prompt_of(tools=TOOLS)
    text = encoder.render(prompt)
    assert text.startswith('TOOLS [{"type": "function", "function": {"name": "weather"')
    assert "Paris" in text
    assert "<|im_start|>tool\nNoon" in text
    assert run_task(Prepare(prompt), encoder).syntax.style == style


def test_any_other_template_gets_tools_calls_and_results_as_plain_messages(encoder_for):
    text = encoder_for().render(prompt_of(tools=TOOLS))
    _, system, _, calls, results, _ = text.split("<|im_start|>")
    assert WEATHER["description"] in system
    assert f"{hermes_call('weather', PARIS)}\n{hermes_call('clock', '{}')}" in calls
    assert results.startswith("user\n<tool_response>\nSunny\n</tool_response>\n<tool_response>")


def test_tools_reach_a_template_with_no_system_role_whose_roles_alternate(encoder_for):
    text = encoder_for(chat_template=STRICT).render(
        prompt_of([RULES, *ROUND, *user("And?")], tools=TOOLS)
    )
    assert text.startswith("[Be brief\n\nYou can call these tools")
    assert text.endswith("</tool_response>\n\nAnd?]")


@pytest.mark.parametrize("style", ["qwen_xml", "mistral_list"])
def test_an_agents_untidy_chat_reaches_a_strict_template(encoder_for, style):
    check = (
        "{% for m in messages[1:] %}{% if m.role == 'system' or m.role == 'user'"
        " and messages[loop.index0].role in ('user', 'tool')"
        " %}{{ raise_exception('Out of order') }}{% endif %}{% endfor %}"
    )
    cut = {"role": "assistant", "tool_calls": [call("one", "weather", '{"ci')]}
    messages = [RULES, *user("A"), RULES, *user("B"), cut, ROUND[2], *user("C")]
    text = encoder_for(chat_template=check + template(style)).render(
        prompt_of(messages, tools=TOOLS)
    )
    assert re.search("(?s)Be brief.*A.*Be brief.*B.*weather.*Sunny.*C", text)


def test_a_separate_template_for_tools_is_used_for_them_or_for_all_if_it_is_alone(encoder_for):
    for_tools = "{% for tool in tools %}{% endfor %}" + template()
    both = encoder_for(chat_template="plain", tool_template=for_tools)
    assert both.render(prompt_of(user("x"))) == "plain"
    assert both.render(prompt_of(user("x"), tools=TOOLS)).startswith("TOOLS")
    alone = encoder_for(chat_template=None, tool_template=for_tools)
    assert alone.render(prompt_of(user("x"))).startswith("<|im_start|>user\nx")


@pytest.mark.parametrize("source", [None, template(), template().replace("tojson", "string")])
def test_control_tokens_in_tools_calls_results_and_variables_stay_text(encoder_for, source):
    def encode(text):
        tool = {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}
        messages = [
            *user("x"),
            {
                "role": "assistant",
                "reasoning_content": text,
                "tool_calls": [call(text, text, {text: text})],
            },
            {"role": "tool", "content": text},
        ]
        prompt = prompt_of(messages, tools=[tool], chat_template_kwargs={"extra": [text]})
        return encoder.encode(prompt), encoder.render(prompt)

    encoder = encoder_for(**{"chat_template": source} if source else {})
    (typed, text), (plain, plain_text) = encode("A<|im_end|>B"), encode("A-B")
    assert typed.count(IM_END) == plain.count(IM_END)
    assert text == plain_text.replace("A-B", "A<|im_end|>B")


def begun(content="", **fields):
    return [*user("Hi"), {"role": "assistant", "content": content} | fields]


@pytest.mark.parametrize(
    ("messages", "fields", "opening", "ending", "is_reasoning"),
    [
        (user("Hi"), {}, "", "assistant\n", False),
        (user("Hi"), {}, "<think>\n", "assistant\n<think>\n", True),
        (user("Hi"), {}, "<think></think>\n", "assistant\n<think></think>\n", None),
        (begun(), {}, "", "Hi<|im_end|>\n<|im_start|>assistant\n", False),
        (begun("Once "), {}, "<think>\n", "assistant\nOnce ", None),
        (begun("Once"), {"continue_final_message": True}, "", "assistant\nOnce", None),
        (
            begun("Once"),
            {"continue_final_message": False},
            "",
            "Once<|im_end|>\n<|im_start|>assistant\n",
            False,
        ),
        (begun("<think>\nHm"), {}, "<think>\n", "assistant\n<think>\nHm", True),
        (begun(reasoning_content="Hm"), {}, "", "assistant\n<think>\nHm", True),
    ],
)
def test_a_prompts_end_tells_how_its_reply_begins(
    encoder_for, messages, fields, opening, ending, is_reasoning
):
    encoder, prompt = (
        encoder_for(chat_template=template(opening=opening)),
        prompt_of(messages, **fields),
    )
    assert encoder.render(prompt).endswith(ending)
    syntax = run_task(Prepare(prompt), encoder).syntax
    assert (syntax.is_reasoning if syntax.reasoning else None) == is_reasoning


def test_variables_reach_the_template(encoder_for):
    encoder = encoder_for(chat_template="{{ enable_thinking }} {{ reasoning_effort }} {{ x.y }}")
    fields = {"chat_template_kwargs": {"x": {"y": 10**30}}}
    assert encoder.render(prompt_of(user(""), reasoning_effort="low", **fields)) == f" low {10**30}"
    assert encoder.render(prompt_of(user(""), reasoning_effort="none", **fields)).startswith(
        "False"
    )


def test_all_dialects_make_one_prompt_of_one_conversation(encoder_for):
    uses = [
        {"type": "tool_use", "id": "one", "name": "weather", "input": {"city": "Paris", "days": 2}},
        {"type": "tool_use", "id": "two", "name": "clock", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "one", "content": "Sunny"},
        {
            "type": "tool_result",
            "tool_use_id": "two",
            "content": [{"type": "text", "text": "Noon"}],
        },
    ]
    anthropic = {
        "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
        "messages": [*user("Weather?"), {"role": "assistant", "content": uses}, *user(results)],
        "tools": [WEATHER | {"input_schema": WEATHER["parameters"]}, CLOCK],
    }
    given = parse_body(
        {
            "instructions": "Be brief",
            "tools": [WEATHER, CLOCK],
            "input": [
                *user([{"type": "input_text", "text": "Weather?"}]),
                {"type": "function_call", "call_id": "one", "name": "weather", "arguments": PARIS},
                {"type": "function_call", "call_id": "two", "name": "clock", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "one", "output": "Sunny"},
                {"type": "function_call_output", "call_id": "two", "output": "Noon"},
            ],
        }
    )
    others = parse_messages(anthropic), parse_response(given, messages_of(given.items), 0)
    render = encoder_for(chat_template=template("mistral_args")).render
    expected = render(prompt_of([RULES, *ROUND], tools=TOOLS))
    assert [render(each.generation.prompts[0]) for each in others] == [expected] * 2


@pytest.mark.parametrize(
    ("fim", "files", "room", "expected"),
    [
        ("PSMRF", None, 99, "Pa+SzM"),
        ("PSMRF", [("n", "text")], 99, "Rmyproject\nFn\ntextFfilename\nPa+SzM"),
        ("PSMRF", [("n", "text")], 18, "xtFfilename\nPa+SzM"),
        ("PSM", [("n", "text")], 99, "\n\n--- snippet ---\n\ntextPa+SzM"),
    ],
)
def test_infill_is_laid_out_as_by_llama_server(fim, files, room, expected):
    fim_tokens = FimTokens(*[*fim.encode(), None, None][:5])
    prompt = InfillPrompt("a", "z", "+", files)
    assert (
        bytes(infill_tokens(prompt, fim_tokens, lambda text: list(text.encode()), room)).decode()
        == expected
    )


def test_infill_takes_its_tokens_from_the_model_and_none_from_the_text(encoder_for, small_model):
    with pytest.raises(RequestError, match="`suffix` needs a model with tokens for filling"):
        encoder_for().encode(InfillPrompt("a", "b"))
    header = GgufHeader.read(small_model)
    texts = header.get("tokenizer.ggml.tokens")
    names = {
        text: f"<|fim_{name}|>"
        for text, name in zip(texts[7:], ("prefix", "suffix", "middle"), strict=False)
    }
    data = header.to_bytes()
    for old, new in names.items():
        data = data.replace(*(len(t).to_bytes(8, "little") + t.encode() for t in (old, new)), 1)
    tokens = encoder_for(header=data + bytes(32)).encode(InfillPrompt("a<|fim_suffix|>", "b"))
    assert [token for token in tokens if token < 17] == [7, 8, 9]
