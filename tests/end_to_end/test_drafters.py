"""Remote drafters as processes, with real Redis, gateways and worker links."""

import re
import shlex
import signal
import socket
import stat

import psutil
import pytest
import redis
from msgspec.structs import replace

from common.broker import scripts
from common.protocol.drafts import DrafterMessage, Run, digest_of, pack
from paceline.bench.processes import free_port
from tests.support.processes import SMALL_BATCHES, Process, Server, run_paceline
from tests.support.requests import Stream, chat
from tests.support.scripted_worker import ScriptedWorker, start_drafter
from tests.support.waiting import wait_for


@pytest.fixture
def drafter(broker, gateway, small_model, cleanup):
    def start():
        process = start_drafter(broker.url, small_model)
        cleanup.callback(process.close)
        cleanup.callback(process.process.send_signal, signal.SIGCONT)
        process.wait_for_line("drafting for scripted")
        return process

    cleanup.callback(wait_for, lambda: not fleet(gateway, "drafter_slots"))
    return start


@pytest.fixture
def worker(start_worker):
    """A worker whose replies would take minutes to fill the context, so they outlast any test."""
    return start_worker(is_live=True, cells=2**14)


def fleet(server, name, **labels):
    return server.metric("/metrics/fleet", name, **labels)


def origins(chunks):
    return [o["origin"] for c in chunks for each in c["choices"] for o in each.get("origins", [])]


def read_until_remote(stream):
    while "remote_drafter" not in origins(stream.chunks[-1:]):
        assert stream.read_chunk(), "the reply ended with no remote draft"


def read(stream, count):
    assert all(stream.read_chunk() for _ in range(count))
    return origins(stream.chunks[-count:])


def stop_and_check(stream, gateway, worker):
    gateway.http.post(f"/v1/requests/{stream.id}/stop")
    assert stream.finish().finish_reason == "abort"
    assert stream.text == worker.expected_text(len(origins(stream.chunks)))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_reply_goes_on_unchanged_without_its_drafter_and_uses_one_that_returns(
    gateway, worker, drafter, fault
):
    stream = Stream(gateway, chat(token_origins=True))
    assert "remote_drafter" not in read(stream, 3)
    first = drafter()  # it joins while the worker and the request are running
    read_until_remote(stream)

    first.process.send_signal(fault)
    wait_for(lambda: fleet(gateway, "drafters") == 0)
    wait_for(lambda: "remote_drafter" not in read(stream, 10))
    assert gateway.state_of(stream.id) == "running"

    first.process.send_signal(signal.SIGCONT) if fault == signal.SIGSTOP else drafter()
    read_until_remote(stream)
    stop_and_check(stream, gateway, worker)
    wait_for(lambda: fleet(gateway, "drafter_kv_used_cells") == 0)


def test_out_of_range_stale_and_garbled_proposals_change_nothing(broker, gateway, worker, drafter):
    process = drafter()
    stream = Stream(gateway, chat(token_origins=True))
    read_until_remote(stream)
    name = re.search(r'name="([^"]+)"', gateway.http.get("/metrics/fleet").text)[1]
    process.process.send_signal(signal.SIGSTOP)
    worker.hold()
    worker.wait_until_held()
    (slot,) = worker.engine._slots.values()
    run = Run(0, len(slot.tokens), digest_of(slot.tokens), [5] * 20, b"\xff" * 20)
    runs = [replace(run, tokens=[10**6] * 20), replace(run, length=run.length - 1), run]
    for data in (pack(DrafterMessage(name, 0.0, runs)), b"\xc1 garbage"):
        assert broker.client.publish(scripts.key("to_worker", worker.name), data) == 1
    worker.release()
    wait_for(lambda: fleet(gateway, "remote_draft_garbled_total") == 2)
    process.process.send_signal(signal.SIGCONT)
    read(stream, 20)
    stop_and_check(stream, gateway, worker)


def test_one_drafter_serves_two_workers_and_forgets_one_that_dies(gateway, start_worker, drafter):
    workers = [start_worker(is_live=True, slots=1, cells=2**14) for _ in range(2)]
    drafter()
    streams = [Stream(gateway, chat(text, token_origins=True)) for text in ("a", "b")]
    for stream in streams:
        read_until_remote(stream)
    wait_for(lambda: fleet(gateway, "drafter_requests") == 2)
    workers[0].hold()  # so it never tells the drafter that its request has ended
    workers[0].wait_until_held()
    workers[0].link.close()
    wait_for(lambda: fleet(gateway, "drafter_requests") == 1, 15)


