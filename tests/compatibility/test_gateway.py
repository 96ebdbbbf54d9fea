"""Today's gateway on a release's Redis, while that release's worker and drafter still live."""

import json
import zlib
from contextlib import closing

import pytest

from tests.compatibility import observe, snapshot
from tests.compatibility.release import MODEL_NAME, NAMED_KEY, without_additions
from tests.gateway.output.test_grammar import allows
from tests.support.processes import RedisServer, Server
from tests.support.requests import Stream
from tests.support.waiting import DEADLINE_SECONDS


@pytest.fixture(scope="module")
def recorded(release):
    return release.read("redis")


@pytest.fixture(scope="module")
def redis(recorded):
    with closing(RedisServer()) as server:
        snapshot.restore(server.client, recorded["keys"], recorded["taken_at"], extra_lease=3600)
        yield server


@pytest.fixture(scope="module")
def gateway(release, redis):
    variables = {"PACELINE_CONFIG": "settings.toml", "PACELINE_REDIS_URL": redis.url}
    server = Server("gateway", key=NAMED_KEY, cwd=release.folder, variables=variables)
    with closing(server):
        yield server


def released_routes(release):
    routes = release.read("routes")
    return {route: fields for names, fields in routes.items() for route in names.split(", ")}


def test_each_route_answers(release, gateway):
    for route in released_routes(release):
        method, path = route.replace("{", "").replace("}", "").split()
        response = gateway.http.request(method, path, content="not JSON")
        if not response.is_success:
            assert response.status_code in (400, 404), route
            assert not response.json()["error"]["message"].startswith("Not Found"), route


def test_each_route_takes_its_fields_and_requires_no_new_one(release, gateway):
    def split(fields):
        required = {field for field in fields if field.endswith(" is required")}
        return set(fields) - required, required

    today = observe.request_fields(gateway)
    for route, fields in released_routes(release).items():
        accepted, required = split(fields)
        accepted_today, required_today = split(today.get(route, []))
        assert accepted - accepted_today == set(), route
        # A field may be required inside an object that the release did not have.
        objects = {"", *(field.removesuffix(": object") for field in accepted)}
        assert {f for f in required_today - required if f.rpartition(".")[0] in objects} == set()


def test_the_settings_file_and_the_keys_file_take_effect(gateway):
    defaults = gateway.get("/props")["default_generation_settings"]["params"]
    assert (defaults["top_k"], defaults["temperature"]) == (7, 0.5)
    names = ("chat", "batch", "unnamed", "spare", "unknown")
    headers = ({"Authorization": f"Bearer {name}-secret"} for name in names)
    statuses = [gateway.http.get("/v1/models", headers=each).status_code for each in headers]
    assert statuses == [200, 200, 200, 200, 401]


def test_the_worker_its_drafter_and_the_keys_counts_are_shown(release, recorded, gateway):
    assert without_additions(gateway.get("/slots"), recorded["slots"]) == recorded["slots"]
    assert gateway.metric("/metrics/fleet", "drafters", model=MODEL_NAME) == 1
    page = "/metrics/fleet"
    assert set(release.read("metrics")[page]) - set(observe.metrics(gateway)[page]) == set()


def test_finished_requests_and_stored_responses_read_as_they_did(release, gateway):
    for path, released in release.read("replies").items():
        reply = observe.reply_to(gateway, path, released["key"])
        assert without_additions(reply, released["reply"]) == released["reply"], path


def test_a_stored_response_can_be_continued(release, gateway):
    def count(**body):
        return gateway.http.post("/v1/responses/input_tokens", json=body).json()["input_tokens"]

    response = next(
        each["reply"] for path, each in release.read("replies").items() if "responses" in path
    )
    turns = {"user": "Remember the lighthouse.", "assistant": "I will."}
    earlier = [{"role": role, "content": text} for role, text in turns.items()]
    question = {"role": "user", "content": "What was it?"}
    assert count(input=[question], previous_response_id=response["id"]) == count(
        input=[*earlier, question]
    )


def test_a_job_for_the_released_worker_is_written_as_the_release_wrote_it(recorded, redis, gateway):
    def job_of(record):
        """Leaves out the fields that hold the request's id, and gives a grammar by its effect."""
        _, _, (job,), _ = json.loads(zlib.decompress(snapshot.as_bytes(record["data"])))
        texts = '{"ok": true}', '{"ok": false}', '{"ok":true}', '{"ok": 1}', "{}", "Hi"
        allowed = [text for text in texts if job.get("grammar") and allows(job["grammar"], text)]
        assert bool(allowed) == bool(job.get("grammar"))
        return job | {"id": None, "family": bool(job["family"]), "grammar": allowed}

    def named(keys, prefix, request_id):
        records = snapshot.of_kind(keys, prefix)
        return next(record for name, record in records.items() if name.endswith(request_id))

    for name, body in recorded["queued"].items():
        stream = Stream(gateway, body | {"request_id": f"{name}-today"})
        keys = snapshot.take(redis.client)
        stream.response.close()
        job, released_job = (
            named(keys, "rq:job:", stream.id),
            named(recorded["keys"], "rq:job:", name),
        )
        assert without_additions(job_of(job), job_of(released_job)) == job_of(released_job)
        assert job.keys() >= released_job.keys()
        assert job.get("marks") == released_job.get("marks")
        queue = keys[f"rq:queue:{released_job['origin']}"][1]
        assert any(each.endswith(stream.id) for each in queue)
        request = named(keys, "paceline:request:", stream.id)
        assert request.keys() >= named(recorded["keys"], "paceline:request:", name).keys()


def test_stop_reaches_the_released_worker(recorded, redis, gateway):
    (worker,) = snapshot.of_kind(recorded["keys"], "paceline:worker:")
    with redis.client.pubsub() as subscription:
        subscription.subscribe(f"paceline:cancels:{worker}")
        assert subscription.get_message(timeout=DEADLINE_SECONDS)["type"] == "subscribe"
        gateway.http.post("/v1/requests/running/stop")
        stored_id = subscription.get_message(timeout=DEADLINE_SECONDS)["data"].decode()
    assert f"rq:job:{stored_id}" in recorded["keys"]
    assert redis.client.hget(f"paceline:request:{stored_id}", "cancelled") == b"1"
