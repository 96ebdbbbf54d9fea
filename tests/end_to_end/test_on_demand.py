"""What a gateway does with a listing of models on demand. The tests stand in for `up`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.console import Console

from common.broker.up_side import UpBroker
from common.protocol.listing import ListedModel, Listing, failure_of
from paceline import status
from tests.support.processes import metric_total
from tests.support.requests import CHAT, Stream, chat, refusal
from tests.support.scripted_worker import ScriptedWorker
from tests.support.waiting import wait_for


@pytest.fixture
def publish(broker, gateway):
    """Returns a function that lists models, each given as fields, and returns the demand."""
    up = UpBroker(broker.client)

    def publish(*models, workers=()):
        usual = {"state": "unloaded", "abilities": ("completion",), "context_limit": 99}
        listed = [ListedModel(**usual | fields) for fields in models]
        endings = {model.name: failure_of(model) for model in listed if model.state == "failed"}
        listing = Listing(name=up.name, models=listed, capacity={"CPU": 2**30})
        demand = up.exchange(listing, endings, workers, seconds=60)
        gateway.get("/v1/models")
        return demand

    yield publish
    up.withdraw()


def failing(name, *abilities):
    """A failed model's name is in the refusal, which shows where a request was sent."""
    return {"name": name, "state": "failed", "error": "no", "abilities": abilities}


def test_a_request_with_no_known_name_reaches_a_model_that_can_do_it(gateway, publish):
    def reached(path, **body):
        return gateway.http.post(path, json=body).json()["error"]["message"].split()[0]

    models = [failing("e", "embedding"), failing("z", "completion"), failing("r", "rerank")]
    publish(*models)
    assert [model.id for model in gateway.sdk.models.list()] == ["z", "e", "r"]
    assert reached(CHAT, **chat(model="gpt")) == "z"
    assert reached("/v1/embeddings", model="ada", input="a") == "e"
    assert reached("/v1/rerank", query="a", documents=["b"]) == "r"

    publish(*models, failing("eyes", "completion", "vision"))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert reached(CHAT, **chat([image])) == "eyes"
    assert reached(CHAT, **chat()) == "z"
    assert refusal(gateway.http.post(CHAT, json=chat(model="gpt"))) == (404, "model_not_found")


def test_a_mistyped_name_never_gets_one_of_several_models_vectors(start_gateway, publish):
    publish(failing("z", "completion"), failing("e1", "embedding"), failing("e2", "embedding"))
    gateway = start_gateway("--default-model", "z")
    response = gateway.http.post("/v1/embeddings", json={"model": "e3", "input": "a"})
    assert refusal(response) == (404, "model_not_found")


def test_no_other_model_answers_for_a_default_that_cannot_be_read(start_gateway, publish):
    publish(failing("other", "completion"), failing("cut") | {"context_limit": None})
    gateway = start_gateway("--default-model", "cut")
    assert "cut could not be loaded" in gateway.http.post(CHAT, json=chat()).text


def test_a_response_that_is_refused_after_its_stream_opened_ends_as_failed(gateway, publish):
    publish({"name": "big", "state": "loading"})
    body = {"model": "big", "input": "Hi", "stream": True}
    with gateway.http.stream("POST", "/v1/responses", json=body) as response:
        publish(failing("big", "completion"))
        events = [json.loads(line[6:]) for line in response.iter_lines() if line[:6] == "data: "]
    kinds = [(event["sequence_number"], event["type"]) for event in events]
    assert kinds == [(0, "error"), (1, "response.failed")]
    assert events[1]["response"]["id"] == response.headers["X-Request-Id"]
    assert events[1]["response"]["error"]["message"] == "big could not be loaded: no."


