"""The log line of a request that failed over or was cut short says where its time went."""

import json

import pytest

from common.broker.connection import connect
from common.broker.worker_side import loading
from tests.support.processes import Server
from tests.support.requests import Stream, chat, new_id, send_on_raw_socket
from tests.support.waiting import wait_for

PHASES = ("prepare", "earlier", "queue", "prompt", "decode")


@pytest.fixture(scope="module")
def gateway(broker):
    server = Server("gateway", "--redis-url", broker.url, "--log-format", "json")
    yield server
    server.close()


def line_of(gateway, request_id):
    return json.loads(gateway.wait_for_line(rf'(?m)^.*"id": "{request_id}".*\n')[0])


def phases_in(line):
    return [phase for phase in PHASES if f"{phase}_ms" in line]


@pytest.mark.parametrize("steps", [0, 2])
def test_a_failover_names_both_workers_and_the_time_at_the_first(gateway, start_worker, steps):
    first = start_worker()
    first.hold()
    stream = Stream(gateway, chat(max_tokens=30))
    first.allow(steps)
    first.wait_until_held()
    second = start_worker()
    first.link.close()
    line = line_of(gateway, stream.finish().id)
    assert (line["outcome"], line["failovers"]) == ("length", 1)
    assert (line["earlier_workers"], line["worker"]) == ([first.name], second.name)
    assert phases_in(line) == list(PHASES)
    assert 0 < line["earlier_ms"] < line["total_ms"]
    assert "phase" not in line


@pytest.mark.parametrize("phase", ["queue", "prompt", "decode"])
def test_an_abandoned_request_names_its_phase_and_its_times_add_up(gateway, start_worker, phase):
    worker = start_worker(slots=1)
    worker.hold()
    streams = [Stream(gateway, chat(max_tokens=30)) for _ in range(1 + (phase == "queue"))]
    worker.wait_until_held()
    if phase == "decode":
        worker.allow()
        assert streams[0].read_chunk()
    streams[-1].response.close()
    line = line_of(gateway, streams[-1].id)
    assert (line["outcome"], line["phase"], line["failovers"]) == ("disconnect", phase, 0)
    assert line.get("worker") == (None if phase == "queue" else worker.name)
    assert phase in phases_in(line)
    total = sum(line[f"{each}_ms"] for each in phases_in(line))
    assert total == pytest.approx(line["total_ms"], abs=1)
    worker.release()
    for stream in streams[:-1]:
        stream.finish()


def test_a_client_that_leaves_while_its_model_loads_gets_a_line(broker, gateway):
    request_id = new_id()
    with loading(connect(broker.url), "slow"):
        wait_for(lambda: "slow is still loading" in gateway.http.get("/health").text)
        with send_on_raw_socket(gateway, chat(model="slow", request_id=request_id)):
            wait_for(lambda: gateway.state_of(request_id) == "preparing")
        line = line_of(gateway, request_id)
    assert (line["outcome"], line["phase"]) == ("disconnect", "prepare")
