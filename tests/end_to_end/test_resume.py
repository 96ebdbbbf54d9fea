"""The events route, grace periods, and requests whose gateway has died."""

import json
import re
import signal

import pytest

from tests.support.requests import CHAT, Resumed, Stream, chat, new_id, refusal
from tests.support.waiting import wait_for

TEXT = "One two three 안녕하세요 four five six seven eight nine ten."


def events(gateway, request_id, after=""):
    return gateway.http.get(f"/v1/requests/{request_id}/events", headers={"Last-Event-ID": after})


def test_a_resume_from_every_event_gives_exactly_the_rest(gateway, start_gateway, worker):
    worker.say(TEXT)
    body = chat(grace_seconds=5, token_origins=True, stream_options={"include_usage": True})
    stream, other = Stream(gateway, body).finish(), start_gateway()
    assert Resumed(other, stream.id).finish().chunks == stream.chunks
    for count, chunk in enumerate(stream.chunks, 1):
        for after in (chunk["event_id"], count):
            rest = Resumed(other, stream.id, after).finish()
            assert (rest.chunks, rest.is_done) == (stream.chunks[count:], True)
    assert events(other, stream.id, str(len(stream.chunks) + 1)).status_code == 204
    by_query = other.http.get(f"/v1/requests/{stream.id}/events?last_event_id={count}")
    assert re.fullmatch(r"id: \S+\ndata: \[DONE\]\n\n", by_query.text)


def test_a_live_resume_has_ids_and_a_keep_alive_that_dispatches_nothing(gateway, worker):
    worker.say(TEXT)
    worker.hold()
    stream, data = Stream(gateway, chat()), b""
    worker.allow()
    with gateway.http.stream("GET", f"/v1/requests/{stream.id}/events") as response:
        for piece in response.iter_bytes():
            data += piece
            if b"\n\n:\n" in data:
                worker.release()
    assert re.fullmatch(rb"((:\n)*id: \d+-[0-9a-f]{8}\ndata: .+\n\n)+", data)
    assert "event_id" not in stream.finish().chunks[0]


def test_a_plain_completion_can_be_read_again_as_a_stream(gateway, worker):
    whole = gateway.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 9}).json()
    chunks = Resumed(gateway, whole["id"]).finish().chunks
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["choices"][0]["text"]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("x", (400, "invalid_request")),
        ("-1", (400, "invalid_request")),
        ("99", (409, "cannot_resume")),
        ("1-00000000", (409, "cannot_resume")),
    ],
)
def test_an_event_id_that_the_reply_lacks_is_refused(gateway, worker, after, expected):
    assert (
        refusal(events(gateway, Stream(gateway, chat(max_tokens=9)).finish().id, after)) == expected
    )
    assert refusal(events(gateway, "unknown")) == (404, "request_not_found")


def test_a_live_reply_whose_checksum_differs_ends_with_an_error(gateway, worker):
    worker.hold()
    stream = Stream(gateway, chat())
    resumed = Resumed(gateway, stream.id, "1-00000000")
    worker.allow(2)
    assert [chunk["error"]["code"] for chunk in resumed.finish().chunks] == ["cannot_resume"]


def test_a_failure_is_an_event_of_the_reply(gateway, worker):
    worker.hold()
    stream = Stream(gateway, chat())
    worker.wait_until_held()
    worker.stop()
    error = stream.finish().error
    event_id, data = re.fullmatch(
        r"id: (.+)\ndata: (.+)\n\n", events(gateway, stream.id).text
    ).groups()
    assert json.loads(data)["error"] == error
    assert events(gateway, stream.id, event_id).status_code == 204


def test_a_request_lives_while_it_has_any_reader(gateway, start_gateway, worker):
    worker.hold()
    first = Stream(gateway, chat())
    second, third = Resumed(gateway, first.id), Resumed(start_gateway(), first.id)
    for reader, line in ((first, "request"), (second, "resume")):
        reader.response.close()
        gateway.wait_for_line(f"{line} id={first.id}")
    worker.allow(2)
    assert third.read_chunk()
    assert not gateway.get(f"/v1/requests/{first.id}")["cancelled"]
    third.response.close()
    worker.wait_for_cancel(first.id)


def test_a_grace_period_lets_a_reader_come_back_and_ends_if_none_does(gateway, worker):
    worker.say(TEXT)
    worker.hold()
    kept, left = (Stream(gateway, chat(grace_seconds=seconds)) for seconds in (60, 0.2))
    worker.allow(2)
    assert kept.read_chunk()
    for stream in (kept, left):
        stream.response.close()
    worker.wait_for_cancel(left.id)
    rest = Resumed(gateway, kept.id, kept.chunks[-1]["event_id"])
    worker.release()
    assert kept.text + rest.finish().text == TEXT
    assert "nobody was reading" in Resumed(gateway, left.id).finish().error["message"]
    wait_for(lambda: gateway.busy_slots() == [])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_gateways_requests_are_cancelled_unless_they_are_resumed(
    broker, gateway, start_gateway, start_worker, number
):
    doomed, worker = start_gateway(), start_worker(slots=2)
    worker.say(TEXT)
    worker.hold()
    resumed, running, queued = (Stream(doomed, chat()) for _ in range(3))
    doomed.process.send_signal(number)
    try:
        reader = Resumed(gateway, resumed.id)
        wait_for(lambda: {gateway.state_of(each.id) for each in (running, queued)} == {"finished"})
    finally:
        doomed.process.send_signal(signal.SIGCONT)
    worker.wait_for_cancel(running.id)
    worker.release()
    assert reader.finish().text == TEXT
    assert number == signal.SIGKILL or running.finish().error["code"] == "request_lost"
    assert broker.client.keys("paceline:reading:*") + broker.client.keys("paceline:unread") == []


def test_a_prompt_leaves_redis_with_the_ending_and_the_reply_after_the_retention(
    broker, start_gateway, worker
):
    gateway, request_id = start_gateway("--retention", "1"), new_id()
    gateway.http.post(CHAT, json=chat(request_id=request_id, max_tokens=3)).raise_for_status()
    assert broker.client.keys(f"rq:*{request_id}*") == []
    wait_for(lambda: broker.client.keys(f"*{request_id}*") == [])
