"""Requests of the shapes that coding agents send. `benchmarks.agents` runs the real ones."""

import json
import re

import anthropic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.end_to_end.test_dialects import FLAT_TOOLS, events_of, prefilled_text
from tests.support.requests import CHAT, Resumed, chat, user
from tests.support.tools import CLOCK, hermes_call, template

PATCH = 'Put "é"\nin \\notes'
TOOLS = [
    {"type": "namespace", "name": "mcp__home", "description": "Chores", "tools": [FLAT_TOOLS[1]]},
    {"type": "custom", "name": "patch", "description": "Changes files"},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
]
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def worker(start_worker):
    return start_worker(template=template())


def open_stream(gateway, path):
    request = gateway.http.build_request("POST", path, json=chat(input="Hi", stream=True))
    response = gateway.http.send(request, stream=True)
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def test_each_kind_of_tool_is_called_in_its_own_form_and_its_call_comes_back(gateway, worker):
    calls = [("mcp__home__clock", {}), ("patch", {"input": PATCH}), ("tool_search", {"q": "a"})]
    said = [hermes_call(name, json.dumps(given, ensure_ascii=False)) for name, given in calls]
    worker.say("\n".join(said))
    body = {"model": "any", "input": "Hi", "tools": TOOLS}
    events = events_of(gateway.http.post("/v1/responses", json=body | {"stream": True}))
    final = list(map(EVENT.validate_python, events))[-1].response
    clock, patch, search = final.output
    assert (clock.type, clock.namespace, clock.name) == ("function_call", "mcp__home", "clock")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", PATCH)
    assert (search.type, search.arguments) == ("tool_search_call", {"q": "a"})
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert ("".join(deltas), len(deltas) > 1) == (PATCH, True)
    assert Response.model_validate(gateway.get(f"/v1/responses/{final.id}")) == final
    resumed = Resumed(gateway, final.id).finish().chunks[-1]["response"]
    assert resumed["output"] == events[-1]["response"]["output"]

    found = {"type": "function", "name": "tides", "description": "High water"}
    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched"},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": [found]},
    ]
    worker.say("Fine")
    worker.target.passes.clear()
    options = {"model": "any", "tools": TOOLS, "extra_body": {"cache_prompt": False}}
    second = gateway.sdk.responses.create(previous_response_id=final.id, input=results, **options)
    assert "".join(said) + "\ntool\nPatched\ntool\nThe tool `tides`" in prefilled_text(worker)
    worker.say(hermes_call("tides", "{}"))  # a stored response keeps the tools that it loaded
    third = gateway.sdk.responses.create(previous_response_id=second.id, input="On", **options)
    assert third.output[0].name == "tides"


def test_a_new_billing_header_and_a_newly_loaded_tool_keep_the_cached_prompt(gateway, worker):
    claude = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0)
    worker.say("Fine")

    def usage(stamp, messages, tools):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"}]
        fields = {"system": [*system, {"type": "text", "text": "Be kind."}], "tools": tools}
        return claude.messages.create(model="m", max_tokens=9, messages=messages, **fields).usage

    first = usage("aaaaa", user("Go"), [{"name": "find"}])
    use = {"type": "tool_use", "id": "t", "name": "find", "input": {}}
    reference = {"type": "tool_reference", "tool_name": "clock"}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [reference]}
    messages = [*user("Go"), {"role": "assistant", "content": [use]}, *user([result])]
    second = usage("bbbbb", messages, [{"name": "find"}, CLOCK | {"defer_loading": True}])
    assert second.cache_read_input_tokens >= first.input_tokens > 20


def test_half_a_character_is_replaced(gateway, worker):
    body = rb'{"messages": [{"role": "user", "content": "Cut \ud83d, whole \ud83d\ude00"}]}'
    assert "Cut \ufffd, whole 😀" in gateway.http.post("/apply-template", content=body).text


def test_an_overflow_has_the_words_that_each_dialects_clients_match(gateway, worker):
    phrases = {
        "/v1/messages": r"prompt is too long: \d+ tokens > 2047 maximum",
        CHAT: "This model's maximum context length is 2048 tokens",
        "/completions": "This model's maximum context length is 2048 tokens",
        "/v1/responses": "Your input exceeds the context window",
        "/completion": "The request exceeds the available context size",
    }
    for words in (3000, 300_000):  # the larger is refused before it is tokenized
        text = "a " * words
        for path, phrase in phrases.items():
            body = {"prompt": text} if path.startswith("/comp") else chat(text, input=text)
            response = gateway.http.post(path, json=body)
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
            assert re.match(phrase, error["message"])
        assert error["n_prompt_tokens"] > error["n_ctx"] == 2048


def test_a_silent_stream_has_real_events_that_take_no_place_in_it(gateway, worker):
    worker.say("One two three four five six seven eight nine ten eleven twelve")
    worker.hold()
    message, response = (open_stream(gateway, p) for p in ("/v1/messages", "/v1/responses"))
    assert [next(message)["type"] for _ in range(2)] == ["message_start", "ping"]
    events = [next(response) for _ in range(3)]
    assert [(e["type"], e["sequence_number"]) for e in events[1:]] == [
        ("response.in_progress", 1)
    ] * 2
    worker.allow(3)
    while not events[-1].get("response", {}).get("output"):
        events.append(next(response))
    written = "".join(event.get("delta", "") for event in events)
    assert EVENT.validate_python(events[-1]).response.output_text == written
    assert events[-1]["response"]["status"] == "in_progress"
    worker.release()
    events += response
    numbers = [e["sequence_number"] for e in events if e["type"] != "response.in_progress"]
    assert numbers == [0, *range(2, len(numbers) + 1)]
    assert list(message)[-1]["type"] == "message_stop"


def test_a_failed_response_ends_with_response_failed(gateway, worker):
    worker.hold()
    response = open_stream(gateway, "/v1/responses")
    worker.wait_until_held()
    worker.stop()
    *_, error, ending = response
    failed = EVENT.validate_python(ending)
    assert (error["type"], failed.type) == ("error", "response.failed")
    assert (failed.response.status, failed.response.error.message) == ("failed", error["message"])
    assert failed.sequence_number == error["sequence_number"] + 1
