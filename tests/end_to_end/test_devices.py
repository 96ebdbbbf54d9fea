"""The commands on RPC devices, which take llama.cpp's GPU path."""

import json
import re
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from tests.support.greedy import assert_greedy, cpu_model
from tests.support.processes import Process, Server, run_paceline
from tests.support.requests import Stream, chat
from tests.support.rpc import RpcServer, endpoints, rpc_servers
from tests.support.waiting import DEADLINE_SECONDS, wait_for

STORY = "Tell me a long story about a lighthouse."


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    """Flags for a quick start. Timings are stored by the servers' ports, so none is kept."""
    cache = tmp_path_factory.mktemp("cache")
    return ["-t", "1", "-ub", "4", "-np", "1", "-ngl", "all", "--cache-dir", cache]


def prompt_of(server, text):
    rendered = server.http.post("/apply-template", json=chat(text)).json()["prompt"]
    return server.http.post("/tokenize", json={"content": rendered}).json()["tokens"]


def complete(server, prompt, length):
    body = {"prompt": prompt, "n_predict": length, "temperature": 0, "return_tokens": True}
    return server.http.post("/completion", json=body).json()


@pytest.fixture(scope="class")
def split(common, medium_model, small_model):
    """The 360M over two servers, with the 135M as its draft on a third."""
    with ExitStack() as stack:
        servers = stack.enter_context(rpc_servers(3, logs_buffers=True))
        flags = [*common, "-c", "2048", "--speculate", "3", "--rpc", endpoints(servers)]
        flags += ["-m", medium_model, "-dev", "RPC0,RPC1", "-ts", "2,1"]
        flags += ["-md", small_model, "-devd", "RPC2", "-ngld", "all"]
        plan = run_paceline("plan", *flags)
        assert plan.returncode == 0, plan.stderr
        up = stack.enter_context(closing(Server("up", *flags)))
        on_cpu = stack.enter_context(cpu_model(medium_model))
        yield SimpleNamespace(servers=servers, plan=plan.stdout, up=up, on_cpu=on_cpu)


class TestSplitTargetWithDraft:
    def test_a_drafted_reply_is_the_cpus(self, split):
        prompt = prompt_of(split.up, "Why is the sky blue?")
        reply = complete(split.up, prompt, 16)
        assert reply["timings"]["draft_n"] > reply["timings"]["draft_n_accepted"] > 0
        assert_greedy(split.on_cpu, prompt, reply["tokens"])

    def test_the_plan_is_within_5_percent_of_what_each_server_holds(self, split):
        rows = re.findall(r"^ *(target|draft) +(RPC\d) .* ([\d.]+)$", split.plan, re.MULTILINE)
        roles = [row[:2] for row in rows]
        assert roles == [("target", "RPC0"), ("target", "RPC1"), ("draft", "RPC2")]
        held = [server.allocated_bytes() / 2**20 for server in split.servers]
        assert [float(row[2]) for row in rows] == pytest.approx(held, rel=0.05)
        assert held[0] > 1.3 * held[1]

    def test_stop_frees_the_slot_in_both_models(self, split):
        stream = Stream(split.up, chat(STORY, ignore_eos=True))
        for _ in range(3):
            stream.read_chunk()
        (slot,) = split.up.busy_slots()
        assert min(slot["kv_cells"], slot["draft_kv_cells"]) > 30
        split.up.http.post(f"/v1/requests/{stream.id}/stop")
        assert stream.finish().finish_reason == "abort"
        assert {(s["kv_cells"], s["draft_kv_cells"]) for s in split.up.get("/slots")} == {(0, 0)}

    def test_a_cached_prompt_gives_the_cpus_reply(self, split):
        prompt = prompt_of(split.up, "Name five fruits.")
        complete(split.up, prompt, 1)
        reply = complete(split.up, prompt, 8)
        assert reply["tokens_cached"] >= len(prompt) - 1
        assert_greedy(split.on_cpu, prompt, reply["tokens"])


def test_a_reply_goes_on_when_its_workers_server_is_killed(common, small_model, cleanup):
    servers = cleanup.enter_context(rpc_servers(2))
    flags = ("-m", small_model, "--workers", "2", "--rpc", endpoints(servers), "-dev", "RPC0")
    up = Server("up", *common, *flags, "-c", "512", "--speculate", "off")
    cleanup.callback(up.close)
    names = re.findall(r"worker: (\S+) serves", up.output)

    prompt, tokens = prompt_of(up, STORY), []
    body = {"prompt": prompt, "n_predict": 48, "temperature": 0, "ignore_eos": True, "stream": True}
    with up.http.stream("POST", "/completion", json=body) as response:
        for line in (line for line in response.iter_lines() if line.startswith("data: ")):
            if not tokens:
                (slot,) = wait_for(up.busy_slots)
                killed = servers[names.index(slot["worker"])]
                endpoint = killed.endpoint
                killed.process.kill()
            tokens += json.loads(line[6:])["tokens"]
    assert len(tokens) == 48
    assert up.get(f"/v1/requests/{response.headers['X-Request-Id']}")["failovers"] == 1
    with cpu_model(small_model) as on_cpu:
        assert_greedy(on_cpu, prompt, tokens)
    assert f"the RPC server {endpoint} has died" in up.output
    assert "it lost an RPC server: handing over all requests" in up.output

    # `up` keeps restarting the worker, which joins again once its server is back.
    cleanup.callback(RpcServer(port=endpoint.split(":")[1]).close)
    wait_for(lambda: len(re.findall(r"worker: \S+ serves", up.output)) == 3, 100)


def test_an_idle_drafter_ends_when_a_server_dies_and_names_it(
    common, tiny_model, redis_server, cleanup
):
    servers = cleanup.enter_context(rpc_servers(2))
    flags = ("-m", tiny_model, "--rpc", endpoints(servers), "--redis-url", redis_server.url)
    drafter = Process("drafter", *common, *flags, "-c", "512")
    cleanup.callback(drafter.close)
    drafter.wait_for_line("ms per draft token")
    assert "on RPC0, RPC1" in drafter.output
    endpoint = servers[1].endpoint
    servers[1].process.kill()
    assert drafter.process.wait(DEADLINE_SECONDS) == 1
    assert drafter.output.endswith(f"the RPC server {endpoint} has died or hung up\n")


def test_pair_measures_on_remote_devices(common, make_tiny_model, tiny_model, cleanup):
    (server,) = cleanup.enter_context(rpc_servers(1))
    flags = ("--rpc", server.endpoint, "-c", "512", "--requests", "1", "--max-tokens", "8", "-v")
    done = run_paceline("pair", "-m", tiny_model, make_tiny_model(), *common, *flags, "--json")
    assert done.returncode == 0, done.stderr
    assert [trial["problem"] for trial in json.loads(done.stdout)["trials"]] == [None, None]
    assert re.search(rf"RPC0\[{server.endpoint}\] model buffer size = +[1-9]", done.stderr)
