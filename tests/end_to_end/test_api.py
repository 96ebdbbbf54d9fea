"""What clients see on the wire, with a scripted worker behind a real gateway and Redis."""

import json
import re
import threading

import openai
import pytest

from tests.support.requests import CHAT, Stream, chat, new_id, user
from tests.support.waiting import wait_for

FAMILY = "안녕하세요 👩‍👩‍👧‍👦!"


def test_a_stream_has_only_data_lines_and_bare_comments(gateway, worker):
    worker.say("One two three four five six seven.")
    worker.hold()
    with gateway.http.stream("POST", CHAT, json=chat(stream=True)) as response:
        pieces = response.iter_bytes()
        raw = next(pieces)  # a keep-alive: the headers came before any token
        worker.release()
        raw += b"".join(pieces)

    assert re.fullmatch(rb":\n\n((:|data: \{[^\r\n]*\})\n\n)+data: \[DONE\]\n\n(:\n\n)*", raw)
    chunks = [json.loads(line) for line in re.findall(rb"data: (\{.*)", raw)]
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": "One"}
    assert {chunk["id"] for chunk in chunks} == {response.headers["X-Request-Id"]}
    assert ["timings" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert not any("usage" in chunk for chunk in chunks)
    assert response.headers["X-Accel-Buffering"] == "no"


def test_the_sdk_reads_a_stream_with_a_pause_and_keep_alives(gateway, worker):
    worker.say("One two three four five six seven.")
    worker.hold()
    stream = gateway.sdk.chat.completions.create(model="any", messages=user("Hi"), stream=True)
    worker.allow()
    chunks = [next(stream)]
    threading.Timer(0.3, worker.release).start()  # the pause is the case under test
    chunks += stream
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (text, chunks[-1].choices[0].finish_reason) == (
        "One two three four five six seven.",
        "stop",
    )


def test_usage_comes_in_one_chunk_of_its_own_when_asked(gateway, worker):
    tokens = worker.say("One two three four five six.")
    stream = Stream(gateway, chat(stream_options={"include_usage": True})).finish()
    (chunk,) = (chunk for chunk in stream.chunks if "usage" in chunk)
    assert chunk is stream.chunks[-1]
    assert chunk["choices"] == []
    assert chunk["usage"] == {
        "prompt_tokens": 31,
        "completion_tokens": len(tokens) + 1,
        "total_tokens": 31 + len(tokens) + 1,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
    }
    assert chunk["timings"]["draft_n"] == chunk["timings"]["draft_n_accepted"] == 5


@pytest.mark.parametrize("stream", [False, True])
def test_completions_work_through_the_sdk(gateway, worker, stream):
    worker.say(" upon a time there was")
    reply = gateway.sdk.completions.create(model="x", prompt="Once", max_tokens=3, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(choice.text for choice in choices) == " upon a time"
    assert choices[-1].finish_reason == "length"


def test_every_substring_of_a_reply_stops_it_before_its_first_match(gateway, worker):
    text = "Is it?\nIt is, 한."
    worker.say(text)
    for stop in {text[i:j] for i in range(len(text)) for j in range(i + 1, len(text) + 1)}:
        expected = (text[: text.index(stop)], "stop")
        stream = Stream(gateway, chat(stop=stop)).finish()
        (choice,) = gateway.http.post(CHAT, json=chat(stop=[stop])).json()["choices"]
        assert (stream.text, stream.finish_reason) == expected
        assert (choice["message"]["content"], choice["finish_reason"]) == expected


def test_characters_that_span_tokens_arrive_whole_wherever_the_reply_is_cut(gateway, worker):
    tokens = worker.say(FAMILY)
    assert len(tokens) > len(FAMILY)
    for count in range(1, len(tokens) + 1):
        data = b"".join(map(worker.vocabulary.piece, tokens[:count]))
        assert Stream(gateway, chat(max_tokens=count)).finish().text == data.decode(errors="ignore")
    assert Stream(gateway, chat()).finish().text == FAMILY


@pytest.mark.parametrize(("words", "count"), [(3000, "3030"), (1_000_000, r"at least \d+")])
def test_a_prompt_that_is_too_long_is_a_400_with_both_counts(gateway, worker, words, count):
    with pytest.raises(openai.BadRequestError, match=rf"{count} tokens.* holds 2048") as caught:
        gateway.sdk.chat.completions.create(model="x", messages=user(" cat" * words), stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert worker.target.passes == []


def test_filling_the_context_ends_with_length(gateway, worker):
    reply = gateway.http.post(CHAT, json=chat(" cat" * 2000)).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == (
        "length",
        2048,
    )


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"{", 400),
        (b"[]", 400),
        (b'{"messages": "\xff"}', 400),
        (b'{"a":' + b"[" * 100_000, 400),
        (b'{"messages": [{"role": "user", "content": "x"}], "temperature": 1e999}', 400),
        (b" " * (8 * 2**20 + 1), 413),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_broken_body_gets_an_openai_error_and_disturbs_nobody(gateway, worker, body, status):
    worker.say("Still here.")
    worker.hold()
    bystander = Stream(gateway, chat())
    response = gateway.http.post(CHAT, content=body)
    worker.release()
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert bystander.finish().text == "Still here."


def test_a_body_may_have_a_bom_and_any_content_type(gateway, worker):
    worker.say("Fine.")
    body = json.dumps(chat("a\x00é"), ensure_ascii=False).encode("utf-8-sig")
    reply = gateway.http.post(CHAT, content=body, headers={"Content-Type": "text/plain"}).json()
    assert reply["choices"][0]["message"]["content"] == "Fine."


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/nope", 404), ("GET", CHAT, 405), ("POST", "/v1/requests/%00%0A/stop", 404)],
)
def test_unknown_routes_and_ids_get_an_openai_error(gateway, method, path, status):
    response = gateway.http.request(method, path)
    assert (response.status_code, response.json()["error"]["type"]) == (
        status,
        "invalid_request_error",
    )


def test_a_chosen_id_names_the_reply_and_cannot_be_used_twice(gateway, worker):
    body = chat(request_id=new_id(), max_tokens=2)
    assert gateway.http.post(CHAT, json=body | {"logit_bias": {"99999": 1}}).status_code == 400
    first = gateway.http.post(CHAT, json=body)  # a refused request does not keep its id
    assert first.json()["id"] == first.headers["X-Request-Id"] == body["request_id"]
    assert gateway.http.post(CHAT, json=body).status_code == 409


def test_status_and_slots_follow_a_request(gateway, start_worker):
    worker = start_worker(slots=1)
    worker.hold()
    running, waiting = Stream(gateway, chat(max_tokens=9)), Stream(gateway, chat(max_tokens=2))
    worker.allow(2)
    wait_for(lambda: gateway.get(f"/v1/requests/{running.id}")["completion_tokens"] == 5)

    assert gateway.get(f"/v1/requests/{running.id}") == {
        "id": running.id,
        "model": "scripted",
        "state": "running",
        "cancelled": False,
        "outcome": None,
        "queue_position": None,
        "worker": worker.name,
        "prompt_tokens": 31,
        "completion_tokens": 5,
        "failovers": 0,
        "model_state": None,
    }
    assert gateway.get(f"/v1/requests/{waiting.id}")["queue_position"] == 1
    slot = {"id": 0, "worker": worker.name, "model": "scripted", "is_processing": True}
    cells = {"n_ctx": 2048, "kv_cells": 35, "draft_kv_cells": 34}
    cells |= {"pool_used_cells": 35, "pool_cached_cells": 0}
    assert gateway.get("/slots") == [slot | {"state": "decode"} | cells]
    worker.release()
    waiting.finish()
    assert gateway.get(f"/v1/requests/{running.id}")["outcome"] == "length"


def test_health_says_why_no_request_could_be_served(gateway, start_worker):
    gateway.wait_for_workers(0)
    for response in (gateway.http.get("/health"), gateway.http.post(CHAT, json=chat())):
        assert (response.status_code, response.json()["error"]["code"]) == (503, "no_worker")
    assert gateway.http.get("/livez").status_code == 200
    start_worker()
    assert gateway.http.get("/health").status_code == 200
    assert [model.id for model in gateway.sdk.models.list()] == ["scripted"]


def test_with_two_models_the_name_picks_one(gateway, start_worker):
    start_worker().say("One.")
    other = start_worker(name="other")
    other.say("Two.")
    assert Stream(gateway, chat(model="other")).finish().text == "Two."
    with pytest.raises(openai.NotFoundError, match="other, scripted"):
        gateway.sdk.chat.completions.create(model="gpt", messages=user("Hi"))

    other.stop()
    gateway.wait_for_workers(1)
    assert gateway.http.post(CHAT, json=chat(model="other")).status_code == 503
    assert Stream(gateway, chat(model="gpt")).finish().text == "One."


def test_origins_tell_who_proposed_each_token_and_come_only_when_asked(gateway, worker):
    worker.say("One two three four five six")
    expected = list(
        zip(
            ["target", *["draft_model"] * 3, "target", "draft_model", "target"],
            ["One", " two", " three", " four", " five", " six", ""],
            strict=True,
        )
    )
    body = chat(token_origins=True)
    streamed = [chunk["choices"][0] for chunk in Stream(gateway, body).finish().chunks]
    for choices in (streamed, gateway.http.post(CHAT, json=body).json()["choices"]):
        origins = [origin for choice in choices for origin in choice.get("origins", [])]
        assert [(each["origin"], each["text"]) for each in origins] == expected
    assert "origins" not in gateway.http.post(CHAT, json=chat(stream=True)).text


@pytest.mark.parametrize("stop", ["요 x", "!?", "하세"])
def test_origins_add_up_to_the_text_when_some_is_held_back(gateway, worker, stop):
    worker.say(FAMILY)
    (choice,) = gateway.http.post(CHAT, json=chat(token_origins=True, stop=stop)).json()["choices"]
    text = "".join(origin["text"] for origin in choice["origins"])
    assert text == choice["message"]["content"] == FAMILY.partition(stop)[0]
