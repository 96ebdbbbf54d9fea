"""A real Redis and gateway for each module. Each test starts the scripted workers that it needs."""

import pytest

from tests.support.processes import RedisServer, Server
from tests.support.scripted_worker import ScriptedWorker


@pytest.fixture(scope="module")
def broker():
    server = RedisServer()
    yield server
    server.close()


@pytest.fixture(scope="module")
def gateway(broker):
    server = Server("gateway", "--redis-url", broker.url, "--sse-keep-alive", "0.05")
    yield server
    server.close()


@pytest.fixture
def start_worker(broker, gateway, small_model, cleanup):
    workers = []

    def start(**options):
        workers.append(ScriptedWorker(broker.url, small_model, **options).start())
        cleanup.callback(workers[-1].stop)
        gateway.wait_for_workers(len(workers))
        return workers[-1]

    return start


@pytest.fixture
def worker(start_worker):
    return start_worker()
