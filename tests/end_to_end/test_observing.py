"""What an operator sees: metrics, log lines and `paceline status`."""

import json
import re
import time
from functools import partial

import pytest

from paceline.bench.processes import free_port
from tests.support.processes import Process, Server, run_paceline
from tests.support.requests import CHAT, Stream, chat, user
from tests.support.waiting import wait_for


@pytest.fixture
def crowded(gateway, start_worker):
    """A worker whose only slot has taken two steps, with two more requests in the queue."""
    worker = start_worker(slots=1)
    worker.hold()
    streams = [Stream(gateway, chat(max_tokens=9)) for _ in range(3)]
    worker.allow(2)
    wait_for(lambda: gateway.metric("/metrics/fleet", "generation_tokens_total") == 5)
    yield worker, streams
    worker.release()
    for stream in streams:
        stream.finish()


def test_both_metrics_pages_count_a_request(gateway, worker):
    own, fleet = (partial(gateway.metric, path) for path in ("/metrics", "/metrics/fleet"))
    # Series begin at zero, or `rate` would miss their first increase.
    assert 'outcome="error"} 0.0' in gateway.http.get("/metrics").text
    ended = own("requests_total", outcome="length")
    first_tokens = own("time_to_first_token_seconds_count")
    Stream(gateway, chat(max_tokens=9)).finish()
    wait_for(lambda: own("requests_total", outcome="length") == ended + 1)
    assert own("time_to_first_token_seconds_count") == first_tokens + 1
    wait_for(lambda: fleet("generation_tokens_total", worker=worker.name) == 9)
    assert fleet("spec_decode_num_accepted_tokens_total", drafter="draft_model") == 6
    for phase in ("queue", "prefill", "decode"):
        assert fleet(f"request_{phase}_time_seconds_count") == 1


def test_metrics_show_the_queue_the_slots_and_the_waits(gateway, crowded):
    fleet = partial(gateway.metric, "/metrics/fleet")
    worker, (first, second, third) = crowded
    assert (fleet("slots", state="decode"), fleet("slots")) == (1, 1)
    assert (fleet("kv_cells", state="used"), fleet("kv_cells")) == (35, 2048)
    assert fleet("num_requests_waiting") == 2
    age = fleet("queue_oldest_age_seconds")
    assert age > 0

    for stream in (first, third):
        gateway.http.post(f"/v1/requests/{stream.id}/stop")
    stopped_at = time.monotonic()
    worker.wait_for_cancel(first.id)
    held = time.monotonic() - stopped_at
    worker.release()
    assert second.finish().chunks[-1]["timings"]["queue_ms"] > 1000 * age
    wait_for(lambda: fleet("request_decode_time_seconds_count") == 2)
    assert fleet("request_queue_time_seconds_sum") > age
    assert fleet("cancel_latency_seconds_count") == 1  # the queued one held no slot
    assert fleet("cancel_latency_seconds_sum") > held
    assert fleet("queue_oldest_age_seconds") == 0


def test_nothing_that_a_client_sends_becomes_a_label(gateway, worker):
    Stream(gateway, chat(max_tokens=1, model="zebra", request_id="zebra")).finish()
    gateway.http.post("/zebra")
    for path in ("/metrics", "/metrics/fleet"):
        assert "zebra" not in gateway.http.get(path).text


def lines_about(server, text):
    server.wait_for_line(text)
    return [line for line in server.output.splitlines() if text in line]


def test_each_request_gets_one_log_line_without_its_prompt(gateway, worker):
    done = Stream(gateway, chat("my secret", max_tokens=9)).finish()
    (line,) = lines_about(gateway, done.id)
    counts = "prompt_tokens=32 completion_tokens=9 cached_tokens=0 draft_n=6 draft_n_accepted=6"
    times = " ".join(
        rf"{n}_ms=[\d.]+" for n in ("queue", "prompt", "decode", "first_token", "total")
    )
    start = f"gateway: request id={done.id} model=scripted outcome=length"
    assert re.search(rf"{start} {counts} {times}$", line)

    worker.hold()
    dropped, failed = (Stream(gateway, chat("my secret")) for _ in range(2))
    wait_for(lambda: gateway.state_of(failed.id) == "running")
    dropped.response.close()
    assert "outcome=disconnect" in lines_about(gateway, dropped.id)[0]
    worker.stop()
    assert re.search("outcome=error .* error=worker_lost", lines_about(gateway, failed.id)[0])

    gateway.http.post(CHAT, json=chat("my secret", top_p=7))
    gateway.wait_for_line(f"refused path={CHAT} status=400 error=invalid_request param=top_p\n")
    assert "secret" not in gateway.output


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_logged_prompt_stays_one_value_on_one_line(broker, worker, cleanup, form):
    server = Server("gateway", "--redis-url", broker.url, "--log-prompts", "--log-format", form)
    cleanup.callback(server.close)
    text = 'é "quoted" %s\n12:00:00 gateway: request id=forged\x1b[2J\u2028\x85'
    stream = Stream(server, chat(text, max_tokens=1)).finish()
    (line,) = lines_about(server, stream.id)
    assert line.isprintable()
    if form == "text":
        assert json.loads(line.partition(" prompt=")[2]) == user(text)
    else:
        *_, entry = map(json.loads, server.output.splitlines())
        assert (entry["level"], entry["outcome"], entry["prompt"]) == ("info", "length", user(text))


@pytest.mark.parametrize("source", ["url", "port", "redis"])
def test_status_prints_the_fleet(gateway, broker, crowded, source):
    arguments = {
        "url": [f"{gateway.url}/v1/"],
        "port": ["--port", gateway.url.rpartition(":")[2]],
        "redis": ["--redis-url", broker.url],
    }[source]
    done = run_paceline("status", *arguments, "--require-local", COLUMNS="200")
    assert done.returncode == 0, done.stderr
    assert re.search(r"scripted: 1 worker, 2 waiting, the oldest for [\d.]+ s", done.stdout)
    assert re.search(rf"{crowded[0].name} +1/1 +35/2048 +5 +100% +\d\.\d\dx", done.stdout)


def test_status_watch_follows_the_fleet(gateway, start_worker, cleanup):
    gateway.wait_for_workers(0)
    watcher = Process("status", gateway.url, "--watch", variables={"COLUMNS": "200"})
    cleanup.callback(watcher.close)
    watcher.wait_for_line("No worker is serving")
    start_worker(name="[bold]m")
    watcher.wait_for_line(r"(?s)\[bold\]m: 1 worker, 0 waiting.*tokens/s")


def test_a_fatal_error_is_json_too_when_the_log_is():
    done = run_paceline("worker", "--redis-url", "ftp://nowhere", "--log-format", "json")
    entry = json.loads(done.stderr)
    assert (done.returncode, entry["level"], entry["command"]) == (2, "error", "worker")
    assert "Redis" in entry["message"]


def test_status_fails_with_the_cause(gateway, broker):
    gateway.wait_for_workers(0)
    for arguments, cause in (
        (
            ["--port", free_port(), "--redis-url", broker.url],
            "cannot reach a gateway at http://127.0.0.1:",
        ),
        ([f"{gateway.url}/nope"], "is no Paceline gateway: it answered 404"),
        (["--redis-url", broker.url, "--require-local"], "no worker of this host"),
    ):
        done = run_paceline("status", *arguments)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert cause in done.stderr
