"""Workers whose weights are damaged, before they start or while they serve."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from common.broker.scripts import KEYS
from common.model_file.gguf_header import GgufHeader
from tests.support.damage import spoil, spoil_embedding
from tests.support.processes import SMALL_BATCHES, Process, run_paceline
from tests.support.requests import CHAT, Stream, chat, refusal
from tests.support.waiting import DEADLINE_SECONDS, wait_for

FFN = "blk.0.ffn_down.weight"
BODY = {"prompt": "One two", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def faults(broker):
    broker.client.delete(KEYS["faults"])
    return lambda: b"\n".join(broker.client.zrange(KEYS["faults"], 0, -1)).decode()


@pytest.fixture
def copy(tiny_model, tmp_path):
    return Path(shutil.copy(tiny_model, tmp_path / "copy.gguf"))


@pytest.fixture
def start_real(broker, gateway, cleanup):
    def start(path, *flags):
        flags = ("-a", "tiny", "-t", "1", *SMALL_BATCHES, *flags)
        worker = Process("worker", "--redis-url", broker.url, "-m", path, *flags)
        cleanup.callback(worker.close)
        return worker

    cleanup.callback(gateway.wait_for_workers, 0)
    return start


def complete(gateway, **fields):
    response = gateway.http.post("/v1/completions", json=BODY | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def gives_nan(worker, when):
    script, nan = worker.target.script, np.full(worker.vocabulary.size, np.nan, np.float32)
    worker.target.script = lambda context: nan if when(context) else script(context)


def test_a_damaged_model_ends_up_with_the_cause(copy):
    result = run_paceline("up", "--port", "0", "-m", spoil(copy, FFN))
    assert result.returncode == 2
    assert f"copy.gguf is damaged: {FFN}" in result.stderr


def test_sixty_requests_succeed_beside_workers_whose_files_are_damaged(
    gateway, start_real, tiny_model, tmp_path, faults
):
    damages = {
        "spoilt": lambda path: spoil(path, FFN),
        "replaced": lambda path: path.write_bytes(bytes(path.stat().st_size)),
        "truncated": lambda path: os.truncate(path, 0),
    }
    paths = {name: Path(shutil.copy(tiny_model, tmp_path / f"{name}.gguf")) for name in damages}
    late = start_real(spoil(Path(shutil.copy(tiny_model, tmp_path / "late.gguf")), FFN))
    sick = {name: start_real(path) for name, path in paths.items()}
    # The healthy worker's own files go too, in the ways that do it no harm.
    own, draft = (Path(shutil.copy(tiny_model, tmp_path / name)) for name in ("a.gguf", "b.gguf"))
    healthy = start_real(own, "-md", draft, "--speculate", "2")
    for worker in (*sick.values(), healthy):
        worker.wait_for_line("serves tiny")
    gateway.wait_for_workers(4)
    expected = complete(gateway)
    os.truncate(draft, 0)
    draft.replace(own)

    with ThreadPoolExecutor(12) as pool:
        replies = [pool.submit(complete, gateway) for _ in range(60)]
        replies[10].result()
        for name, damage in damages.items():
            damage(paths[name])
    assert [reply.result() for reply in replies] == [expected] * 60
    for name, worker in sick.items():
        assert worker.process.wait(DEADLINE_SECONDS) == 1
        assert "handing over all requests" in worker.output
        assert f"{name}.gguf was overwritten or truncated" in faults()
    assert late.process.wait(DEADLINE_SECONDS) == 2
    assert "it refused to start: late.gguf is damaged" in faults()
    assert complete(gateway) == expected


@pytest.mark.parametrize("fate", ["damaged", "truncated"])
def test_a_damaged_draft_model_costs_only_the_speed_up(gateway, start_real, tiny_model, copy, fate):
    spoil(copy, FFN) if fate == "damaged" else os.truncate(copy, copy.stat().st_size // 2)
    worker = start_real(tiny_model, "-md", copy)
    worker.wait_for_line(f"(?s)the draft model is not used: .*copy.gguf is {fate}.*serves tiny")
    gateway.wait_for_workers(1)
    assert complete(gateway)


def test_a_worker_whose_logits_turn_to_nan_hands_its_reply_over(gateway, start_worker, faults):
    sick = start_worker()
    sick.hold()
    stream = Stream(gateway, chat(max_tokens=30))
    sick.allow(2)
    sick.wait_until_held()
    expected = sick.expected_text(30)
    start_worker()
    gives_nan(sick, lambda context: True)
    sick.release()
    assert (stream.finish().text, stream.finish_reason) == (expected, "length")
    assert sick.name in faults()
    assert "logits that are not finite" in faults()


def test_a_worker_leaves_once_it_keeps_failing_what_another_serves(gateway, start_worker, faults):
    sick, healthy = start_worker(lease=0.8), start_worker()
    (token,) = sick.vocabulary.tokenize(" fox", parse_control=False)
    gives_nan(sick, lambda context: token in context)

    def ask_both():
        assert gateway.http.post(CHAT, json=chat("A fox", max_tokens=2)).status_code == 200
        return faults()

    with ThreadPoolExecutor(4) as pool:
        wait_for(lambda: any(pool.map(lambda _: ask_both(), range(4))))
    assert "requests that other workers then served" in faults()
    assert sick.name in faults()
    assert healthy.name not in faults()


def test_requests_that_fail_everywhere_take_no_worker_out(gateway, start_worker, faults):
    workers = [start_worker(lease=0.8) for _ in range(2)]
    (token,) = workers[0].vocabulary.tokenize(" fox", parse_control=False)
    for worker in workers:
        gives_nan(worker, lambda context: token in context)
    for _ in range(8):
        bad, good = (Stream(gateway, chat(text, max_tokens=4)) for text in ("A fox", "A dog"))
        assert "not finite" in bad.finish().error["message"]
        assert good.finish().finish_reason == "length"
    assert refusal(gateway.http.post(CHAT, json=chat("A fox"))) == (500, "worker_error")
    assert (faults(), len({slot["worker"] for slot in gateway.get("/slots")})) == ("", 2)


def test_a_lone_worker_leaves_when_a_request_meets_a_damaged_embedding(
    gateway, start_real, copy, faults
):
    bell = GgufHeader.read(copy).get("tokenizer.ggml.tokens").index("<0x07>")
    worker = start_real(spoil_embedding(copy, bell))
    gateway.wait_for_workers(1)
    complete(gateway, max_tokens=1)
    with closing(Stream(gateway, chat("\a", max_tokens=1)).response):
        assert worker.process.wait(DEADLINE_SECONDS) == 1
    assert "copy.gguf is damaged: token_embd.weight" in faults()
    assert gateway.http.get("/health").status_code == 503


def test_a_declined_request_is_logged(gateway, start_worker, caplog):
    worker = start_worker()
    (token,) = worker.vocabulary.tokenize(" fox", parse_control=False)
    gives_nan(worker, lambda context: token in context)
    assert refusal(gateway.http.post(CHAT, json=chat("A fox"))) == (500, "worker_error")
    assert "declined request" in caplog.text


@pytest.mark.parametrize(
    ("command", "ready", "inherited", "heard"),
    [
        ("worker", "serves", signal.SIG_DFL, "got SIGHUP: draining"),
        ("worker", "serves", signal.SIG_IGN, "got SIGTERM: draining"),
        ("drafter", "per draft token", signal.SIG_DFL, "got SIGHUP: stopping"),
    ],
)
def test_a_hang_up_stops_like_sigterm_unless_it_is_ignored(
    broker, tiny_model, cleanup, command, ready, inherited, heard
):
    cleanup.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, inherited))
    flags = ("--redis-url", broker.url, "-m", tiny_model, "-t", "1", *SMALL_BATCHES)
    server = Process(command, *flags)
    cleanup.callback(server.close)
    server.wait_for_line(ready)
    wait_for(lambda: command == "worker" or broker.client.zcard(KEYS["drafters"]))
    server.process.send_signal(signal.SIGHUP)
    if inherited == signal.SIG_IGN:
        server.process.terminate()
    assert server.process.wait(DEADLINE_SECONDS) == 0
    assert (heard in server.output, server.output.count("got SIG")) == (True, 1)
