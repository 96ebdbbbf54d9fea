"""One real `paceline up` with several tiny models, and memory for two of them."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import psutil
import pytest

from tests.support.damage import spoil
from tests.support.embedders import bert_weights, write_bert
from tests.support.processes import Server, is_gone
from tests.support.requests import CHAT, Stream, chat, new_id, refusal
from tests.support.waiting import wait_for

KEY = "secret"
SETTINGS = """
threads = 1
speculate = "off"
ubatch-size = 32
models-memory = 1000
drain-timeout = 0

[models.a]
alias = "first"

[models.b]
ctx-size = 256
lease = 60

[models.embedder]
sleep-idle-seconds = 1
"""
PATIENCE_SECONDS = 120  # loads are slow while other tests share the cores


@pytest.fixture(scope="module")
def up(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("a", "b", "damaged"):
        shutil.copy(tiny_model, folder / f"{name}.gguf")
    spoil(folder / "damaged.gguf", "blk.0.ffn_up.weight")
    write_bert(folder / "embedder.gguf", bert_weights())
    (config := folder / "settings.toml").write_text(SETTINGS)
    flags = "--config", config, "--models-dir", folder, "--api-key", KEY
    server = Server("up", *flags, key=KEY, ready="listening on")
    server.folder, server.config, server.http.timeout = folder, config, PATIENCE_SECONDS
    with closing(server):
        server.first_list = listed(server)
        server.wait_for_line("ready at")
        yield server


def listed(up):
    return {model["id"]: model for model in up.get("/v1/models")["data"]}


def workers(up):
    """Returns each worker's process, by its model."""
    found = {}
    for child in psutil.Process(up.process.pid).children():
        try:
            if child.cmdline()[-1:] == ["worker"]:
                found[child.environ()["PACELINE_ALIAS"]] = child
        except (psutil.Error, KeyError):
            continue
    return found


def ask(up, model):
    if model == "embedder":
        return up.http.post("/v1/embeddings", json={"model": "any name", "input": "a"})
    return up.http.post(CHAT, json=chat(model=model, max_tokens=8, ignore_eos=True))


def test_the_first_list_that_the_gateway_gives_is_complete(up):
    assert {name: model["capabilities"] for name, model in up.first_list.items()} == {
        **{name: ["completion"] for name in ("a", "b", "damaged")},
        "embedder": ["embedding"],
    }


def test_all_are_listed_and_nothing_but_a_request_that_fits_loads_one(up):
    before = up.output.count("up: loading")
    models = listed(up)
    assert list(models)[:2] == ["a", "b"]
    assert (models["a"]["aliases"], models["a"]["capabilities"]) == (["first"], ["completion"])
    assert (models["b"]["max_model_len"], models["embedder"]["capabilities"]) == (
        256,
        ["embedding"],
    )
    for path in ("/health", "/props", "/slots", "/metrics", "/metrics/fleet", "/v1/models/first"):
        assert up.http.get(path).is_success
    assert httpx2.post(up.url + CHAT, json=chat(model="b")).status_code == 401
    for path in (CHAT, "/apply-template", "/v1/messages/count_tokens"):
        assert refusal(up.http.post(path, json=chat(model="embedder"))) == (400, "wrong_model_kind")
    assert refusal(ask(up, "unknown")) == (404, "model_not_found")
    assert up.output.count("up: loading") == before
    assert {model["state"] for model in listed(up).values()} == {"unloaded"}


def test_a_request_sees_that_its_model_is_loading_and_can_be_stopped(up):
    with ThreadPoolExecutor() as pool:
        body = chat(model="first", request_id=(request_id := new_id()), return_progress=True)
        opening = pool.submit(Stream, up, body)
        wait_for(lambda: "a" in workers(up))
        (worker := workers(up)["a"]).suspend()
        stream = opening.result()
    assert stream.response.headers["X-Model-State"] == "loading"
    assert stream.read_chunk()
    assert stream.chunks[0]["model_state"] == "loading"
    assert up.get(f"/v1/requests/{request_id}")["model_state"] == "loading"
    assert listed(up)["a"]["status"] == {"value": "loading"}
    up.http.post(f"/v1/requests/{request_id}/stop")
    assert stream.finish().finish_reason == "abort"
    waiting = Stream(up, chat(max_tokens=3, ignore_eos=True))
    worker.resume()
    assert (waiting.finish().finish_reason, waiting.chunks[0]["model"]) == ("length", "a")


