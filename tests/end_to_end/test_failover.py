"""Workers that die, freeze, hang or drain, and gateways that drain."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.conftest import SMALL
from tests.support.processes import SMALL_BATCHES, Process
from tests.support.requests import CHAT, Resumed, Stream, chat, refusal, user
from tests.support.waiting import wait_for

LONG = chat(max_tokens=120, stream_options={"include_usage": True})


def status(gateway, stream):
    return gateway.get(f"/v1/requests/{stream.id}")


def started_stream(gateway, body):
    stream = Stream(gateway, body)
    assert stream.read_chunk()
    return stream


@pytest.fixture
def undisturbed(start_worker, gateway):
    worker = start_worker()
    text = Stream(gateway, LONG).finish().text
    worker.stop()
    return text


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGINT])
def test_a_reply_goes_on_when_its_worker_is_lost(
    gateway, undisturbed, spawn_worker, start_worker, number
):
    first, other = spawn_worker(), start_worker(slots=1)
    other.hold()
    streams = [Stream(gateway, LONG) for _ in range(3)]  # the first worker gets one or more
    wait_for(
        lambda: any(s["worker"] == first.name and s["kv_cells"] for s in gateway.get("/slots"))
    )
    first.process.send_signal(number)
    other.release()
    for stream in streams:
        assert (stream.finish().text, stream.is_done) == (undisturbed, True)
        assert stream.chunks[-1]["usage"]["completion_tokens"] == 120
    assert sum(status(gateway, stream)["failovers"] for stream in streams) >= 1
    wait_for(lambda: gateway.metric("/metrics/fleet", "failovers_total", worker=other.name))
    if number == signal.SIGSTOP:
        first.process.send_signal(signal.SIGCONT)
        gateway.wait_for_workers(2)
        wait_for(lambda: gateway.busy_slots() == [])
        assert [Resumed(gateway, each.id).finish().text for each in streams] == [undisturbed] * 3
    else:
        assert first.process.wait() == (-number if number == signal.SIGKILL else 0)


def test_a_worker_hands_over_in_the_middle_of_a_step(gateway, undisturbed, start_worker):
    first = start_worker()
    first.hold()
    stream = Stream(gateway, LONG)
    first.allow(3)
    first.wait_until_held()
    start_worker()
    first.link.drain(30)
    assert stream.finish().text == undisturbed


def test_a_step_longer_than_many_leases_causes_no_failover(gateway, start_worker):
    slow = start_worker(lease=1.0)
    slow.hold()
    stream = Stream(gateway, chat(max_tokens=5))
    slow.wait_until_held()
    start_worker()
    wait_for(lambda: slow.link._watchdog.waited > 3)
    slow.release()
    assert stream.finish().finish_reason == "length"
    assert status(gateway, stream).items() >= {"worker": slow.name, "failovers": 0}.items()


def test_a_decode_loop_that_hangs_gives_up_its_requests_and_exits(
    gateway, spawn_worker, start_worker
):
    stuck = spawn_worker()
    stream = Stream(gateway, chat("Please hang", max_tokens=5))
    wait_for(lambda: gateway.state_of(stream.id) == "running")
    start_worker()
    assert stream.finish().finish_reason == "length"
    assert (stuck.process.wait(), "a step has hung" in stuck.output) == (1, True)


def test_a_request_that_crashes_workers_fails_alone(start_gateway, undisturbed, spawn_worker):
    gateway, worker = start_gateway("--worker-patience", "100"), spawn_worker()
    neighbour, crashing = started_stream(gateway, LONG), Stream(gateway, chat("Please crash"))
    for _ in range(4):
        assert worker.process.wait() == -signal.SIGABRT
        wait_for(lambda: gateway.state_of(crashing.id) != "running")
        worker = spawn_worker(may_crash_at_once=gateway.state_of(crashing.id) == "queued")
    assert crashing.finish().error["message"] == "Every worker that took this request died."
    assert neighbour.finish().text == undisturbed


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_ends_with_an_error_if_no_worker_comes_back(gateway, spawn_worker, stream):
    worker = spawn_worker()

    def ask():
        return list(
            gateway.sdk.chat.completions.create(model="", messages=user("Hi"), stream=stream)
        )

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask)
        wait_for(lambda: any(slot["kv_cells"] > 35 for slot in gateway.get("/slots")))
        worker.process.kill()
        with pytest.raises(openai.APIError) as caught:
            reply.result()
    assert caught.value.code == "worker_lost"
    assert stream or caught.value.status_code == 503


@pytest.mark.parametrize("seconds", [30, 0.2])
def test_a_lone_worker_finishes_its_requests_until_its_deadline(gateway, spawn_worker, seconds):
    worker = spawn_worker(drain=seconds)
    stream = started_stream(gateway, chat(max_tokens=120 if seconds == 30 else 2000))
    worker.process.terminate()
    if seconds == 30:
        assert stream.finish().finish_reason == "length"
    else:
        assert (stream.finish().error["code"], stream.is_done) == ("worker_lost", False)
    assert worker.process.wait() == 0


def test_a_draining_worker_takes_no_job_and_its_successor_gets_both(
    start_gateway, undisturbed, start_worker
):
    gateway, first = start_gateway(), start_worker()
    first.hold()
    stream = Stream(gateway, LONG)
    first.allow(2)
    first.link.drain(30)
    wait_for(lambda: "draining" in gateway.http.get("/health").text)
    with ThreadPoolExecutor() as pool:
        later = pool.submit(Stream, gateway, LONG | {"request_id": "later"})
        wait_for(lambda: gateway.state_of("later") == "preparing")
        start_worker()
        assert stream.finish().text == later.result().finish().text == undisturbed


def test_workers_that_all_drain_at_once_finish_their_requests(gateway, spawn_worker):
    workers = [spawn_worker(), spawn_worker()]
    streams = [Stream(gateway, chat(max_tokens=60)) for _ in range(4)]
    wait_for(lambda: len(gateway.busy_slots()) == 4)
    for worker in workers:
        worker.process.terminate()
    assert [stream.finish().is_done for stream in streams] == [True] * 4


def test_a_rolling_restart_under_load_fails_no_request(gateway, undisturbed, spawn_worker):
    workers, is_done = [spawn_worker(), spawn_worker()], False

    def keep_asking():
        streams = []
        while not is_done:
            streams.append(Stream(gateway, LONG).finish())
        return streams

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(keep_asking) for _ in range(6)]
        try:
            for worker in workers:
                wait_for(lambda w=worker: any(s["worker"] == w.name for s in gateway.busy_slots()))
                worker.process.terminate()
                assert worker.process.wait() == 0
                spawn_worker()
        finally:
            is_done = True
    streams = [stream for client in clients for stream in client.result()]
    assert {(stream.text, stream.is_done) for stream in streams} == {(undisturbed, True)}
    assert any(status(gateway, stream)["failovers"] for stream in streams)


def test_a_real_reply_is_the_same_after_its_worker_is_killed(broker, start_gateway, cleanup):
    """The model is in F32, where the shape of a batch changes no logit enough to matter."""
    gateway = start_gateway()

    def start():
        exact = ("-m", f"{SMALL}:F32", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "512")
        others = ("--speculate", "2", "--redis-url", broker.url, *SMALL_BATCHES)
        worker = Process("worker", *exact, *others)
        cleanup.callback(worker.close)
        worker.wait_for_line("serves")
        return worker

    cleanup.callback(gateway.wait_for_workers, 0)
    first, story = start(), chat("Tell me a story.", max_tokens=40, ignore_eos=True)
    bodies = [story, story | {"temperature": 1, "seed": 7, "frequency_penalty": 0.5}]
    texts = [stream.finish().text for stream in [Stream(gateway, body) for body in bodies]]
    streams = [Stream(gateway, body) for body in bodies]
    wait_for(lambda: all(status(gateway, each)["completion_tokens"] > 3 for each in streams))
    first.process.kill()
    start()
    assert [stream.finish().text for stream in streams] == texts
    assert [status(gateway, stream)["failovers"] for stream in streams] == [1, 1]


def test_a_draining_gateway_turns_unready_and_finishes_its_streams(start_gateway, worker):
    gateway = start_gateway()
    worker.hold()
    kept, stopped = Stream(gateway, chat(max_tokens=9)), Stream(gateway, chat())
    gateway.process.terminate()
    wait_for(lambda: gateway.http.get("/health").status_code == 503)
    assert refusal(gateway.http.post(CHAT, json=chat())) == (503, "gateway_shutdown")
    assert gateway.http.post(f"/v1/requests/{stopped.id}/stop").status_code == 200
    worker.release()
    assert (kept.finish().finish_reason, stopped.finish().finish_reason) == ("length", "abort")
    assert gateway.process.wait() == 0


def test_a_gateway_cuts_streams_at_its_deadline_and_those_with_a_grace_period_go_on(
    gateway, start_gateway, undisturbed, start_worker
):
    leaving, worker = start_gateway("--drain-timeout", "0.2"), start_worker()
    worker.hold()
    plain, graced = Stream(leaving, LONG), Stream(leaving, LONG | {"grace_seconds": 60})
    worker.allow(4)
    assert graced.read_chunk()
    leaving.process.terminate()
    assert {each.finish().error["code"] for each in (plain, graced)} == {"gateway_shutdown"}
    worker.wait_for_cancel(plain.id)
    worker.release()
    rest = Resumed(gateway, graced.id, graced.chunks[-2]["event_id"]).finish()
    assert graced.text + rest.text == undisturbed
