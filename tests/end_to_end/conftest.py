"""A real Redis and gateway for each module. Each test starts the scripted workers that it needs."""

import sys

import pytest

from common.host.naming import is_name_of
from tests.support.processes import ROOT, Process, RedisServer, Server
from tests.support.scripted_worker import ScriptedWorker
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def broker():
    server = RedisServer()
    yield server
    server.close()


@pytest.fixture(scope="module")
def gateway(broker):
    """A gateway that fails requests once their worker has gone, so none outlives its test."""
    options = ("--sse-keep-alive", "0.05", "--worker-patience", "0")
    server = Server("gateway", "--redis-url", broker.url, *options)
    yield server
    server.close()


@pytest.fixture
def start_gateway(broker, cleanup):
    def start(*arguments, redis_url=broker.url, **options):
        server = Server("gateway", "--redis-url", redis_url, *arguments, **options)
        cleanup.callback(server.close)
        return server

    return start


@pytest.fixture
def start_worker(broker, gateway, small_model, cleanup):
    workers = []

    def start(**options):
        workers.append(ScriptedWorker(broker.url, small_model, **options).start())
        cleanup.callback(workers[-1].stop)
        name = workers[-1].name
        wait_for(lambda: any(slot["worker"] == name for slot in gateway.get("/slots")))
        gateway.http.get("/health")
        return workers[-1]

    return start


@pytest.fixture
def spawn_worker(broker, gateway, small_model, cleanup):
    """Starts a scripted worker as a process, which takes signals as a real one does."""

    def spawn(drain=30, *, may_crash_at_once=False):
        program = [sys.executable, "-m", "tests.support.scripted_worker"]
        worker = Process(broker.url, small_model, drain, program=program, cwd=ROOT)
        cleanup.callback(worker.close)
        if may_crash_at_once:  # so it may never show in /slots
            return worker
        pid = worker.process.pid
        slots = wait_for(lambda: [s for s in gateway.get("/slots") if is_name_of(s["worker"], pid)])
        worker.name = slots[0]["worker"]
        gateway.http.get("/health")
        return worker

    cleanup.callback(gateway.wait_for_workers, 0)
    return spawn


@pytest.fixture
def worker(start_worker):
    return start_worker()
