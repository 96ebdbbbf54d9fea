"""The processes of a chaos run, and what can befall them."""

import asyncio
import signal
import sys
from contextlib import asynccontextmanager

from tests.chaos.wire import Wire
from tests.support.processes import PACELINE, ROOT, Process, RedisServer, free_port

GATEWAYS, WORKERS = 2, 3


async def _freeze(process, seconds):
    process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        process.send_signal(signal.SIGCONT)


class Member:
    """A gateway or worker that is started again when it ends, as a service manager would."""

    FAULTS = ("SIGKILL", "SIGSTOP", "SIGTERM", "cut off", "silenced")

    def __init__(self, kind, wire, command, ready):
        self.kind, self.wire = kind, wire
        self._command, self._ready = command, ready
        self._current = None

    async def start(self):
        self._current = Process(program=self._command, cwd=ROOT)
        await asyncio.to_thread(self._current.wait_for_line, self._ready)

    async def suffer(self, fault, seconds):
        process = self._current.process
        assert process.poll() is None, self._current.output
        if fault == "SIGSTOP":
            await _freeze(process, seconds)
        elif fault == "cut off":
            await self.wire.cut(seconds)
        elif fault == "silenced":
            await self.wire.silence(seconds)
        else:
            process.send_signal(signal.Signals[fault])
            status = await asyncio.to_thread(process.wait)
            assert fault == "SIGKILL" or status == 0, self._current.output
            await self.stop()
            await self.start()

    async def stop(self):
        process, self._current = self._current, None
        if process:
            await asyncio.to_thread(process.close)


class Store:
    kind = "Redis"
    FAULTS = ("stalled", "cut off", "restarted")

    def __init__(self):
        self.server = RedisServer("--appendonly", "yes", "--appendfsync", "always")
        self.wires = []

    async def wire(self):
        wire = Wire(self.server.url.removeprefix("unix://"))
        await wire.open()
        self.wires.append(wire)
        return wire

    async def suffer(self, fault, seconds):
        if fault == "stalled":
            await _freeze(self.server.process, seconds)
        elif fault == "cut off":
            await asyncio.gather(*(wire.cut(seconds) for wire in self.wires))
        else:
            self.server.kill()
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self.server.start)


class Fleet:
    def __init__(self):
        self.store = Store()
        self.members, self.urls = [], []

    async def add_gateway(self):
        wire, port = await self.store.wire(), free_port()
        options = ["--redis-url", wire.url, "--port", str(port), "--sse-keep-alive", "1"]
        command = [*PACELINE, "gateway", *options, "--retention", "1"]
        self.urls.append(f"http://127.0.0.1:{port}")
        await self._add(Member("gateway", wire, command, "listening on"))

    async def add_worker(self, model_path):
        wire = await self.store.wire()
        command = [sys.executable, "-m", "tests.chaos.model", wire.url, str(model_path)]
        await self._add(Member("worker", wire, command, " serves "))

    async def _add(self, member):
        self.members.append(member)
        await member.start()

    async def stop_members(self):
        await asyncio.gather(*(member.stop() for member in self.members))


@asynccontextmanager
async def running_fleet(model_path):
    fleet = Fleet()
    try:
        await asyncio.gather(*(fleet.add_worker(model_path) for _ in range(WORKERS)))
        for _ in range(GATEWAYS):
            await fleet.add_gateway()
        yield fleet
    finally:
        try:
            await fleet.stop_members()
        finally:
            for wire in fleet.store.wires:
                wire.close()
            fleet.store.server.close()
