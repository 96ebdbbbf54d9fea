"""Two machines, made of one."""

import itertools
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.remote.cable import Cable, namespace
from paceline.bench.processes import PACELINE, running
from paceline.settings.shared import CacheSettings
from paceline.status import Snapshot
from paceline.up.shared_redis import password_in

_GET = "import sys, httpx2; print(httpx2.get(sys.argv[1], trust_env=False).raise_for_status().text)"


class Machine(NamedTuple):
    """A namespace and a core."""

    space: str
    core: int

    def command(self, *words: str) -> list[str]:
        return ["ip", "netns", "exec", self.space, "taskset", "-c", str(self.core), *words]

    def fleet_at(self, url: str) -> Snapshot | None:
        command = self.command(sys.executable, "-c", _GET, f"{url}/metrics/fleet")
        done = subprocess.run(command, capture_output=True, text=True)
        return None if done.returncode else Snapshot(text_string_to_metric_families(done.stdout))


class Rig(ExitStack):
    """Every server has the same core, and every drafter the other. One is at work at a time."""

    def __init__(self, target: str, draft: str) -> None:
        super().__init__()
        self._target, self._draft = target, draft
        cores, name = sorted(os.sched_getaffinity(0)), f"paceline-{os.getpid()}"
        self.here = Machine(self.enter_context(namespace(f"{name}-worker")), cores[0])
        self.there = Machine(self.enter_context(namespace(f"{name}-drafter")), cores[-1])
        os.sched_setaffinity(0, [self.there.core])
        self._numbers = itertools.count(1)

    def serve(self, *flags: str) -> str:
        port = 8000 + next(self._numbers)
        up = self.here.command(*PACELINE, "up", "-m", self._target, "-t", "1", "--port", str(port))
        self.enter_context(running([*up, *flags]))
        self._wait_for(url := f"http://127.0.0.1:{port}", "workers")
        return url

    def serve_with_drafter(self, round_trip: float) -> tuple[str, Cable]:
        number = next(self._numbers)
        ends = {self.here.space: f"10.9.{number}.1", self.there.space: f"10.9.{number}.2"}
        cable = self.enter_context(closing(Cable(f"cable{number}", ends, round_trip)))
        address = ends[self.here.space]
        url = self.serve("--share-redis", address)
        drafter = [*PACELINE, "drafter", "-m", self._draft, "-t", "1"]
        redis_url = f"redis://:{password_in(CacheSettings(cache_dir=None).cache)}@{address}"
        self.enter_context(running(self.there.command(*drafter, "--redis-url", redis_url)))
        self._wait_for(url, "drafters")
        return url, cable

    def _wait_for(self, url: str, metric: str) -> None:
        looker, deadline = self.here._replace(core=self.there.core), time.monotonic() + 600
        while not ((fleet := looker.fleet_at(url)) and fleet.total(metric)):
            if time.monotonic() > deadline:
                raise SystemExit(f"{url} has no {metric}")
            time.sleep(1)
