"""Redis answers, but refuses: it is full, a replica or a cluster, or its ACL says no."""

import re
import socket

import pytest
from redis import ResponseError

from common.broker import scripts
from common.broker.refusals import PERMISSIONS, UNSUPPORTED, refusal_of
from paceline.bench.processes import free_port
from tests.support.processes import ROOT, RedisServer, Server, run_paceline
from tests.support.requests import CHAT, Resumed, Stream, chat, refusal
from tests.support.scripted_worker import ScriptedWorker, start_drafter
from tests.support.waiting import wait_for

BODY = chat(max_tokens=40)
ACL = re.search(r"(?m)^ACL SETUSER .*", (ROOT / "docs/redis.md").read_text())[0].split()


def add_user(server, *changes):
    """Gives a server the documented user, and returns that user's URL."""
    server.client.execute_command(*ACL, *changes)
    return server.url.replace("://", "://paceline:PASSWORD@")


@pytest.fixture(scope="module")
def url(broker):
    return add_user(broker) + "?db=1"


@pytest.fixture(scope="module")
def gateway(url):
    server = Server("gateway", "--redis-url", url)
    yield server
    server.close()


@pytest.fixture
def worker(url, gateway, small_model):
    worker = ScriptedWorker(url, small_model, slots=2).start()
    gateway.wait_for_workers(1)
    yield worker
    worker.stop()


@pytest.fixture
def break_redis(broker, cleanup):
    """Returns a function that starts a fault, and returns a function that ends it."""
    run = broker.client.execute_command
    silent = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    faults = {
        "memory": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        "permissions": ("ACL SETUSER paceline -xadd", "ACL SETUSER paceline +xadd"),
        "replica": (f"REPLICAOF 127.0.0.1 {silent.getsockname()[1]}", "REPLICAOF NO ONE"),
        "persistence": ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
    }

    def start(cause):
        begin, end = faults[cause]
        run(*begin.split())
        cleanup.callback(run, *end.split())
        return lambda: run(*end.split())

    return start


def assert_refused(response, words):
    assert refusal(response) == (503, "redis_unavailable")
    assert words in response.json()["error"]["message"]


def test_the_documented_acl_is_enough(broker, url, gateway, worker, small_model, cleanup):
    broker.client.acl_log_reset()
    drafter = start_drafter(url, small_model)
    cleanup.callback(drafter.close)
    drafter.wait_for_line("drafting for")
    stream = Stream(gateway, BODY).finish()
    assert stream.finish_reason == "length"
    assert Resumed(gateway, stream.id).finish().text == stream.text
    stored = gateway.sdk.responses.create(model="", input="Hi", max_output_tokens=16)
    gateway.sdk.responses.delete(stored.id)
    endless = Stream(gateway, chat(n=3))
    gateway.http.post(f"/v1/requests/{endless.id}/stop")
    assert endless.finish().is_done
    assert "scripted: 1 worker" in run_paceline("status", "--redis-url", url).stdout
    # redis-py tells the server its own name and version, and does without if it may not.
    assert [e for e in broker.client.acl_log() if not e["object"].startswith("client")] == []


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("memory", "maxmemory"),
        ("permissions", "ACL denies"),
        ("replica", "read-only replica"),
        ("persistence", "takes no writes"),
    ],
)
def test_a_refusal_is_named_everywhere_and_a_reply_outlasts_it(
    gateway, worker, break_redis, caplog, cause, words
):
    text = Stream(gateway, BODY).finish().text
    worker.hold()
    stream = Stream(gateway, BODY)
    worker.allow(2)
    assert stream.read_chunk()
    mend = break_redis(cause)
    assert_refused(gateway.http.get("/health"), words)
    assert_refused(gateway.http.post(CHAT, json=BODY), words)
    assert gateway.metric("/metrics", "redis_refusal", cause=cause) == 1
    assert words in run_paceline("status", gateway.url, COLUMNS="200").stdout
    assert words in gateway.output
    worker.release()
    if cause != "memory":  # a full Redis refuses a worker nothing
        wait_for(lambda: words in caplog.text)
    mend()
    assert [each.finish().text for each in (stream, Stream(gateway, BODY))] == [text] * 2
    assert gateway.http.get("/health").status_code == 200
    assert gateway.metric("/metrics", "redis_refusal") == 0


