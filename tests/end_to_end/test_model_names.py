"""Which model a name reaches: aliases, the default model, and a second model's arrival."""

import pytest

from paceline.settings.model_names import model_names
from tests.support.processes import Server
from tests.support.requests import CHAT, Stream, chat, refusal
from tests.support.scripted_worker import ScriptedWorker
from tests.support.settings import settings


def reached(gateway, name):
    return Stream(gateway, chat(model=name, max_tokens=1)).finish().chunks[0]["model"]


def test_the_default_model_takes_every_name_but_anothers(start_gateway, start_worker):
    gateway = start_gateway("--default-model", "scripted", "--worker-patience", "0")
    default, _ = start_worker(), start_worker(name="other")
    gateway.wait_for_workers(2)
    names = (None, "", "gpt", "scripted", "other")
    assert [reached(gateway, name) for name in names] == ["scripted"] * 4 + ["other"]
    assert gateway.get("/props")["model_alias"] == "scripted"
    assert [model.id for model in gateway.sdk.models.list()] == ["scripted", "other"]

    default.stop()
    gateway.wait_for_workers(1)
    response = gateway.http.post(CHAT, json=chat(model="gpt"))
    assert refusal(response) == (503, "no_worker")
    assert "No worker is serving scripted" in response.text
    assert gateway.get("/health") == {"status": "ok", "warning": "No worker is serving scripted."}


def test_with_no_default_a_nameless_request_stays_with_the_first_model(gateway, start_worker):
    start_worker(), start_worker(name="other")
    assert gateway.get("/props")["model_alias"] == reached(gateway, None) == "scripted"
    assert refusal(gateway.http.post(CHAT, json=chat(model="gpt"))) == (404, "model_not_found")
    assert "see --default-model" in gateway.output


def test_up_serves_its_model_under_each_name_and_as_the_default(
    redis_server, tiny_model, small_model, cleanup
):
    other = ScriptedWorker(redis_server.url, small_model, name="other").start()
    cleanup.callback(other.stop)
    options = ("-m", tiny_model, "-t", "1", "--redis-url", redis_server.url)
    up = Server("up", *options, "-a", "chat, gpt-4o,other")
    cleanup.callback(up.close)
    strict = Server("gateway", "--redis-url", redis_server.url, "--worker-patience", "0")
    cleanup.callback(strict.close)
    strict.wait_for_workers(2)
    assert reached(up, "unknown") == "chat"
    names = ("chat", "gpt-4o", "chat, gpt-4o,other", "other")
    assert [reached(strict, name) for name in names] == ["chat"] * 3 + ["other"]
    assert strict.get("/v1/models/gpt-4o")["id"] == "chat"
    assert "gpt-4o" in strict.get("/v1/models")["data"][0]["aliases"]

    up.process.terminate()
    strict.wait_for_workers(1)
    assert refusal(strict.http.post(CHAT, json=chat(model="gpt-4o"))) == (503, "no_worker")


@pytest.mark.parametrize(
    ("given", "names"), [("a", ["a"]), ("a,,a,b", ["a", "b", "a,,a,b"]), (",", [","])]
)
def test_empty_and_repeated_names_are_left_out(given, names):
    assert model_names(settings(f"-a {given}")) == names
