"""Several workers and gateways on one Redis, and what happens when a part goes away."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.processes import Server
from tests.support.requests import CHAT, Stream, chat, user
from tests.support.scripted_worker import ScriptedWorker
from tests.support.waiting import wait_for


@pytest.fixture
def start_gateway(cleanup):
    def start(redis_url):
        server = Server("gateway", "--redis-url", redis_url)
        cleanup.callback(server.close)
        return server

    return start


def test_two_workers_behind_two_gateways_serve_one_queue(
    broker, gateway, start_worker, start_gateway
):
    gateways = [gateway, start_gateway(broker.url)]
    workers = [start_worker(slots=1), start_worker(slots=1)]
    alone = [Stream(gateway, chat(f"Q{n}", max_tokens=30)).finish().text for n in range(4)]
    for worker in workers:
        worker.hold()
    streams = [Stream(gateways[n % 2], chat(f"Q{n}", max_tokens=30)) for n in range(4)]
    for worker in workers:
        worker.wait_until_held()
    records = [gateway.get(f"/v1/requests/{stream.id}") for stream in streams]
    assert {record["worker"] for record in records[:2]} == {worker.name for worker in workers}
    assert [record["queue_position"] for record in records[2:]] == [1, 2]

    gateways[1].http.post(f"/v1/requests/{streams[0].id}/stop")  # it came in at the other gateway
    next(w for w in workers if w.name == records[0]["worker"]).wait_for_cancel(streams[0].id)
    for worker in workers:
        worker.release()
    assert streams[0].finish().finish_reason == "abort"
    assert [stream.finish().text for stream in streams[1:]] == alone[1:]


def test_many_requests_at_once_each_get_their_own_text(gateway, start_worker):
    start_worker(), start_worker()
    bodies = [chat(f"Q{n % 5}", max_tokens=6) for n in range(150)]
    alone = [Stream(gateway, body).finish().text for body in bodies[:5]]
    with ThreadPoolExecutor(75) as pool:
        assert list(pool.map(lambda b: Stream(gateway, b).finish().text, bodies)) == alone * 30


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_whose_worker_is_killed_ends_with_an_error(
    broker, gateway, small_model, cleanup, stream
):
    command = [sys.executable, "-m", "tests.support.scripted_worker", broker.url, small_model]
    process = cleanup.enter_context(subprocess.Popen(command))
    cleanup.callback(process.kill)
    gateway.wait_for_workers(1)

    def ask():
        return list(
            gateway.sdk.chat.completions.create(model="", messages=user("Hi"), stream=stream)
        )

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask)
        wait_for(lambda: any(slot["kv_cells"] > 35 for slot in gateway.get("/slots")))
        process.kill()
        with pytest.raises(openai.APIError) as caught:
            reply.result()
    assert caught.value.code == "worker_lost"
    assert stream or caught.value.status_code == 503


def test_a_worker_that_is_told_to_stop_ends_its_requests_with_an_error(gateway, worker):
    worker.hold()
    stream = Stream(gateway, chat())
    worker.wait_until_held()
    worker.stop()
    assert (stream.finish().error["code"], stream.is_done) == ("worker_lost", False)
    assert gateway.get("/slots") == []


def test_a_gateway_that_shuts_down_says_so_and_frees_the_slot(
    broker, gateway, worker, start_gateway
):
    leaving = start_gateway(broker.url)
    worker.hold()
    stream = Stream(leaving, chat())
    worker.wait_until_held()
    leaving.process.send_signal(signal.SIGTERM)
    assert stream.finish().error["code"] == "gateway_shutdown"
    worker.wait_for_cancel(stream.id)


def test_dropped_connections_lose_and_repeat_no_token(broker, gateway, worker):
    alone = Stream(gateway, chat(max_tokens=40)).finish().text
    worker.hold()
    stream = Stream(gateway, chat(max_tokens=40))
    for _ in range(4):
        worker.allow(2)
        for kind in ("pubsub", "normal"):
            broker.client.client_kill_filter(_type=kind, skipme=True)
    worker.release()
    assert stream.finish().text == alone


@pytest.mark.parametrize("returns", [True, False])
def test_losing_redis_ends_open_requests_with_an_error(
    redis_server, start_gateway, small_model, cleanup, returns
):
    gateway = start_gateway(redis_server.url)
    worker = ScriptedWorker(redis_server.url, small_model).start()
    cleanup.callback(worker.stop)
    gateway.wait_for_workers(1)
    worker.hold()
    stream = Stream(gateway, chat())
    worker.wait_until_held()

    redis_server.kill()
    for response in (gateway.http.get("/health"), gateway.http.post(CHAT, json=chat())):
        assert (response.status_code, response.json()["error"]["code"]) == (
            503,
            "redis_unavailable",
        )
    if returns:
        redis_server.start()
    assert stream.finish().error["code"] == ("request_lost" if returns else "redis_unavailable")
    if returns:
        worker.release()
        wait_for(lambda: gateway.http.get("/health").status_code == 200)
        assert Stream(gateway, chat(max_tokens=3)).finish().finish_reason == "length"
        wait_for(lambda: gateway.busy_slots() == [])