def test_in_a_full_redis_open_requests_finish_stop_and_resume(url, gateway, worker, break_redis):
    text = Stream(gateway, BODY).finish().text
    worker.hold()
    running, stopped, queued, dropped = (Stream(gateway, BODY) for _ in range(4))
    wait_for(lambda: gateway.state_of(stopped.id) == "running")
    break_redis("memory")
    assert_refused(gateway.http.post(CHAT, json=BODY), "maxmemory")
    assert "maxmemory" in run_paceline("status", "--redis-url", url).stdout
    assert gateway.http.post(f"/v1/requests/{stopped.id}/stop").status_code == 200
    worker.wait_for_cancel(stopped.id)
    dropped.response.close()
    wait_for(lambda: gateway.state_of(dropped.id) == "finished")
    resumed = Resumed(gateway, running.id)
    worker.release()
    assert [each.finish().text for each in (running, resumed, queued)] == [text] * 3
    assert stopped.finish().finish_reason == "abort"


@pytest.mark.parametrize(("cause", "words"), [("permissions", "ACL"), ("replica", "replica")])
def test_a_lasting_refusal_ends_open_replies_with_its_cause(
    url, start_gateway, worker, break_redis, cause, words
):
    impatient = start_gateway("--redis-patience", "0.5", redis_url=url)
    worker.hold()
    stream = Stream(impatient, BODY)
    worker.wait_until_held()
    mend = break_redis(cause)
    assert words in stream.finish().error["message"]
    mend()
    worker.wait_for_cancel(stream.id)


def test_a_drafter_logs_the_cause_and_the_recovery(url, worker, break_redis, small_model, cleanup):
    drafter = start_drafter(url, small_model)
    cleanup.callback(drafter.close)
    drafter.wait_for_line("drafting for")
    mend = break_redis("replica")
    drafter.wait_for_line("read-only replica")
    mend()
    drafter.wait_for_line("Redis is back")


def test_a_gateway_starts_beside_a_full_redis(url, start_gateway, worker, break_redis):
    mend = break_redis("memory")
    late = start_gateway(redis_url=url)
    assert "maxmemory" in late.output
    mend()
    assert Stream(late, BODY).finish().finish_reason == "length"


@pytest.mark.parametrize(
    ("command", "change", "words"),
    [
        ("gateway", "-lpos", "lpos"),
        ("worker", "resetchannels", "channel"),
        ("drafter", "-evalsha", "evalsha"),
        ("up", "-info", "info"),
    ],
)
def test_start_up_names_what_an_acl_lacks(redis_server, command, change, words):
    url = add_user(redis_server, change)
    done = run_paceline(command, "--redis-url", url, PACELINE_PORT="0")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert PERMISSIONS.message in done.stderr
    assert words in done.stderr.lower()
    assert "PASSWORD" not in done.stderr


def test_a_cluster_is_named_at_start_up_or_when_it_comes_up(start_gateway, cleanup):
    server = RedisServer(
        "--cluster-enabled", "yes", "--bind", "127.0.0.1", "--cluster-port", free_port()
    )
    cleanup.callback(server.close)
    done = run_paceline("gateway", "--port=0", "--redis-url", server.url)
    assert (done.returncode, UNSUPPORTED.message in done.stderr) == (2, True)
    server.kill()
    early = start_gateway(redis_url=server.url)
    server.start()
    assert_refused(early.http.get("/health"), "cluster")
    server.client.execute_command("CLUSTER ADDSLOTS", *range(2**14))
    wait_for(lambda: "ok" in str(server.client.execute_command("CLUSTER INFO")["cluster_state"]))
    assert_refused(early.http.get("/health"), "cluster")
    assert_refused(early.http.post(CHAT, json=BODY), "cluster")


@pytest.mark.parametrize(
    "reply",
    [
        "Error running script (call to 1a): @user_script:9: script tried accessing undeclared key",
        "Lua scripts without any input keys are not supported.",
    ],
    ids=["Dragonfly", "ElastiCache Serverless"],
)
def test_a_server_that_wants_declared_keys_is_recognized(reply):
    assert refusal_of(ResponseError(reply)) == UNSUPPORTED


def test_the_check_covers_the_commands_of_every_script():
    assert {"XADD", "LPOS", "PUBLISH", "SUBSCRIBE", "ZADD"} <= set(scripts.data_commands())
