"""Redis stalls, drops connections, restarts and fails over. It may want a password and TLS."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.bench.processes import free_port
from paceline.up.redis_server import find_redis_server
from tests.support.processes import Process, RedisServer, run_paceline
from tests.support.requests import CHAT, Stream, chat, refusal
from tests.support.scripted_worker import ScriptedWorker
from tests.support.waiting import wait_for

BODY = chat(max_tokens=40)


@pytest.fixture
def start_redis(cleanup):
    def start(*options):
        server = RedisServer(*options)
        cleanup.callback(server.close)
        return server

    return start


@pytest.fixture
def serve(start_gateway, small_model, cleanup):
    """Starts a gateway and a held worker. Returns both, and an undisturbed reply's text."""

    def serve(url, *options):
        gateway = start_gateway(*options, redis_url=url)
        worker = ScriptedWorker(url, small_model, lease=1.6).start()
        cleanup.callback(worker.stop)
        gateway.wait_for_workers(1)
        text = Stream(gateway, BODY).finish().text
        worker.hold()
        return gateway, worker, text

    return serve


def read(stream, worker, passes):
    worker.allow(passes)
    assert all(stream.read_chunk() for _ in range(passes))


def test_dropped_connections_lose_and_repeat_no_token(redis_server, serve):
    gateway, worker, text = serve(redis_server.url)
    stream = Stream(gateway, BODY)
    for _ in range(4):
        worker.allow(2)
        for kind in ("pubsub", "normal"):
            redis_server.client.client_kill_filter(_type=kind, skipme=True)
    worker.release()
    assert stream.finish().text == text


@pytest.mark.parametrize(
    "fault", ["a stall past every lease", "a restart with its append-only file"]
)
def test_open_and_new_requests_survive_an_outage(start_redis, serve, fault):
    server = start_redis("--appendonly", "yes", "--appendfsync", "always")
    gateway, worker, text = serve(server.url)
    stream = Stream(gateway, BODY)
    read(stream, worker, 2)
    is_stall = "stall" in fault
    server.process.send_signal(signal.SIGSTOP) if is_stall else server.kill()
    with ThreadPoolExecutor() as pool:
        newcomer = pool.submit(Stream, gateway, BODY)
        worker.allow(2)
        time.sleep(6 if is_stall else 0.5)  # the fault itself
        server.process.send_signal(signal.SIGCONT) if is_stall else server.start()
        streams = [stream, newcomer.result()]
    worker.release()
    assert [stream.finish().text for stream in streams] == [text] * 2


@pytest.mark.parametrize("writer", ["the same worker", "another worker"])
def test_a_redis_that_comes_back_from_an_older_state_never_gives_wrong_text(
    redis_server, serve, small_model, cleanup, writer
):
    gateway, worker, text = serve(redis_server.url)
    stream = Stream(gateway, BODY)
    read(stream, worker, 2)
    redis_server.client.save()
    read(stream, worker, 3)
    redis_server.kill()
    if writer == "another worker":
        worker.stop()
    redis_server.start()
    if writer == "another worker":
        # Its first step gives one token, where the lost one gave four.
        cleanup.callback(ScriptedWorker(redis_server.url, small_model).start().stop)
        assert stream.finish().error["code"] == "request_lost"
        assert text.startswith(stream.text)
    else:
        worker.release()
        assert stream.finish().text == text


@pytest.mark.parametrize("returns", [True, False])
def test_losing_redis_ends_open_requests_with_an_error(redis_server, serve, returns):
    gateway, worker, text = serve(redis_server.url, "--redis-patience", "45" if returns else "1")
    stream = Stream(gateway, BODY)
    worker.wait_until_held()
    redis_server.kill()
    assert refusal(gateway.http.get("/health")) == (503, "redis_unavailable")
    if returns:
        redis_server.start()
        assert stream.finish().error["code"] == "request_lost"
        worker.release()
        assert Stream(gateway, BODY).finish().text == text
        wait_for(lambda: gateway.busy_slots() == [])
    else:
        assert stream.finish().error["code"] == "redis_unavailable"
        assert refusal(gateway.http.post(CHAT, json=BODY)) == (503, "redis_unavailable")