def test_a_model_that_fails_to_load_fails_only_its_own_requests_with_the_cause(up):
    response = ask(up, "damaged")
    assert refusal(response) == (503, "no_worker")
    assert "damaged.gguf is damaged: blk.0.ffn_up.weight has values" in response.text
    assert str(up.folder) not in response.text
    assert listed(up)["damaged"]["state"] == "failed"
    assert ask(up, "a").is_success


def test_a_third_model_is_served_while_two_stay_busy_and_its_memory_is_returned(up):
    done, answers, most_at_once = threading.Event(), [], 0

    def keep_busy(model):
        while not done.is_set():
            answers.append(ask(up, model))
            done.wait(0.2)

    with ThreadPoolExecutor() as pool:
        try:
            clients = [pool.submit(keep_busy, model) for model in "ab"]
            wait_for(
                lambda: {each.json()["model"] for each in answers} == {*"ab"}, PATIENCE_SECONDS
            )
            third, seen = pool.submit(ask, up, "embedder"), {}
            while not third.done():
                seen |= (now := workers(up))
                most_at_once = max(most_at_once, len(now))
                done.wait(0.1)
        finally:
            done.set()
    assert [client.result() for client in clients] == [None, None]
    assert third.result().json()["model"] == "embedder"
    assert {each.json()["choices"][0]["finish_reason"] for each in answers} == {"length"}
    assert most_at_once == 2
    wait_for(lambda: is_gone(seen["embedder"]) and listed(up)["embedder"]["state"] == "unloaded")


def test_a_reply_outlives_its_killed_worker(up):
    assert ask(up, "a").is_success
    (worker := workers(up)["a"]).suspend()
    stream = Stream(up, chat(model="a", max_tokens=8, ignore_eos=True))
    worker.kill()
    assert stream.finish().text == ask(up, "a").json()["choices"][0]["message"]["content"]


def test_a_replaced_worker_finishes_its_reply_whatever_the_drain_timeout(up):
    assert ask(up, "b").is_success
    old, before = workers(up)["b"], up.output.count("up: unloading b")
    stream = Stream(up, chat(model="b", max_tokens=230, ignore_eos=True))
    wait_for(lambda: stream.read_chunk() and stream.text)
    old.suspend()
    up.config.write_text(SETTINGS.replace("lease = 60", "lease = 59"))
    wait_for(lambda: up.output.count("up: unloading b") > before)
    old.resume()
    assert stream.finish().finish_reason == "length"
    assert up.get(f"/v1/requests/{stream.id}")["failovers"] == 0
    wait_for(lambda: is_gone(old))


def test_edits_apply_with_no_restart(up, tiny_model):
    up.config.write_text(f"{SETTINGS}[models")
    up.wait_for_line("is not TOML.*the models stay as they were")
    assert ask(up, "a").is_success
    old = workers(up)["a"]
    (up.folder / "damaged.gguf").unlink()
    (up.folder / "half.gguf").write_bytes(tiny_model.read_bytes()[:99999])
    up.config.write_text(SETTINGS.replace('alias = "first"', "ctx-size = 128"))
    wait_for(lambda: is_gone(old) and "damaged" not in listed(up))
    wait_for(lambda: listed(up).get("half", {}).get("state") == "failed")
    assert "half.gguf is truncated" in listed(up)["half"]["status"]["error"]
    assert refusal(ask(up, "damaged")) == refusal(ask(up, "first")) == (404, "model_not_found")
    assert up.get("/props?model=a")["default_generation_settings"]["n_ctx"] == 128


def test_a_restarted_redis_loses_no_model_and_sigterm_leaves_no_process(up):
    family = psutil.Process(up.process.pid).children(recursive=True)
    (redis,) = (each for each in family if "-server" in each.name())
    redis.kill()
    up.wait_for_line("Redis was ended by signal 9")
    assert ask(up, "a").is_success
    assert {"a", "b", "embedder"} <= listed(up).keys()
    family = psutil.Process(up.process.pid).children(recursive=True)
    up.process.send_signal(signal.SIGTERM)
    assert up.process.wait(PATIENCE_SECONDS) == 0
    wait_for(lambda: all(map(is_gone, family)))
