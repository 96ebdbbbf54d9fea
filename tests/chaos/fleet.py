"""The processes of a chaos run, and the faults that can be injected into each."""

import asyncio
import signal
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from paceline.bench.processes import free_port
from tests.chaos.model import WORKERS
from tests.chaos.proxy import RedisProxy
from tests.support.processes import PACELINE, ROOT, Process, RedisServer

GATEWAYS = 2
_SCRIPTED = [sys.executable, "-m", "tests.chaos.model"]
_SICK_SECONDS = 5  # for a sick worker to get a request, and take itself out


async def _freeze(process, seconds):
    process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        process.send_signal(signal.SIGCONT)


class Member:
    """A process of the fleet that is started again when it ends, as a service manager would."""

    FAULTS = ("SIGKILL", "SIGSTOP", "SIGTERM", "cut off", "silenced")

    def __init__(self, kind, proxy, command, ready):
        self.kind, self.proxy = kind, proxy
        self._command, self._ready = command, ready
        self._current = None

    async def start(self):
        self._current = Process(program=self._command, cwd=ROOT)
        await asyncio.to_thread(self._current.wait_for_line, self._ready)

    async def inject(self, fault, seconds):
        process = self._current.process
        assert process.poll() is None, self._current.output
        if fault == "SIGSTOP":
            await _freeze(process, seconds)
        elif fault == "cut off":
            await self.proxy.cut(seconds)
        elif fault == "silenced":
            await self.proxy.silence(seconds)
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


class Worker(Member):
    FAULTS = (*Member.FAULTS, "sickened")

    def __init__(self, proxy, command, sickness_file):
        super().__init__("worker", proxy, [*command, str(sickness_file)], " serves ")
        self._sickness_file = sickness_file
        self.exits_when_sick = 0

    async def inject(self, fault, seconds):
        if fault != "sickened":
            return await super().inject(fault, seconds)
        self._sickness_file.touch()
        with suppress(subprocess.TimeoutExpired):
            status = await asyncio.to_thread(self._current.process.wait, _SICK_SECONDS)
            assert status != 0, self._current.output
            self.exits_when_sick += 1
        await self.stop()
        self._sickness_file.unlink()
        return await self.start()


class FaultyRedis:
    kind = "Redis"
    FAULTS = ("stalled", "cut off", "restarted", "full")

    def __init__(self):
        self.server = RedisServer("--appendonly", "yes", "--appendfsync", "always")
        self.proxies = []

    async def add_proxy(self):
        proxy = RedisProxy(self.server.url.removeprefix("unix://"))
        await proxy.open()
        self.proxies.append(proxy)
        return proxy

    async def inject(self, fault, seconds):
        if fault == "stalled":
            await _freeze(self.server.process, seconds)
        elif fault == "cut off":
            await asyncio.gather(*(proxy.cut(seconds) for proxy in self.proxies))
        elif fault == "full":
            await asyncio.to_thread(self.server.client.config_set, "maxmemory", 1)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self.server.client.config_set, "maxmemory", 0)
        else:
            self.server.kill()
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self.server.start)


class Fleet:
    def __init__(self):
        self.redis = FaultyRedis()
        self.members, self.urls = [], []

    async def add_gateway(self):
        proxy, port = await self.redis.add_proxy(), free_port()
        options = ["--redis-url", proxy.url, "--port", str(port), "--sse-keep-alive", "1"]
        command = [*PACELINE, "gateway", *options, "--retention", "1"]
        self.urls.append(f"http://127.0.0.1:{port}")
        await self._add(Member("gateway", proxy, command, "listening on"))

    async def add_worker(self, model_path, number, folder):
        proxy = await self.redis.add_proxy()
        command = [*_SCRIPTED, proxy.url, str(model_path), str(number)]
        await self._add(Worker(proxy, command, Path(folder, f"sick-{number}")))

    async def add_drafter(self, model_path):
        proxy = await self.redis.add_proxy()
        command = [*_SCRIPTED, proxy.url, str(model_path)]
        await self._add(Member("drafter", proxy, command, "drafting for|waiting for workers"))

    async def _add(self, member):
        self.members.append(member)
        await member.start()

    async def stop_members(self):
        await asyncio.gather(*(member.stop() for member in self.members))


@asynccontextmanager
async def running_fleet(model_path):
    fleet, folder = Fleet(), tempfile.TemporaryDirectory()
    try:
        workers = [fleet.add_worker(model_path, n, folder.name) for n in range(len(WORKERS))]
        await asyncio.gather(*workers, fleet.add_drafter(model_path))
        for _ in range(GATEWAYS):
            await fleet.add_gateway()
        yield fleet
    finally:
        try:
            await fleet.stop_members()
        finally:
            for proxy in fleet.redis.proxies:
                proxy.close()
            fleet.redis.server.close()
            folder.cleanup()
