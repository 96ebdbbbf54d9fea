"""API keys, and the Origin and Host checks of a gateway that has no keys."""

import openai
import pytest

from gateway.server import bind, warn_if_exposed
from tests.support.processes import Server, run_paceline
from tests.support.requests import CHAT, Stream, chat, new_id, refusal, user
from tests.support.waiting import wait_for

KEYS = '[keys.a]\nkey = "secret-a"\nmax_concurrent = 2\n[keys.b]\nkey = "secret-b"\n'
B = {"Authorization": "Bearer secret-b"}


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.toml"
    path.write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def keyed(broker, keys_file):
    options = ("--keys", keys_file, "--api-key", "secret-c", "--log-prompts")
    server = Server("gateway", "--redis-url", broker.url, *options, key="secret-a")
    yield server
    assert "secret-" not in server.output
    server.close()


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer secret-", "Basic secret-a", "Bearer é"])
def test_every_route_but_health_and_the_page_wants_a_key(keyed, worker, header):
    def ask(method, path):
        return keyed.http.request(method, path, headers={"Authorization": header.encode()})

    paths = "/v1/models /slots /metrics /metrics/fleet /v1/requests/x /v1/requests/x/events /nope"
    responses = [ask("GET", path) for path in paths.split()]
    responses += [ask("POST", path) for path in (CHAT, "/v1/completions", "/v1/requests/x/stop")]
    assert set(map(refusal, responses)) == {(401, "invalid_api_key")}
    assert responses[0].headers["WWW-Authenticate"] == "Bearer"
    assert {ask("GET", p).status_code for p in ("/", "/page/main.js", "/health", "/livez")} == {200}
    assert ask("GET", "/page/%2e%2e/slots").status_code == 404


def test_a_key_works_through_the_sdk_and_in_either_header(keyed, worker):
    worker.say("Fine.")
    reply = keyed.sdk.chat.completions.create(model="", messages=user("Hi"))
    assert reply.choices[0].message.content == "Fine."
    keyed.wait_for_line(f"id={reply.id} .* key=a")
    with pytest.raises(openai.AuthenticationError):
        keyed.sdk.with_options(api_key="wrong").models.list()
    for headers in (
        {"Authorization": "bearer  secret-c"},
        {"Authorization": "", "X-Api-Key": "secret-c"},
    ):
        assert keyed.http.get("/slots", headers=headers).status_code == 200


def test_one_key_can_neither_see_nor_stop_nor_block_anothers_request(keyed, worker):
    worker.hold()
    body = chat(request_id=new_id(), max_tokens=9)
    ours = Stream(keyed, body)
    for method, tail in (("GET", ""), ("GET", "/events"), ("POST", "/stop")):
        response = keyed.http.request(method, f"/v1/requests/{ours.id}{tail}", headers=B)
        assert refusal(response) == (404, "request_not_found")
    theirs = Stream(keyed, body, B)
    assert keyed.http.post(f"/v1/requests/{ours.id}/stop", headers=B).json()["id"] == ours.id
    worker.release()
    assert (ours.finish().finish_reason, theirs.finish().finish_reason) == ("length", "abort")


def test_a_keys_limit_and_token_counts_span_gateways(keyed, keys_file, start_gateway, worker):
    other = start_gateway("--keys", keys_file, key="secret-a")

    def counts():
        kinds = ("prompt", "completion")
        return [other.metric("/metrics/fleet", "key_tokens_total", key="a", kind=k) for k in kinds]

    before = counts()
    worker.hold()
    streams = [Stream(server, chat(max_tokens=9)) for server in (keyed, other)]
    response = keyed.http.post(CHAT, json=chat())
    assert (refusal(response), response.headers["Retry-After"]) == ((429, "concurrency_limit"), "1")
    streams.append(Stream(keyed, chat(max_tokens=9), B))
    worker.release()
    assert all(stream.finish().is_done for stream in streams)
    assert counts() == [before[0] + 2 * 31, before[1] + 2 * 9]
    assert Stream(keyed, chat(max_tokens=1)).finish().is_done


def test_the_file_is_reloaded_and_a_broken_one_changes_nothing(start_gateway, worker, tmp_path):
    path = tmp_path / "keys.toml"
    path.write_text(KEYS)
    server = start_gateway("--keys", path, key="secret-a")
    request_id = Stream(server, chat(max_tokens=1)).finish().id
    path.write_text("[keys.a]\nkey = secret-new")
    server.wait_for_line("not TOML .at line 2.*stay as they were")
    assert server.http.get("/slots").status_code == 200
    path.write_text('[keys.a]\nkey = "secret-new"')
    wait_for(lambda: server.http.get("/slots").status_code == 401)
    server.http.headers["Authorization"] = "Bearer secret-new"
    assert server.state_of(request_id) == "finished"
    assert "secret-" not in server.output


def test_the_metrics_key_opens_the_metrics_and_nothing_else(start_gateway, worker):
    server = start_gateway("--api-key", "secret-b", "--metrics-key", "m", key="m")
    paths = ("/metrics", "/metrics/fleet", "/slots")
    assert [server.http.get(path).status_code for path in paths] == [200, 200, 401]
    assert [server.http.get(path, headers=B).status_code for path in paths] == [401, 401, 200]
    assert (
        worker.name in run_paceline("status", server.url, "--metrics-key=m", COLUMNS="200").stdout
    )
    assert "wants another key" in run_paceline("status", server.url).stderr
    bench = run_paceline(
        "bench", server.url, "--api-key=secret-b", "--requests=1", "--max-tokens=4"
    )
    assert "1 / 4" in bench.stdout


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:2"}, 403),
        ({"Origin": "http://[", "Host": "["}, 403),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example:80"}, 403),
        ({"Host": "a.example", "Origin": "http://a.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "LOCALHOST:2", "Origin": "http://localhost:2"}, 200),
        ({"Host": "[::1]:2"}, 200),
        ({"Origin": "chrome-extension://abc"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_with_no_key_a_foreign_page_is_refused(gateway, worker, headers, status):
    assert gateway.http.post(CHAT, json=chat(max_tokens=1), headers=headers).status_code == status
    assert bool(worker.target.passes) == (status == 200)


def test_a_proxys_name_can_be_allowed_and_a_key_makes_that_needless(start_gateway, keyed):
    server = start_gateway("--allowed-hosts", "https://LLM.example:8443,")
    for headers in ({"Host": "llm.example"}, {"Origin": "http://llm.example"}):
        assert [s.http.get("/slots", headers=headers).status_code for s in (server, keyed)] == [
            200
        ] * 2
    assert server.http.get("/slots", headers={"Host": "other.example"}).status_code == 403


@pytest.mark.parametrize(
    ("host", "has_keys", "is_warned"),
    [("0.0.0.0", False, True), ("0.0.0.0", True, False), ("127.0.0.1", False, False)],
)
def test_an_address_beyond_loopback_with_no_key_gets_a_warning(host, has_keys, is_warned, caplog):
    with bind(host, 0) as unopened:
        warn_if_exposed(unopened, has_keys=has_keys)
    assert ("anyone who reaches this port" in caplog.text) == is_warned