def test_requests_that_wait_for_one_model_shut_out_only_its_own(start_gateway, publish, worker):
    publish({"name": "big", "state": "downloading"})
    gateway = start_gateway("--max-queue", "256")
    with ThreadPoolExecutor() as pool:
        streams = list(pool.map(lambda _: Stream(gateway, chat(model="big", n=64)), range(4)))
    assert refusal(gateway.http.post(CHAT, json=chat(model="big"))) == (429, "queue_full")
    assert gateway.http.post(CHAT, json=chat(model="scripted", max_tokens=1)).is_success
    for stream in streams:
        stream.response.close()


def test_a_download_outlasts_max_wait_but_a_wait_for_memory_does_not(start_gateway, publish):
    gateway = start_gateway("--max-wait", "1")
    publish(model := {"name": "big", "state": "downloading"})
    stream = Stream(gateway, chat(model="big"))  # it opens after two seconds
    assert stream.response.headers["X-Model-State"] == "downloading"
    assert publish(model).wanted >= {"big"}
    publish(model | {"state": "waiting"})
    assert stream.finish().error["code"] == "queue_timeout"


def test_a_model_that_has_had_a_worker_takes_jobs_and_fails_them_with_the_cause(
    gateway, publish, start_worker
):
    worker = start_worker()
    model = {"name": "scripted", "card_id": worker.broker.card_id}
    worker.stop()
    publish(model)
    assert gateway.http.post("/tokenize", json={"content": "Hi"}).json()["tokens"]
    assert not publish(model).wanted & {"scripted"}
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(gateway.http.post, CHAT, json=chat())
        wait_for(lambda: publish(model).queued == {"scripted"})
        publish(model | {"state": "failed", "error": "its file is gone"})
    assert refusal(answer.result()) == (503, "no_worker")
    assert "scripted could not be loaded: its file is gone." in answer.result().text


def test_a_queued_job_ends_once_its_model_has_come_back_with_another_vocabulary(
    broker, start_gateway, publish, start_worker, tiny_model, cleanup
):
    gateway, old = start_gateway("--worker-patience", "600"), start_worker()
    model = {"name": "scripted", "card_id": old.broker.card_id}
    old.stop()
    publish(model)
    stream = Stream(gateway, chat(model="scripted"))
    assert publish(model).queued == {"scripted"}
    cleanup.callback((new := ScriptedWorker(broker.url, tiny_model).start()).stop)
    wait_for(lambda: not publish(model | {"state": "loaded"}, workers=[new.name]).queued)
    assert "another vocabulary" in stream.finish().error["message"]


@pytest.mark.parametrize("state", ["loading", "reloading"])
def test_requests_that_a_gateway_holds_for_a_model_count_as_waiting(
    gateway, publish, worker, state
):
    def fleet(name, model):
        return metric_total(gateway.http.get("/metrics/fleet").text, name, model=model)

    name = "scripted" if state == "reloading" else "big"  # a reloading model still has its worker
    publish({"name": name, "state": state}, {"name": "other"})
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(gateway.http.post, CHAT, json=chat(model=name, n=2, request_id=state))
        wait_for(lambda: fleet("num_requests_waiting", name) == 2)
        assert 0 < fleet("queue_oldest_age_seconds", name) < 60
        assert fleet("num_requests_waiting", "other") == 0
        gateway.http.post(f"/v1/requests/{state}/stop")
    assert answer.result().json()["choices"][0]["finish_reason"] == "abort"
    assert fleet("num_requests_waiting", name) == fleet("queue_oldest_age_seconds", name) == 0


def test_status_shows_models_that_have_no_worker(gateway, publish):
    loading = {"name": "chat", "state": "loading", "memory": {"CPU": 2**29}}
    publish(loading, {"name": "[cut]", "error": "it is truncated", "memory": {"CPU": 2**29}})
    with (console := Console(width=200)).capture() as capture:
        console.print(status._report(status.from_gateway(gateway.url, None), None))
    lines = [" ".join(line.split()) for line in capture.get().splitlines()]
    assert lines[0].endswith("loads models on demand: 512 of 1,024 MiB on CPU")
    assert "chat completion loading 512 0 0" in lines
    assert "Warning: [cut] could not be loaded: it is truncated" in lines