def test_a_drafter_comes_back_with_redis(broker, gateway, worker, drafter):
    process = drafter()
    broker.kill()
    process.wait_for_line("lost Redis")
    broker.start()
    wait_for(lambda: gateway.http.get("/health").status_code == 200)
    stream = Stream(gateway, chat(token_origins=True))
    read_until_remote(stream)
    stop_and_check(stream, gateway, worker)


def test_a_drafter_of_another_database_is_not_used(broker, gateway, worker, small_model, cleanup):
    elsewhere = f"{broker.url}?db=1"
    cleanup.callback(ScriptedWorker(elsewhere, small_model, is_live=True).start().stop)
    process = start_drafter(elsewhere, small_model)
    cleanup.callback(process.close)
    process.wait_for_line("drafting for scripted")
    stream = Stream(gateway, chat(token_origins=True))
    assert "remote_drafter" not in read(stream, 60)
    stop_and_check(stream, gateway, worker)


def test_an_unused_drafter_says_why(broker, gateway, worker, tiny_model, cleanup):
    url = ("--redis-url", broker.url)
    process = Process("drafter", "-m", tiny_model, "-t", "1", *url)
    cleanup.callback(process.close)
    process.wait_for_line("unused by scripted: the vocabularies differ: the target's tokenizer")
    off = Process("worker", "-m", tiny_model, "-a", "off", "-t", "1", "--speculate", "off", *url)
    cleanup.callback(off.close)
    process.wait_for_line("unused by off: .*--speculate off")
    wait_for(lambda: "--speculate off" in gateway.http.get("/metrics/fleet").text)
    status = run_paceline("status", *url, "--require-local-drafter", COLUMNS="300")
    assert status.returncode == 0, status.stderr
    assert "is unused by scripted: the vocabularies differ" in status.stdout
    assert fleet(gateway, "drafters") == 0
    assert not [
        c
        for c in psutil.Process(process.process.pid).net_connections("all")
        if c.status == "LISTEN"
    ]


def test_the_line_that_up_prints_brings_a_real_drafter(
    medium_model, small_model, tmp_path, cleanup
):
    port = free_port()
    flags = ("-m", medium_model, "-t", "1", "--speculate", "3", "--cache-dir", tmp_path)
    server = Server("up", *flags, *SMALL_BATCHES, "--share-redis", f"127.0.0.1:{port}")
    cleanup.callback(server.close)
    words = shlex.split(server.wait_for_line(r"  paceline (drafter .*) -m DRAFT.gguf\n")[1])
    password = re.search(r"//:(\w{32})@", words[-1])[1]
    kept = tmp_path / "shared-redis.json"
    assert password in kept.read_text()
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    family = psutil.Process(server.process.pid).children(recursive=True)
    assert password not in str([each.cmdline() for each in family])
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", port, protocol=2, retry=None).ping()
    with pytest.raises(redis.exceptions.NoPermissionError):
        redis.Redis.from_url(words[-1]).config_get("dir")

    process = Process(*words, "-m", small_model, "-t", "1", *SMALL_BATCHES)
    cleanup.callback(process.close)
    wait_for(lambda: fleet(server, "drafters") == 1, 100)
    # Asked only for the months, the model is all but tied between a list and a refusal.
    question = "Continue the list to its end: January, February, March,"
    months = chat(question, token_origins=True, max_tokens=60)
    stream = Stream(server, months).finish()
    assert "September" in stream.text
    assert "remote_drafter" in origins(stream.chunks)
    status = run_paceline("status", server.url, COLUMNS="200").stdout
    assert re.search(r"drafts for.*\n.*\n.* model +model +\d/8 +[\d.]+ ms", status), status


def test_the_password_outlasts_up_and_mistakes_are_named(tiny_model, tmp_path):
    flags = ("up", "-m", tiny_model, "-t", "1", "--cache-dir", tmp_path, "--share-redis")
    port, lines = free_port(), []
    for _ in range(2):
        server = Server(*flags, f"localhost:{port}")
        lines.append(server.wait_for_line("paceline drafter .*")[0])
        server.close()
    assert lines[0] == lines[1]

    def error(*more):
        done = run_paceline(*flags, *more, "--port", "0")
        assert done.returncode == 2
        return done.stderr

    assert "leave out --redis-url" in error("127.0.0.1", "--redis-url", "redis://127.0.0.1:1")
    assert "must be HOST, HOST:PORT or PORT" in error("127.0.0.1:x")
    with socket.create_server(("127.0.0.1", port)):
        assert f"cannot listen on 127.0.0.1, port {port}" in error(f"127.0.0.1:{port}")
    (tmp_path / "shared-redis.json").write_text("{")
    assert "is damaged" in error(f"127.0.0.1:{port}")
