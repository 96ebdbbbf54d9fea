"""What agents send back in their history: headers, attachments, reasoning and loaded tools."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import RequestError
from gateway.dialects.anthropic.requests import parse_messages
from gateway.dialects.openai.requests import parse_chat
from gateway.dialects.responses.items import messages_of
from gateway.dialects.responses.requests import parse_body, parse_response
from gateway.dialects.responses.tools import InputReader
from gateway.web.body import without_lone_surrogates
from tests.support.requests import user

REPLY = {"role": "assistant", "content": "Seen."}
SHELL = {"name": "shell", "description": "Runs a line"}
TIDES = {"name": "tides", "description": "Gives the next high water"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "shell"}]}


def chat(messages, **fields):
    return parse_chat({"messages": messages} | fields).generation.prompts[0]


def anthropic(messages, **fields):
    return parse_messages({"messages": messages} | fields).generation.prompts[0]


def responses(items, **fields):
    body = parse_body({"input": items} | fields)
    return parse_response(body, messages_of(body.items)).generation.prompts[0]


def result(content):
    return {"type": "tool_result", "tool_use_id": "t", "content": content}


def contents(prompt):
    return [message["content"] for message in prompt.messages]


def listed(prompt):
    return [tool.name for tool in prompt.tools.all if not tool.is_deferred]


def refusal_of(parse, *arguments, **fields):
    with pytest.raises(RequestError) as caught:
        parse(*arguments, **fields)
    return caught.value.param


HEADER = "x-anthropic-billing-header: cc_version=9.1.f0; cc_entrypoint=cli; cch=1d2e3;"


@pytest.mark.parametrize(
    "system",
    [
        [{"type": "text", "text": HEADER}, {"type": "text", "text": "Be kind."}],
        f"{HEADER}Be kind.",
        f"{HEADER} cc-run.id=77;\nBe kind.",
        f"{HEADER.removesuffix(';')}\n\nBe kind.",
    ],
)
def test_a_billing_header_never_reaches_the_prompt(system):
    relayed = [{"role": "system", "content": system}, *user(HEADER)]
    prompts = anthropic(user(HEADER), system=system), chat(relayed), responses(relayed)
    assert list(map(contents, prompts)) == [["Be kind.", HEADER]] * 3
    if isinstance(system, str):
        assert contents(responses("Go", instructions=system)) == ["Be kind.", "Go"]


@pytest.mark.parametrize(
    ("parse", "part", "note"),
    [
        (chat, {"type": "input_audio", "input_audio": {}}, "(audio left out"),
        (anthropic, {"type": "document", "source": {"type": "base64"}}, "(document left out"),
        (anthropic, {"type": "hologram", "content": {"a": 1}}, "(hologram left out"),
        (responses, {"type": "input_file", "file_id": "f"}, "(file left out"),
    ],
)
def test_an_attachment_is_refused_when_it_is_new_and_later_becomes_a_note(parse, part, note):
    question = user([{"type": "text", "text": "Look"}, part])
    for ending in ([], [{"role": "system", "content": "It is noon."}], [REPLY]):
        assert refusal_of(parse, [*question, *ending]).endswith("[0].content[1]")
    for ending in ([REPLY, *user("And?")], user("Never mind.")):
        assert contents(parse([*question, *ending]))[0].startswith(f"Look\n{note}")


def test_a_refused_image_has_the_words_at_which_claude_code_takes_it_out():
    with pytest.raises(RequestError) as caught:
        anthropic(user([{"type": "image"}]))
    assert caught.value.message.startswith("Could not process image: `messages[0].content[0]`")


def test_documents_and_search_results_of_text_are_read():
    document = {"type": "document", "title": "Menu", "source": {"type": "text", "data": "Soup"}}
    found = {"type": "search_result", "source": "a", "content": [{"type": "text", "text": "Pie"}]}
    assert contents(anthropic(user([document, found]))) == ["Menu\nSoup\nPie"]


def test_an_item_that_only_openai_can_read_is_a_note_in_the_history():
    items = [*user("Go"), {"type": "web_search_call", "id": "w"}, {"type": "compaction"}]
    assert refusal_of(responses, items) == "input[2]"
    notes = contents(responses([*items, *user("On")]))[1].splitlines()
    assert [note.split(" left out")[0] for note in notes] == ["(web search call", "(compaction"]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm."},
        {"reasoning": "Other", "reasoning_content": "Hm."},
        {"content": [{"type": "reasoning", "text": "Hm."}, "Seen."]},
        {"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, "Seen."]},
    ],
)
def test_reasoning_comes_back_under_any_of_its_names(fields):
    prompt = chat([*user("Go"), REPLY | fields, *user("On")])
    assert prompt.messages[1] == REPLY | {"reasoning_content": "Hm."}


def test_anthropics_effort_reaches_the_template_and_a_system_message_may_change_it():
    fields = {"output_config": {"effort": "high"}, "thinking": {"type": "adaptive"}}
    expected = {"enable_thinking": True, "reasoning_effort": "high"}
    assert anthropic(user("Go"), **fields).variables == expected
    change = {"role": "system", "content": [], "output_config": {"effort": "low"}}
    prompt = anthropic([*user("Go"), change], **fields)
    assert (prompt.variables["reasoning_effort"], contents(prompt)) == ("low", ["Go"])


@pytest.mark.parametrize(
    ("fields", "variables", "budget"),
    [
        ({"reasoning": {"effort": "low", "max_tokens": 9}}, {"reasoning_effort": "low"}, 9),
        (
            {"reasoning": {"effort": "low"}, "reasoning_effort": "x"},
            {"reasoning_effort": "x"},
            None,
        ),
        ({"reasoning": {"enabled": False}}, {"enable_thinking": False}, None),
        ({"reasoning": True}, {"enable_thinking": True}, None),
        ({"thinking": False}, {"enable_thinking": False}, None),
        ({"thinking": {"type": "disabled", "budget_tokens": 9}}, {"enable_thinking": False}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"enable_thinking": True}, 9),
    ],
)
def test_a_chat_takes_other_servers_fields_for_reasoning(fields, variables, budget):
    request = parse_chat({"messages": user("Go")} | fields).generation
    assert (request.prompts[0].variables, request.reasoning.budget) == (variables, budget)


def test_a_system_message_for_one_turn_goes_with_the_next_user_message():
    messages = [*user("Go"), {"role": "system", "content": "Once", "clear_at": "next_user_message"}]
    assert contents(anthropic(messages)) == ["Go", "Once"]
    assert contents(anthropic([*messages, REPLY, *user("On")])) == ["Go", "Seen.", "On"]


@pytest.mark.parametrize(
    ("text", "roles"),
    [
        ("<system-reminder>It is noon.</system-reminder>", ["system"]),
        ("\n<system-reminder>It is noon.</system-reminder>", ["system"]),
        ("\n", []),
        ("No", ["user"]),
    ],
)
def test_a_reminder_beside_a_result_is_not_the_users_next_question(text, roles):
    prompt = anthropic([*user("Go"), USE, *user([result("Done"), {"text": text}])])
    assert [message["role"] for message in prompt.messages[2:]] == ["tool", *roles]


def test_a_deferred_tool_is_defined_where_it_is_referred_to_and_not_at_the_front():
    tools = [SHELL, TIDES | {"defer_loading": True}]
    names = ("tides", "tides", "gone")
    references = [{"type": "tool_reference", "tool_name": name} for name in names]
    prompt = anthropic([*user("Go"), USE, *user([result(references)])], tools=tools)
    assert (listed(prompt), len(prompt.tools.all)) == (["shell"], 2)
    assert contents(prompt)[-1].count(TIDES["description"]) == 1
    assert contents(prompt)[-1].endswith("`gone` is not available.")
    forced = anthropic(user("Go"), tools=tools, tool_choice={"type": "tool", "name": "tides"})
    assert listed(forced) == ["shell", "tides"]
    assert listed(anthropic(user("Go"), tools=tools[1:])) == ["tides"]


def test_a_system_message_may_add_and_remove_tools():
    def changed(*changes):
        blocks = [{"type": f"tool_{kind}", "tool": tool} for kind, tool in changes]
        return anthropic([*user("Go"), {"role": "system", "content": blocks}], tools=[SHELL])

    addition = ("addition", {"type": "tool_definition", "definition": TIDES})
    added, removed = changed(addition), changed(addition, ("removal", {"name": "shell"}))
    assert (listed(added), added.tools.all[1].name) == (["shell"], "tides")
    assert TIDES["description"] in contents(added)[-1]
    assert (listed(removed), removed.tools.allowed) == (["shell"], ["tides"])
    assert contents(removed)[-1].endswith("`shell` is no longer available.")


SEA = {"type": "namespace", "name": "sea", "description": "All about water", "tools": [TIDES]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools"}


def test_namespaces_and_custom_tools_become_functions():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: WORD+"}
    given = [SEA, {"type": "custom", "name": "poem", "format": grammar}, {"type": "web_search"}]
    tides, poem = responses("Go", tools=given).tools.all
    assert (tides.name, poem.name, poem.parameters["required"]) == ("sea__tides", "poem", ["input"])
    assert SEA["description"] in tides.description
    assert "start: WORD+" in poem.parameters["properties"]["input"]["description"]
    for choice, name in [
        ({"type": "custom", "name": "poem"}, "poem"),
        ({"type": "function", "name": "tides", "namespace": "sea"}, "sea__tides"),
        ({"type": "allowed_tools", "tools": [{"type": "custom", "name": "poem"}]}, "poem"),
    ]:
        assert responses("Go", tools=given, tool_choice=choice).tools.allowed == [name]


@pytest.mark.parametrize(
    ("tools", "param"),
    [
        ([{"type": "web_search"}], "tools[0]"),
        ([SEA | {"name": "a b"}], "tools[0].name"),
        ([SEA | {"tools": [{"type": "web_search"}]}], "tools[0].tools[0]"),
        ([SEA, {"name": "sea__tides"}], "tools"),
        ([SEA | {"tools": [{"name": f"t{n}"} for n in range(513)]}], "tools"),
        ([{"type": "custom"}], "tools[0].name"),
    ],
)
def test_a_tool_that_cannot_be_offered_is_named(tools, param):
    assert refusal_of(responses, "Go", tools=tools) == param


def test_tools_that_items_bring_are_listed_only_if_they_come_first():
    extra = {"type": "additional_tools", "role": "developer", "tools": [SEA]}
    found = {"type": "tool_search_output", "call_id": "t", "tools": [SEA]}
    first = responses([extra, *user("Go")], tools=[SHELL])
    assert (listed(first), contents(first)) == (["shell", "sea__tides"], ["Go"])
    assert refusal_of(responses, [extra | {"tools": [SHELL] * 3000}] * 2) == "input"
    for item in (extra, found):
        prompt = responses([*user("Go"), item], tools=[SEARCH])
        assert (listed(prompt), prompt.tools.all[1].name) == (["tool_search"], "sea__tides")
        assert TIDES["description"] in contents(prompt)[-1]


def test_a_deferred_function_is_listed_if_nothing_could_load_it():
    tools = [SHELL, TIDES | {"defer_loading": True}]
    assert listed(responses("Go", tools=[*tools, SEARCH])) == ["shell", "tool_search"]
    assert listed(responses("Go", tools=[*tools, {"type": "tool_search"}])) == ["shell", "tides"]


@given(st.text('a"\\\n\té😀u{}'), st.booleans(), st.integers(1, 9))
def test_a_custom_tools_input_is_read_from_its_arguments_in_any_split(text, is_ascii, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=is_ascii), InputReader()
    pieces = [arguments[at : at + size] for at in range(0, len(arguments), size)]
    assert "".join(map(reader.add, pieces)) == text


@given(st.lists(st.sampled_from([r"\ud83d", r"\uDE00", r"\\", "ud83d", r"\u00e9", r"\"", "a"])))
def test_only_the_lone_halves_of_characters_are_replaced(escapes):
    text = f'"{"".join(escapes)}"'
    expected = json.loads(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(without_lone_surrogates(text.encode())) == expected


def test_half_a_character_in_a_calls_arguments_does_not_spoil_them():
    call = {"type": "function_call", "name": "shell", "arguments": r'{"line": "a\ud83d"}'}
    function = responses([*user("Go"), call]).messages[1]["tool_calls"][0]["function"]
    assert function["arguments"] == '{"line": "a\ufffd"}'
