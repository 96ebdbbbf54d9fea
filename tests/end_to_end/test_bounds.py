"""What one caller can make a gateway or Redis hold, and refusals that name their cause."""

import gzip
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from common.broker.worker_side import WorkerBroker
from tests.support.requests import CHAT, Stream, chat, new_id, refusal, send_on_raw_socket
from tests.support.waiting import DEADLINE_SECONDS, wait_for
from worker.slots.slot import WorkerVocabulary

RESPONSES = "/v1/responses"


def response(**fields):
    return {"input": "Hi", "max_output_tokens": 1} | fields


def test_a_burst_of_choices_keeps_the_queues_bound_and_leaves_with_its_clients(
    broker, gateway, worker
):
    worker.hold()  # so the queue only grows, and its last length is its peak
    queue = f"rq:queue:{worker.card.queue}"
    clients = [send_on_raw_socket(gateway, chat(n=64, stream=True)) for _ in range(200)]
    statuses = [client.recv(12)[-3:] for client in clients]
    assert set(statuses) == {b"200", b"429"}
    assert 1024 - 64 <= broker.client.llen(queue) < 1024 + 64
    assert statuses.count(b"200") <= 1024 // 64 + 1
    for client in clients:
        client.close()
    wait_for(lambda: not broker.client.exists(queue))
    worker.release()
    wait_for(lambda: not broker.client.keys("rq:job:*") and not gateway.busy_slots())


def test_nothing_is_queued_for_clients_that_left_while_redis_was_slow(
    broker, start_gateway, worker
):
    gateway = start_gateway()
    gateway.wait_for_workers(1)
    gateway.http.post("/tokenize", json={"content": "Hi"})  # so that tokenizing is no delay
    earlier = set(broker.client.keys("paceline:events:*"))
    broker.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(4):
            with send_on_raw_socket(gateway, chat(n=64)):
                gateway.http.get("/livez")
        gateway.http.get("/livez")  # by now it has seen them all go
    finally:
        broker.process.send_signal(signal.SIGCONT)
    gateway.process.terminate()  # it exits once it has dealt with every request
    assert gateway.process.wait(DEADLINE_SECONDS) == 0
    assert set(broker.client.keys("paceline:events:*")) <= earlier
    assert worker.target.passes == []


def test_each_key_stores_only_so_much_and_loses_nothing(broker, start_gateway, worker):
    gateway = start_gateway("--max-stored", "1", "--api-key", "a,b", key="a")
    body = response(metadata={"note": "x" * 60_000})
    answers = [gateway.http.post(RESPONSES, json=body) for _ in range(20)]
    stored = [each.json()["id"] for each in answers if each.status_code == 200]
    assert 15 <= len(stored) <= 17
    assert refusal(answers[-1]) == (429, "storage_limit")
    assert "--max-stored" in answers[-1].text
    assert answers[-1].headers["Retry-After"]
    assert gateway.get(f"{RESPONSES}/{stored[0]}")["metadata"] == body["metadata"]

    assert gateway.http.post(RESPONSES, json=body | {"store": False}).status_code == 200
    as_other = {"Authorization": "Bearer b"}
    assert gateway.http.post(RESPONSES, json=body, headers=as_other).status_code == 200
    gateway.http.delete(f"{RESPONSES}/{stored[0]}")
    assert gateway.http.post(RESPONSES, json=body).status_code == 200


def test_a_request_whose_choices_could_never_fit_is_told_so(start_gateway, worker):
    gateway = start_gateway("--max-held", "1", "--api-key", "c", key="c")
    body = chat(max_tokens=1)
    body["grammar"] = "root ::= " + " | ".join(f'"{new_id()}"' for _ in range(1500))
    assert refusal(gateway.http.post(CHAT, json=body | {"n": 64})) == (413, "request_too_large")
    assert gateway.http.post(CHAT, json=body).status_code == 200


def test_a_keys_bodies_count_until_their_requests_end(start_gateway, worker):
    gateway = start_gateway("--max-held", "1", "--api-key", "a,b", key="a")
    body = chat(max_tokens=1, padding="x" * 600_000)
    worker.hold()
    first = Stream(gateway, body)
    assert refusal(gateway.http.post(CHAT, json=body)) == (429, "memory_limit")
    other = Stream(gateway, body, {"Authorization": "Bearer b"})
    worker.release()
    assert first.finish().is_done
    assert other.finish().is_done
    wait_for(lambda: gateway.http.post(CHAT, json=body).status_code == 200)


