"""Today's gateway, worker and drafter take over a Redis whose released processes have died."""

import json
from contextlib import ExitStack, closing
from types import SimpleNamespace

import msgspec
import pytest

from tests.compatibility import observe, snapshot
from tests.compatibility.release import MODEL_NAME, NAMED_KEY
from tests.support.architectures import write_gguf
from tests.support.processes import Process, RedisServer, Server
from tests.support.requests import Resumed, Stream, chat

# These keys expire with their process's lease.
_LEASED = ("paceline:worker:", "rq:worker:", "paceline:drafter")


@pytest.fixture(scope="module")
def recorded(release):
    return release.read("redis")


@pytest.fixture(scope="module")
def model(recorded, tmp_path_factory):
    """Random weights with the recorded model's vocabulary, which gives the same queue."""
    folder = tmp_path_factory.mktemp("model")
    (card,) = snapshot.of_kind(recorded["keys"], "paceline:card:").values()
    (folder / "header").write_bytes(msgspec.msgpack.decode(snapshot.as_bytes(card))["header"])
    return write_gguf(folder / "model.gguf", "grouped-query", folder / "header")


@pytest.fixture(scope="module")
def fleet(release, recorded, model):
    with ExitStack() as stack:
        redis = stack.enter_context(closing(RedisServer()))
        keys = {key: each for key, each in recorded["keys"].items() if not key.startswith(_LEASED)}
        snapshot.restore(redis.client, keys, recorded["taken_at"])

        def start(kind, *arguments, **options):
            shared = ("--config", "settings.toml", "--redis-url", redis.url)
            process = kind(*arguments, *shared, cwd=release.folder, **options)
            return stack.enter_context(closing(process))

        start(Process, "worker", "-m", model)
        start(Process, "drafter", "-m", model).wait_for_line("drafting for")
        yield SimpleNamespace(redis=redis.client, gateway=start(Server, "gateway", key=NAMED_KEY))


def test_queued_jobs_of_both_versions_are_served(fleet):
    plain, background, extended = (
        Resumed(fleet.gateway, name).finish() for name in ("plain", "background", "extended")
    )
    assert (plain.finish_reason, background.finish_reason) == ("length", "length")
    assert fleet.gateway.get("/v1/requests/background")["completion_tokens"] == 2 * 6
    assert plain.chunks[0]["choices"][0]["origins"]
    assert json.loads(extended.text).keys() == {"ok"}
    assert extended.chunks[0]["choices"][0]["logprobs"]["content"]


def test_a_running_reply_goes_on_from_its_stored_text(recorded, fleet):
    streams = snapshot.of_kind(recorded["keys"], "paceline:events:")
    events = next(each for name, each in streams.items() if name.endswith("running")).values()
    stream = Resumed(fleet.gateway, "running").finish()
    assert stream.text.startswith("".join(json.loads(each["event"])["text"] for each in events))
    status = fleet.gateway.get("/v1/requests/running")
    assert (status["completion_tokens"], status["failovers"]) == (400, 1)


def test_the_settings_files_tables_reach_the_worker_and_the_drafter(fleet):
    slots = fleet.gateway.get("/slots")
    assert [(slot["model"], slot["n_ctx"]) for slot in slots] == [(MODEL_NAME, 512)] * 2
    assert fleet.gateway.metric("/metrics/fleet", "drafter_slots") == 3


def test_each_metric_keeps_its_type_and_labels(release, fleet):
    Stream(fleet.gateway, chat(max_tokens=1)).finish()
    today = observe.metrics(fleet.gateway)
    for page, series in release.read("metrics").items():
        assert set(series) - set(today[page]) == set()


def test_a_released_gateway_would_find_the_workers_records_and_channels(recorded, fleet):
    assert set(recorded["channels"]) <= set(observe.channel_kinds(fleet.redis))
    keys = snapshot.take(fleet.redis)
    (released,), (today,) = (
        snapshot.of_kind(each, "paceline:worker:").values() for each in (recorded["keys"], keys)
    )
    assert today.keys() >= released.keys()
    report, released_report = json.loads(today["report"]), json.loads(released["report"])
    assert report.keys() >= released_report.keys()
    assert report["slots"][0].keys() >= released_report["slots"][0].keys()
    assert report["version"] == released_report["version"]
    assert f"paceline:card:{report['card_id']}" in keys
