"""Admission: queue limits, requests that wait for a model, and limits on request bodies."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import msgspec
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.broker.worker_side import WorkerBroker, loading
from gateway.dialects.openai.requests import ChatBody, CompletionBody
from gateway.dialects.options import UNSUPPORTED
from tests.support.processes import Process
from tests.support.requests import CHAT, Stream, chat, new_id, refusal, send_on_raw_socket, user
from tests.support.scripted_worker import ScriptedWorker
from tests.support.waiting import wait_for
from worker.slots.slot import WorkerVocabulary


def test_a_full_queue_gives_a_429_and_a_long_wait_a_503(start_gateway, start_worker):
    gateway, worker = start_gateway("--max-queue", "2", "--max-wait", "3"), start_worker(slots=1)
    worker.hold()
    running = Stream(gateway, chat(max_tokens=2))
    worker.wait_until_held()
    waiting, request_id = [Stream(gateway, chat()) for _ in range(2)], new_id()
    with pytest.raises(openai.RateLimitError) as caught:
        gateway.sdk.chat.completions.create(
            model="", messages=user("Hi"), extra_body={"request_id": request_id}
        )
    assert caught.value.code == "queue_full"
    assert int(caught.value.response.headers["Retry-After"]) >= 1
    assert [stream.finish().error["code"] for stream in waiting] == ["queue_timeout"] * 2
    again = gateway.http.post(CHAT, json=chat(request_id=request_id))
    assert refusal(again) == (503, "queue_timeout")
    worker.release()
    assert running.finish().finish_reason == "length"


@pytest.mark.parametrize(
    "fields", [{"priority": "background"}, {"priority": 5}, {"service_tier": "flex"}]
)
def test_background_work_waits_behind_later_interactive_work(gateway, start_worker, fields):
    worker = start_worker(slots=1)
    worker.hold()
    streams = [Stream(gateway, chat(max_tokens=1))]
    worker.wait_until_held()
    streams += [Stream(gateway, chat(max_tokens=1, **each)) for each in (fields, {"priority": 0})]
    assert [gateway.get(f"/v1/requests/{s.id}")["queue_position"] for s in streams] == [None, 2, 1]
    worker.release()
    assert [stream.finish().finish_reason for stream in streams] == ["length"] * 3


def test_requests_wait_while_a_model_loads_and_can_be_stopped(
    redis_server, start_gateway, small_model, cleanup
):
    gateway = start_gateway(redis_url=redis_server.url)
    assert refusal(gateway.http.post(CHAT, json=chat())) == (503, "no_worker")
    with ThreadPoolExecutor() as pool, loading(redis_server.client, "scripted"):
        wait_for(lambda: "scripted is still loading" in gateway.http.get("/health").text)
        served, stopped = (
            pool.submit(gateway.http.post, CHAT, json=chat(request_id=name, max_tokens=2))
            for name in "ab"
        )
        wait_for(lambda: gateway.state_of("a") == gateway.state_of("b") == "preparing")
        gateway.http.post("/v1/requests/b/stop")
        assert stopped.result().json()["choices"][0]["finish_reason"] == "abort"
        cleanup.callback(ScriptedWorker(redis_server.url, small_model).start().stop)
        assert served.result().json()["usage"]["completion_tokens"] == 2


def test_a_request_for_a_model_that_fails_to_load_goes_to_no_other(broker, gateway, worker):
    with ThreadPoolExecutor() as client:
        with loading(broker.client, "second"):
            wait_for(lambda: broker.client.zscore("paceline:loading", "second"))
            gateway.http.get("/health")
            request_id = new_id()
            body = chat(model="second", request_id=request_id, max_tokens=1)
            answer = client.submit(gateway.http.post, CHAT, json=body)
            wait_for(lambda: gateway.state_of(request_id) == "preparing")
        broker.client.delete("paceline:loading")
    assert refusal(answer.result()) == (503, "no_worker")


def test_the_parts_may_start_before_redis(redis_server, start_gateway, tiny_model, cleanup):
    redis_server.kill()
    worker = Process("worker", "-m", tiny_model, "-t", "1", "--redis-url", redis_server.url)
    cleanup.callback(worker.close)
    gateway = start_gateway(redis_url=redis_server.url)
    worker.wait_for_line("(?s)will keep trying.*serves")
    assert refusal(gateway.http.get("/health")) == (503, "redis_unavailable")
    redis_server.start()
    wait_for(lambda: gateway.http.get("/health").status_code == 200)
    assert Stream(gateway, chat(max_tokens=2, ignore_eos=True)).finish().finish_reason == "length"


def test_a_client_that_stops_reading_holds_up_nobody(gateway, worker):
    """The unread reply has 20 MB, which is more than a socket's buffers hold."""
    worker.engine._vocabulary = WorkerVocabulary(lambda _: b"x" * 10_000, frozenset())
    request_id = new_id()
    body = chat(request_id=request_id, stream=True)
    with send_on_raw_socket(gateway, body) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        wait_for(lambda: gateway.state_of(request_id) == "finished")
        assert gateway.busy_slots() == []
        assert Stream(gateway, chat(max_tokens=9)).finish().is_done


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("fits", "too_much", "message"),
    [
        ({"x": nested(63)}, {"x": nested(64)}, "64 levels"),
        ({"x": '\\"[{,' * 300_000}, {"x": [0] * 2**18}, "262144 values"),
        ({"x": [""] * 200_000}, {"x": [""] * 2**20}, "262144 values"),
        ({"stop": ["stop"] * 64}, {"stop": ["stop"] * 65}, "64 strings"),
        ({"stop": "x" * 1024}, {"stop": "x" * 1025}, "1024 characters"),
        ({"logit_bias": [[1, 0]] * 4096}, {"logit_bias": [[1, 0]] * 4097}, "4096 entries"),
        ({"messages": user("x") * 100}, {"messages": user("x") * 4097}, "4096 entries"),
        ({"grace_seconds": 300}, {"grace_seconds": 301}, "grace_seconds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_accepts_its_maximum_and_is_named_in_the_refusal(
    gateway, worker, fits, too_much, message
):
    assert gateway.http.post(CHAT, json=chat(max_tokens=1) | fits).status_code == 200
    response = gateway.http.post(CHAT, json=chat() | too_much)
    assert (response.status_code, message in response.text) == (400, True)


def test_a_body_that_is_announced_as_too_large_is_refused_unread(gateway):
    address = urlsplit(gateway.url)
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2**30}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_template_that_loops_costs_one_400(broker, gateway, worker):
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    card = msgspec.structs.replace(worker.card, name="loops", queue="loops", chat_template=loop)
    other = WorkerBroker(broker.client, "other", card, lease_seconds=60)
    other.heartbeat(worker.engine.report(), "")
    try:
        gateway.wait_for_workers(2)
        with ThreadPoolExecutor() as pool:
            doomed = pool.submit(gateway.http.post, CHAT, json=chat(model="loops"))
            while not doomed.done():
                assert Stream(gateway, chat(model="scripted", max_tokens=2)).finish().is_done
    finally:
        other.retire()
    assert (doomed.result().status_code, "more than 5 s" in doomed.result().text) == (400, True)


_SHAPES = (ChatBody, CompletionBody)
FIELDS = sorted({name for shape in _SHAPES for name in shape.__struct_fields__} | set(UNSUPPORTED))
WORDS = st.sampled_from(["role", "content", "type", "text", "user", "1", "nan", "-inf", "1e400"])
EDGES = st.sampled_from([0, 1, -1, 0.5, 2**31, 2**63, -(2**63) - 1, 10**30, 1e308, 5e-324])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | WORDS | EDGES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


def test_no_body_gets_a_500(gateway, worker):
    worker.say("Fine.")
    statuses = set()

    @settings(max_examples=1000)
    @given(
        st.sampled_from([CHAT, "/v1/completions"]),
        st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3),
        st.none() | st.tuples(st.integers(0, 200), st.binary(max_size=3)),
    )
    def post(path, fields, damage):
        body = json.dumps(chat(prompt="a", max_tokens=3, grace_seconds=0) | fields).encode()
        if damage:
            body = body[: damage[0]] + damage[1] + body[damage[0] + 1 :]
        response = gateway.http.post(path, content=body)
        statuses.add(response.status_code)
        assert response.status_code < 500, response.text
        assert "server_error" not in response.text

    post()
    assert statuses >= {200, 400}
