"""Every dialect's shapes, through the real SDKs, on a scripted model."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.requests import CHAT, Resumed, Stream, chat, new_id, refusal, user
from tests.support.tools import CLOCK, PARIS, TOOLS, TWO_CALLS, WEATHER, template
from tests.support.waiting import wait_for

THOUGHT = "<think>\nHm, so.\n</think>\n\n"
FLAT_TOOLS = [{"type": "function", **each} for each in (WEATHER, CLOCK)]
CLAUDE_TOOLS = [
    {"name": "weather", "input_schema": WEATHER["parameters"]},
    {"name": "clock", "input_schema": {"type": "object", "properties": {}}},
]


@pytest.fixture
def worker(start_worker):
    return start_worker(template=template())


@pytest.fixture
def claude(gateway):
    return anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0)


def events_of(response):
    return [
        json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")
    ]


def prefilled_text(worker):
    tokens = [t for spans in worker.target.passes for span in spans for t in span.tokens]
    return b"".join(map(worker.vocabulary.piece, tokens)).decode()


def test_two_calls_are_the_same_streamed_and_whole(gateway, worker):
    worker.say(THOUGHT + TWO_CALLS)
    options = {"model": "any", "messages": user("Hi"), "tools": TOOLS, "temperature": 0}
    (whole,) = gateway.sdk.chat.completions.create(**options).choices
    message = whole.message
    assert (message.reasoning_content, message.content) == ("Hm, so.", "Let me look.")
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls]
    assert (calls, whole.finish_reason) == ([("weather", PARIS), ("clock", "{}")], "tool_calls")

    chunks = list(gateway.sdk.chat.completions.create(**options, stream=True))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(d.index, d.function.name) for d in deltas if d.function.name] == [
        (0, "weather"),
        (1, "clock"),
    ]
    assert len({d.id for d in deltas if d.id}) == sum(bool(d.id) for d in deltas) == 2
    for index, (_, arguments) in enumerate(calls):
        assert "".join(d.function.arguments for d in deltas if d.index == index) == arguments
    assert len(deltas) > 5
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == message.content
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_reasoning_can_stay_in_the_content(gateway, worker):
    worker.say(f"{THOUGHT}Yes")
    for fields in ({"reasoning_format": "none"}, {"token_origins": True}):
        assert Stream(gateway, chat(**fields)).finish().text == f"{THOUGHT}Yes"


def test_a_reply_cut_by_max_tokens_says_so_in_every_dialect(gateway, worker, claude):
    cut = len(worker.say(TWO_CALLS.partition("Paris")[0]))
    worker.say(TWO_CALLS)
    choice = gateway.http.post(CHAT, json=chat(tools=TOOLS, max_tokens=cut)).json()["choices"][0]
    assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("length", 1)
    response = gateway.sdk.responses.create(
        model="any", input="Hi", tools=FLAT_TOOLS, max_output_tokens=cut
    )
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    message = claude.messages.create(
        model="any", messages=user("Hi"), tools=CLAUDE_TOOLS, max_tokens=cut
    )
    assert (message.stop_reason, message.content[1].input) == ("max_tokens", {})
    assert (
        gateway.http.post("/completion", json={"prompt": "a", "n_predict": 2}).json()["stop_type"]
        == "limit"
    )


def test_a_response_streams_events_that_the_sdks_types_accept(gateway, worker):
    worker.say(THOUGHT + TWO_CALLS)
    body = {"model": "any", "input": "Hi", "tools": FLAT_TOOLS, "temperature": 0}
    body["tools"] = [{"type": "web_search"}, *FLAT_TOOLS]
    raw = gateway.http.post("/v1/responses", json=body | {"stream": True})
    events = events_of(raw)
    assert raw.text.startswith("event: response.created\ndata: ")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = list(map(TypeAdapter(ResponseStreamEvent).validate_python, events))[-1].response
    assert [item.type for item in final.output] == ["reasoning", "message", *["function_call"] * 2]
    assert [tool.name for tool in final.tools] == ["weather", "clock"]
    assert (final.output_text, final.output[2].arguments) == ("Let me look.", PARIS)
    assert 0 < final.usage.output_tokens_details.reasoning_tokens < final.usage.output_tokens
    assert Response.model_validate(gateway.get(f"/v1/responses/{final.id}")) == final

    rest = gateway.sdk.responses.retrieve(final.id, stream=True, starting_after=6)
    assert [event.sequence_number for event in rest] == list(range(7, len(events)))
    with gateway.sdk.responses.stream(**body) as stream:
        deltas = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == PARIS + "{}"


@pytest.mark.parametrize("way", ["previous_response_id", "item_reference", "whole"])
def test_a_response_continues_a_stored_one(gateway, worker, way):
    worker.say(TWO_CALLS)
    options = {"model": "any", "tools": FLAT_TOOLS, "extra_body": {"cache_prompt": False}}
    first = gateway.sdk.responses.create(input="First", **options)
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Sunny"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    fields = {
        "previous_response_id": {"previous_response_id": first.id, "input": [result]},
        "item_reference": {"input": [*user("First"), *references, result]},
        "whole": {"input": [*user("First"), *first.output, result]},
    }[way]
    worker.say("Fine")
    worker.target.passes.clear()
    assert gateway.sdk.responses.create(**fields, **options).output_text == "Fine"
    calls = TWO_CALLS.replace("\n<tool_call>", "<tool_call>")
    assert f"user\nFirst\nassistant\n{calls}\ntool\nSunny" in prefilled_text(worker)


def test_what_is_not_stored_cannot_be_continued(gateway, broker, worker):
    worker.say("Fine")
    kept, dropped = (
        gateway.sdk.responses.create(model="m", input="a", store=s) for s in (True, False)
    )
    assert broker.client.ttl(f"paceline:events:{kept.id}") > 3000
    assert broker.client.ttl(f"paceline:events:{dropped.id}") <= 300
    assert not broker.client.exists(f"paceline:conversation:{dropped.id}")
    gateway.sdk.responses.delete(kept.id)
    assert broker.client.keys(f"*{kept.id}") == []
    for fields in ({"previous_response_id": dropped.id}, {"input": [{"id": "msg_0_resp_none"}]}):
        answer = gateway.http.post("/v1/responses", json={"input": "b"} | fields)
        assert refusal(answer) == (400, "previous_response_not_found")


def test_a_background_response_is_polled_and_cancelled(gateway, worker):
    worker.hold()
    response = gateway.sdk.responses.create(model="any", input="Hi", background=True)
    assert response.status == "queued"
    worker.allow(2)
    assert gateway.sdk.responses.retrieve(response.id).status == "in_progress"
    wait_for(lambda: gateway.get(f"/v1/requests/{response.id}")["completion_tokens"])
    gateway.http.post(f"/v1/requests/{response.id}/stop")
    worker.release()
    cancelled = gateway.sdk.responses.cancel(response.id)
    assert (cancelled.status, cancelled.output[0].status) == ("cancelled", "incomplete")


def test_cancel_ends_a_responses_stream(gateway, start_worker):
    start_worker(is_live=True)
    stream = gateway.sdk.responses.create(model="any", input="Hi", stream=True)
    assert gateway.sdk.responses.cancel(next(stream).response.id).status == "cancelled"
    assert list(stream)[-1].response.status == "cancelled"


def test_a_message_is_the_same_streamed_and_whole(gateway, worker, claude):
    worker.say(THOUGHT + TWO_CALLS)
    options = {"model": "any", "messages": user("Hi"), "tools": CLAUDE_TOOLS}
    whole = claude.messages.create(**options, max_tokens=200)
    with claude.messages.stream(**options, max_tokens=200) as stream:
        streamed = stream.get_final_message()
    for message in (anthropic.types.Message.model_validate(whole.to_dict()), streamed):
        thinking, text, weather, clock = message.content
        assert (thinking.thinking, text.text) == ("Hm, so.", "Let me look.")
        assert (weather.name, weather.input, clock.input) == ("weather", json.loads(PARIS), {})
        assert message.stop_reason == "tool_use"
        read = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert read == claude.messages.count_tokens(**options).input_tokens
    assert streamed.usage.cache_read_input_tokens > 0


def test_a_message_names_its_stop_sequence_and_its_errors(worker, claude):
    worker.say("One two three")
    options = {"model": "any", "max_tokens": 9}
    message = claude.messages.create(**options, messages=user("Hi"), stop_sequences=["x", "tw"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "One ",
        "stop_sequence",
        "tw",
    )
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0].content\[0]") as error:
        claude.messages.create(**options, messages=user([{"type": "image", "source": {}}]))
    assert error.value.body["type"] == "error"


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses", "/completion"])
def test_every_dialect_stops_resumes_fails_and_is_counted(gateway, worker, path):
    def start():
        body = chat(input="Hi", stream=True, request_id=new_id())
        body |= {"prompt": "Hi"} if path == "/completion" else {}
        return gateway.http.send(gateway.http.build_request("POST", path, json=body), stream=True)

    before = gateway.metric("/metrics", "requests_total", outcome="abort")
    worker.hold()
    response = start()
    request_id = response.headers["X-Request-Id"]
    worker.allow(2)
    gateway.http.post(f"/v1/requests/{request_id}/stop")
    worker.release()
    response.read()
    events = events_of(response)
    assert '"abort"' in response.text or '"cancelled"' in response.text
    resumed = Resumed(gateway, request_id, 1).finish().chunks
    assert [e.get("type", e.get("content")) for e in resumed] == [
        e.get("type", e.get("content")) for e in events[1:]
    ]
    wait_for(lambda: gateway.metric("/metrics", "requests_total", outcome="abort") == before + 1)

    worker.hold()
    response = start()
    worker.wait_until_held()
    worker.stop()
    response.read()
    assert events_of(response)[-1]["error"]["code"] in ("worker_lost", "no_worker")


def test_an_error_in_a_stream_is_raised_by_both_sdks(gateway, worker, claude):
    worker.hold()
    message = claude.messages.create(model="m", messages=user("Hi"), max_tokens=9, stream=True)
    response = gateway.sdk.responses.create(model="m", input="Hi", stream=True)
    worker.wait_until_held()
    worker.stop()
    for stream, error in ((message, anthropic.APIStatusError), (response, openai.APIError)):
        with pytest.raises(error, match="worker"):
            list(stream)


def test_logprobs_come_in_each_dialects_form(gateway, worker):
    ids = worker.say("Yes 한")
    reply = gateway.sdk.chat.completions.create(
        model="m", messages=user("Hi"), logprobs=True, top_logprobs=2
    )
    entries = reply.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Yes 한"
    assert [(len(e.top_logprobs), e.top_logprobs[0].token) for e in entries] == [
        (2, e.token) for e in entries
    ]
    chunks = Stream(gateway, chat(logprobs=True, top_logprobs=2)).finish().chunks
    streamed = [
        e for c in chunks for e in (c["choices"][0]["logprobs"] or {"content": []})["content"]
    ]
    assert [entry["bytes"] for entry in streamed] == [entry.bytes for entry in entries]

    plain = gateway.sdk.completions.create(model="m", prompt="a", logprobs=0).choices[0].logprobs
    assert (plain.tokens[0], plain.text_offset[:2], len(plain.token_logprobs)) == (
        "Yes",
        [0, 3],
        len(ids),
    )
    native = gateway.http.post("/completion", json={"prompt": "a", "n_probs": 1}).json()
    assert [entry["id"] for entry in native["completion_probabilities"]] == ids
    response = gateway.sdk.responses.create(model="m", input="Hi", top_logprobs=1)
    assert len(response.output[0].content[0].logprobs) == len(ids)


def test_completion_answers_in_llama_servers_form(gateway, worker):
    ids = worker.say("One\ntwo three")
    body = {"prompt": "a", "stop": [" three"], "return_tokens": True, "temperature": 0.5}
    whole = gateway.http.post("/completion", json=body).json()
    assert (whole["content"], whole["tokens"], whole["has_new_line"]) == ("One\ntwo", ids, True)
    assert (whole["stop_type"], whole["stopping_word"], whole["tokens_evaluated"]) == (
        "word",
        " three",
        1,
    )
    assert whole["generation_settings"]["temperature"] == 0.5

    response = gateway.http.post("/completion", json=body | {"stream": True})
    *parts, last = events_of(response)
    assert "".join(part["content"] for part in parts) == whole["content"]
    assert [event["stop"] for event in (*parts, last)] == [False] * len(parts) + [True]
    assert "[DONE]" not in response.text

    several = gateway.http.post("/completion", json={"prompt": ["a", [5]], "n_cmpl": 2}).json()
    assert [(each["index"], each["stop_type"]) for each in several] == [
        (n, "eos") for n in range(4)
    ]
    fields = {"n_predict": 0, "response_fields": ["content", "timings/prompt_n", "no/such"]}
    assert gateway.http.post("/completion", json={"prompt": "b"} | fields).json() == {
        "content": "",
        "timings/prompt_n": 1,
    }
    both = gateway.http.post("/completions", json={"prompt": "a"}).json()
    assert both["content"] == both["choices"][0]["text"] == "One\ntwo three"


def test_llama_servers_routes_for_text(gateway, worker):
    def post(path, **body):
        return gateway.http.post(path, json=body).json()

    prompt = post("/apply-template", messages=user("한"))["prompt"]
    assert prompt == "<|im_start|>user\n한<|im_end|>\n<|im_start|>assistant\n"
    tokens = post("/tokenize", content=prompt)["tokens"]
    assert (tokens[0], post("/detokenize", tokens=tokens)) == (1, {"content": prompt})
    assert 1 not in post("/tokenize", content=prompt, parse_special=False)["tokens"]
    pieces = [
        each["piece"] for each in post("/tokenize", content="a한", with_pieces=True)["tokens"]
    ]
    assert (pieces[0], bytes(b for piece in pieces[1:] for b in piece).decode()) == ("a", "한")
    assert "ids run from 0" in post("/detokenize", tokens=[10**30])["error"]["message"]
    assert post("/infill", input_prefix="a", input_suffix="b")["error"]["code"] == "unsupported"

    worker.say("Yes")
    by_ids = post("/v1/completions", prompt=tokens)
    assert (by_ids["choices"][0]["text"], by_ids["usage"]["prompt_tokens"]) == ("Yes", len(tokens))
    assert post("/chat/completions", **chat())["choices"][0]["message"]["content"] == "Yes"
    props = gateway.get("/props")
    assert (props["total_slots"], props["eos_token"], props["chat_template"]) == (
        4,
        "<|im_end|>",
        template(),
    )
    assert (
        props["default_generation_settings"]["n_ctx"]
        == gateway.get("/models")["data"][0]["max_model_len"]
    )
    assert gateway.sdk.models.retrieve("a/b").id == "scripted"