def test_a_reply_counts_until_its_client_has_read_it(start_gateway, worker):
    """The unread reply has 20 MB, which is more than a socket's buffers hold."""
    gateway, request_id = start_gateway("--max-held", "8", "--api-key", "d", key="d"), new_id()
    worker.engine._vocabulary = WorkerVocabulary(lambda _: b"x" * 100_000, frozenset())
    events = f"/v1/requests/{request_id}/events"
    body = chat(request_id=request_id, max_tokens=200)
    with gateway.http.stream("POST", CHAT, json=body):
        assert refusal(gateway.http.get(events)) == (429, "memory_limit")
        assert gateway.http.post(f"/v1/requests/{request_id}/stop").status_code == 200
    whole = wait_for(lambda: (it := gateway.http.get(events)).status_code == 200 and it.text)
    assert whole.count("x" * 100_000) == 200
    assert whole.endswith("data: [DONE]\n\n")


def test_references_cannot_multiply_a_stored_item(gateway, worker):
    worker.engine._vocabulary = WorkerVocabulary(lambda _: b"x" * 10_000, frozenset())
    (item,) = gateway.http.post(RESPONSES, json=response()).json()["output"]
    answer = gateway.http.post(RESPONSES, json=response(input=[{"id": item["id"]}] * 1000))
    assert (answer.status_code, "8 MiB of items" in answer.text) == (400, True)


def optional(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}


def tools(count, **fields):
    return [{"type": "function", "function": {"name": f"f{n}"} | fields} for n in range(count)]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, chat(json_schema=optional(5000)), "5000 optional properties"),
        (CHAT, chat(json_schema={"items": optional(5000)}), "5000 optional properties"),
        (CHAT, chat(tools=tools(1, parameters=optional(5000), strict=True)), "may have 2500"),
        (CHAT, chat(tools=tools(513)), "up to 512"),
        (CHAT, chat(tools=tools(5000)), "up to 512"),
        (CHAT, chat(stop=["x"] * 5000), "up to 64"),
        (RESPONSES, response(metadata={"a": "x" * 7_000_000}), "`metadata` may take up to 64 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gateway_itself_refuses_and_names_the_real_limit(gateway, worker, path, body, cause):
    answer = gateway.http.post(path, json=body)
    assert (answer.status_code, cause in answer.text) == (400, True), answer.text
    assert worker.target.passes == []


def test_a_compressed_body_is_refused_as_that_and_a_mislabelled_one_works(gateway, worker):
    plain = json.dumps(chat(max_tokens=1)).encode()

    def post(content, encoding):
        return gateway.http.post(CHAT, content=content, headers={"Content-Encoding": encoding})

    for answer in (post(gzip.compress(plain), "gzip"), post(gzip.compress(plain), "")):
        assert refusal(answer) == (415, "unsupported_encoding")
        assert "Content-Encoding: gzip" in answer.text
    assert refusal(post(b"\x28\xb5\x2f\xfd", "zstd")) == (415, "unsupported_encoding")
    assert post(plain, "utf-8").status_code == 200


def test_the_responses_cancel_route_leaves_a_chat_alone(gateway, worker):
    worker.hold()
    stream = Stream(gateway, chat(max_tokens=2))
    answer = gateway.http.post(f"{RESPONSES}/{stream.id}/cancel")
    assert refusal(answer) == (404, "request_not_found")
    worker.release()
    assert stream.finish().finish_reason == "length"


def test_a_whole_reply_that_a_shutdown_ends_says_when_to_retry(start_gateway, worker):
    gateway = start_gateway()
    worker.hold()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(gateway.http.post, CHAT, json=chat())
        worker.wait_until_held()
        gateway.process.send_signal(signal.SIGINT)
    assert refusal(answer.result()) == (503, "gateway_shutdown")
    assert answer.result().headers["Retry-After"] == "1"
    gateway.process.wait()


def test_a_vocabulary_that_fails_to_load_is_the_servers_error(broker, start_gateway, worker):
    gateway = start_gateway()
    card = replace(worker.card, name="damaged", queue="damaged", header=worker.card.header[:999])
    other = WorkerBroker(broker.client, "other", card, lease_seconds=60)
    other.heartbeat(worker.engine.report(), "")
    try:
        gateway.wait_for_workers(2)
        for _ in range(3):
            answer = gateway.http.post(CHAT, json=chat(model="damaged"))
            assert refusal(answer) == (500, "vocabulary_error")
        assert Stream(gateway, chat(model="scripted", max_tokens=1)).finish().is_done
    finally:
        other.retire()
    assert "cannot load the vocabulary of damaged" in gateway.output
