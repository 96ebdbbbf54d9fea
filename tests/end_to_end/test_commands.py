"""The `paceline` command as an operator meets it, on tiny real GGUFs."""

import os
import re
import signal
import socket
from pathlib import Path

import psutil
import pytest

from paceline.up.redis_server import find_redis_server
from tests.support.processes import Process, Server, is_gone, run_paceline
from tests.support.requests import Stream, chat
from tests.support.waiting import wait_for


@pytest.fixture
def up(tiny_model, cleanup):
    def start(*arguments):
        server = Server("up", "-m", tiny_model, "-t", "1", *arguments)
        cleanup.callback(server.close)
        return server

    return start


def reply(server, **fields):
    return Stream(server, chat(max_tokens=30, ignore_eos=True, **fields)).finish()


def family_of(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def test_md_alone_drafts_and_start_up_says_what_will(up, tiny_model):
    server = up("-md", tiny_model, "-ctk", "q8_0", "-ctv", "q8_0", "-ctvd", "f16", "-dev", "none")
    assert re.search(r"target: .* on CPU.*\(K q8_0, V q8_0\)", server.output)
    assert re.search(r"draft model: .*\(K q8_0, V f16\)", server.output)
    assert "the draft model will propose up to 16 tokens" in server.output
    assert f"curl -N {server.url}/v1/chat/completions" in server.output
    assert reply(server).finish_reason == "length"


def test_a_seed_gives_the_same_text_with_speculation_on_and_off(up, tiny_model):
    exact = ("-md", tiny_model, "-ctk", "f32", "-ctv", "f32", "--temp", "1.2")
    off, on = up(*exact, "--speculate", "off"), up(*exact, "--speculate", "4")
    plain, drafted = (reply(server, temperature=None, seed=3) for server in (off, on))
    assert plain.text == drafted.text != reply(off, temperature=None, seed=4).text
    assert plain.chunks[-1]["timings"]["draft_n"] == 0
    assert drafted.chunks[-1]["timings"]["draft_n_accepted"] > 15


def test_up_restarts_each_child_that_dies(up):
    server = up()
    assert ": lookup and recall will propose" in server.output
    text = reply(server).text
    for word in ("worker", "gateway", "-server"):
        children = psutil.Process(server.process.pid).children()
        (child,) = (c for c in children if any(word in part for part in c.cmdline()[:5]))
        workers = {slot["worker"] for slot in server.get("/slots")}
        child.kill()
        # Wait until it is reaped: it shows as a zombie while its other threads hold sockets open.
        wait_for(lambda child=child: not child.is_running())
        if word == "worker":
            wait_for(lambda old=workers: {slot["worker"] for slot in server.get("/slots")} - old)
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert reply(server).text == text


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_up_leaves_nothing_behind(up, number):
    server = up("--workers", "2", "-np", "1")
    assert len(server.get("/slots")) == 2
    family = family_of(server)
    folder = Path(re.search(r"unix://(\S+)", server.output)[1]).parent
    assert len(family) >= 6
    os.kill(server.process.pid, number)
    assert server.process.wait() == (-number if number == signal.SIGKILL else 0)
    wait_for(lambda: all(map(is_gone, family)))
    assert not folder.exists()


def test_up_with_a_key_starts_and_finishes_a_stream_after_sigterm(tiny_model, cleanup):
    server = Server("up", "-m", tiny_model, "-t", "1", "--api-key", "sesame", key="sesame")
    cleanup.callback(server.close)
    assert "Bearer KEY" in server.output
    stream = Stream(server, chat(max_tokens=400, ignore_eos=True))
    server.process.terminate()
    assert stream.finish().finish_reason == "length"
    assert server.process.wait() == 0
    assert "sesame" not in server.output


def test_up_and_a_lone_worker_share_a_given_redis(up, redis_server, tiny_model, cleanup):
    server = up("--redis-url", redis_server.url)
    assert not any("redis" in process.name() for process in family_of(server))
    worker = Process("worker", "-m", tiny_model, "-t", "1", "--redis-url", redis_server.url)
    cleanup.callback(worker.close)
    server.wait_for_workers(2)
    worker.process.terminate()
    assert worker.process.wait() == 0
    assert len(server.get("/slots")) == 4


def assert_one_line(done, pattern):
    assert done.returncode != 0
    assert re.fullmatch(rf"paceline: .*{pattern}.*\n", done.stderr), done.stderr


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("", "required: COMMAND"),
        ("up --spekulate off", "does not take --spekulate; did you mean --speculate"),
        ("up -tq 4", "does not take -tq"),
        ("up --mirostat 2", "--mirostat is a flag of llama-server that Paceline lacks: .*--top-k"),
        ("worker --port 1", "worker does not take --port; it is for up, plan, gateway"),
        ("up -ot exps=NOPE7", "no device 'NOPE7'"),
        ("up -ot exps", "must be PATTERN=DEVICE"),
        ("up -m TINY -hf a/b", "-m and -hf both name a model"),
        ("up -m TINY --lora missing.gguf", "missing.gguf"),
        ("up --spec-type draft-mtp,draft-medusa", "must be a list of .*draft-eagle3"),
        ("up --config missing.toml", "cannot read the settings in missing.toml"),
        ("up --api-key-file missing.txt", "cannot read the keys in missing.txt"),
        ("pull ftp://a/b.gguf", "cannot fetch a model by ftp://"),
        ("pull https://me:secret@:1/m.gguf", "valid host and port"),
        ("pull oci://a//b", "is written oci://HOST/NAME"),
        ("pull a/b --offline", "a/b:default is not cached, and --offline"),
        ("pull a/b --model-token secret", "must be HOST=TOKEN"),
        ("up -np 0", "--parallel must be a whole number from 1 to 256, not '0'"),
        ("up --speculate lots", "--speculate must be auto, off"),
        ("up -ctk q3", "must be one of f32"),
        ("up -ts 1,x", "must be proportions"),
        ("up -c", "expected one argument"),
        ("up -ctv q8_0 -fa off", "needs flash attention"),
        ("up -devd NOPE7", "no device 'NOPE7'; this build has"),
        ("up -m models/missing.gguf", "no model at models/missing.gguf"),
        ("up -m ~nobody-here/m.gguf", "no model at ~nobody-here"),
        (f"pull {'x' * 300}", "File name too long"),
        ("up -m CUT", "is truncated"),
        ("up -m TINY -md SMALL", "does not share the target's vocabulary"),
        ("gateway --redis-url localhost", "not a Redis URL"),
        ("up --redis-url unix://:secret@/nowhere", "cannot reach Redis at unix:///nowhere"),
        ("worker --redis-url redis://:secret/x@127.0.0.1", "percent-encode its password"),
        ("gateway --redis-url redis+sentinel://127.0.0.1", "HOST:PORT/SERVICE"),
        ("gateway --api-key secret,,b", "--api-key must be ASCII with no spaces"),
        ("gateway --apikey=secret", "did you mean --api-key"),
        ("up --keys missing.toml", "cannot read the keys in missing.toml"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_exit(
    tiny_model, small_model, tmp_path, arguments, pattern
):
    paths = {"TINY": tiny_model, "SMALL": small_model, "CUT": tmp_path / "cut.gguf"}
    paths["CUT"].write_bytes(tiny_model.read_bytes()[:-1000])
    words = [paths.get(word, word) for word in arguments.split()]
    done = run_paceline(*words, PACELINE_PORT="0", PACELINE_CACHE_DIR=str(tmp_path))
    assert_one_line(done, pattern)
    assert "secret" not in done.stderr


@pytest.mark.parametrize("command", ["up", "gateway"])
def test_a_busy_port_gets_one_line(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line(run_paceline(command, "--port", port), f"cannot listen on 127.0.0.1:{port}")


def test_a_redis_that_is_too_old_is_passed_over(tmp_path, monkeypatch):
    for name, version in (("redis-server", "6.0.16"), ("valkey-server", "8.1.0")):
        (tmp_path / name).write_text(f"#!/bin/sh\necho server v={version}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_redis_server() == str(tmp_path / "valkey-server")


def test_up_ends_with_the_line_of_a_worker_that_cannot_start(tiny_model):
    done = run_paceline("up", "--port=0", "-m", tiny_model, "-np", "8", "-ub", "4", "--workers=2")
    assert done.returncode != 0
    assert len(re.findall("(?m)^paceline: -np 8 needs", done.stderr)) == 1
    assert "Traceback" not in done.stderr