def test_a_gateway_waits_for_sentinels_that_are_not_there_yet(start_gateway):
    gateway = start_gateway(redis_url=f"redis+sentinel://127.0.0.1:{free_port()}/auth")
    assert "will keep trying" in gateway.output
    assert gateway.http.get("/health").json()["error"]["code"] == "redis_unavailable"


def test_an_evicting_policy_gets_a_warning(start_redis, start_gateway, gateway):
    server = start_redis("--maxmemory-policy", "volatile-lru")
    assert "maxmemory-policy volatile-lru" in start_gateway(redis_url=server.url).output
    assert "maxmemory" not in gateway.output


@pytest.fixture(scope="module")
def tls(certificate_and_key):
    """A certificate for loopback, and the options that make a Redis server use it."""
    certificate, key = certificate_and_key
    options = [
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-ca-cert-file",
        certificate,
    ]
    return certificate, [*options, "--tls-auth-clients", "no", "--tls-replication", "yes"]


def test_tls_and_a_password_work_and_a_wrong_one_gets_one_line(start_redis, serve, tls):
    port = free_port()
    server = start_redis("--bind", "127.0.0.1", "--tls-port", port, *tls[1])
    server.client.config_set("requirepass", "s3cr3t/@")
    url = f"rediss://:s3cr3t%2F%40@127.0.0.1:{port}/0?ssl_ca_certs={tls[0]}"
    gateway, _, text = serve(url)
    assert text
    for wrong, cause in (
        (url.replace("%40", ""), "password"),
        (url.partition("?")[0], "certificate"),
    ):
        done = run_paceline("gateway", "--port=0", "--redis-url", wrong)
        assert (done.returncode, cause in done.stderr) == (2, True)
        assert "s3cr3t" not in done.stderr + gateway.output


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_sentinel_failover_ends_each_request_whole_or_with_an_error(
    start_redis, serve, tls, tmp_path, cleanup, number
):
    ports = [free_port() for _ in range(3)]
    shared = ("--bind", "127.0.0.1", *tls[1])
    master = start_redis(*shared, "--tls-port", ports[0], "--repl-diskless-sync-delay", "0")
    replica = start_redis(*shared, "--tls-port", ports[1], "--replicaof", "127.0.0.1", ports[0])
    wait_for(lambda: replica.client.info()["master_link_status"] == "up")
    (tmp_path / "sentinel.conf").write_text(
        f"sentinel monitor main 127.0.0.1 {ports[0]} 1\n"
        "sentinel down-after-milliseconds main 1500\n"
    )
    options = ("--sentinel", "--port", "0", "--tls-port", ports[2], "--requirepass", "watch")
    sentinel = Process(tmp_path / "sentinel.conf", *options, *shared, program=[find_redis_server()])
    cleanup.callback(sentinel.close)
    sentinel.wait_for_line(r"\+slave")
    query = f"ssl_ca_certs={tls[0]}&sentinel_password=watch"
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{ports[2]}"  # the first is down
    gateway, worker, text = serve(f"rediss+sentinel://{hosts}/main?{query}")

    replicated = Stream(gateway, BODY)
    read(replicated, worker, 2)
    wait_for(lambda: replica.client.xlen(f"paceline:events:{replicated.id}") == 2)
    # The replica gets nothing more: it cannot connect again.
    replica.client.config_set("masterauth", "wrong")
    master.client.client_kill_filter(_type="replica")
    unreplicated = Stream(gateway, BODY)
    read(replicated, worker, 3)
    master.process.send_signal(number)
    worker.release()

    assert (replicated.finish().text, replicated.is_done) == (text, True)
    assert unreplicated.finish().error["code"] == "request_lost"
    assert text.startswith(unreplicated.text)
    assert Stream(gateway, BODY).finish().text == text
    wait_for(lambda: len(replica.client.client_list("pubsub")) >= 3)  # the sentinel's, and ours
