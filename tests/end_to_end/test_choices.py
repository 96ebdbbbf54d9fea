"""Requests with several choices, and structured replies that change worker."""

import json
import signal

import jsonschema
import pytest

from tests.support.requests import CHAT, Resumed, Stream, chat, refusal
from tests.support.tools import TOOLS, WEATHER
from tests.support.waiting import wait_for

HOT = {"temperature": 30, "seed": 7, "top_k": 0, "top_p": 1, "min_p": 0}
WORDS = {"type": "array", "items": {"type": "string", "minLength": 30, "maxLength": 40}}
WORDS |= {"minItems": 30, "maxItems": 30}


def by_choice(chunks):
    """Returns each choice's text, with the arguments of its tool calls."""
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        calls = choice["delta"].get("tool_calls", [])
        added = choice["delta"].get("content") or "".join(c["function"]["arguments"] for c in calls)
        texts[choice["index"]] = texts.get(choice["index"], "") + added
    return [texts[index] for index in sorted(texts)]


@pytest.mark.parametrize("cache_prompt", [True, False])
def test_choices_differ_and_their_prompt_is_prefilled_once_in_a_fleet(
    gateway, start_worker, cache_prompt
):
    workers = [start_worker(is_live=True) for _ in range(2)]
    body = chat("word " * 900, n=3, max_tokens=20, cache_prompt=cache_prompt, **HOT)
    reply = gateway.http.post(CHAT, json=body).json()
    texts, usage = [choice["message"]["content"] for choice in reply["choices"]], reply["usage"]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert (len(set(texts)), usage["completion_tokens"]) == (3, 60)
    tokens = sum(len(span.tokens) for w in workers for spans in w.target.passes for span in spans)
    assert 900 < usage["prompt_tokens"] < tokens < usage["prompt_tokens"] + 300


def test_several_prompts_come_back_in_order_also_with_more_choices_than_slots(gateway, worker):
    def texts(prompt, **fields):
        reply = gateway.sdk.completions.create(
            model="m", prompt=prompt, max_tokens=3, temperature=0, **fields
        )
        return [choice.text for choice in reply.choices], reply.usage.prompt_tokens

    (a,), (b,) = (texts(prompt)[0] for prompt in ("a", "b c"))
    assert texts(["a", "b c"], n=3) == ([a] * 3 + [b] * 3, 3)


def test_a_resume_gives_each_choice_its_rest(gateway, worker):
    body = chat(n=3, max_tokens=30, grace_seconds=5, stream_options={"include_usage": True}, **HOT)
    stream = Stream(gateway, body).finish()
    assert sum(not chunk["choices"] for chunk in stream.chunks) == 1
    for count in (1, 7, len(stream.chunks) - 1):
        had = stream.chunks[:count]
        rest = Resumed(gateway, stream.id, had[-1]["event_id"]).finish()
        assert by_choice(had + rest.chunks) == by_choice(stream.chunks)
        assert (len(had + rest.chunks), rest.is_done) == (len(stream.chunks), True)
    answer = gateway.http.get(f"/v1/requests/{stream.id}/events", headers={"Last-Event-ID": "3"})
    assert refusal(answer) == (409, "cannot_resume")
    assert gateway.get(f"/v1/requests/{stream.id}")["completion_tokens"] == 90


@pytest.mark.parametrize("how", ["stop", "disconnect"])
def test_stopping_ends_running_and_queued_choices(gateway, start_worker, how):
    start_worker(is_live=True, slots=2)
    stream = Stream(gateway, chat(n=5))
    wait_for(lambda: len(gateway.busy_slots()) == 2)
    if how == "stop":
        gateway.http.post(f"/v1/requests/{stream.id}/stop")
        reasons = [c["finish_reason"] for chunk in stream.finish().chunks for c in chunk["choices"]]
        assert list(filter(None, reasons)) == ["abort"] * 5
    else:
        stream.response.close()
    wait_for(lambda: gateway.state_of(stream.id) == "finished" and not gateway.busy_slots())


def test_each_choice_counts_against_a_keys_limit(start_gateway, worker, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[keys.a]\nkey = "k"\nmax_concurrent = 2\n')
    server = start_gateway("--keys", keys, key="k")
    assert [server.http.post(CHAT, json=chat(n=n, max_tokens=2)).status_code for n in (3, 2)] == [
        400,
        200,
    ]


@pytest.mark.parametrize("kind", ["schema", "tool"])
def test_structured_choices_survive_a_killed_worker(gateway, start_worker, spawn_worker, kind):
    schema = {"type": "object", "properties": {"words": WORDS}, "required": ["words"]}
    tool = {"type": "function", "function": WEATHER | {"parameters": schema}}
    fields = {"json_schema": schema}
    if kind == "tool":
        fields = {"tools": [tool, TOOLS[1]], "tool_choice": tool}
    body = chat(n=2, stream_options={"include_usage": True}, **HOT, **fields)
    worker = start_worker()
    undisturbed = Stream(gateway, body).finish()
    worker.stop()

    first = spawn_worker()
    stream = Stream(gateway, body)
    while not all('["' in text[:-3] for text in [*by_choice(stream.chunks), "", ""][:2]):
        assert stream.read_chunk()
    first.process.send_signal(signal.SIGSTOP)  # inside a string
    start_worker()
    first.process.kill()
    texts = by_choice(stream.finish().chunks)
    assert gateway.get(f"/v1/requests/{stream.id}")["failovers"] == 2
    assert texts == by_choice(undisturbed.chunks)
    assert (
        stream.chunks[-1]["usage"]["total_tokens"]
        == undisturbed.chunks[-1]["usage"]["total_tokens"]
    )
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    assert str(stream.chunks).count("'name': 'weather'") == (2 if kind == "tool" else 0)
