"""Redis, one gateway and paced workers, as processes on this host."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx2
import psutil
import redis

from benchmarks.private_redis import tcp_redis
from common.broker.connection import connect
from paceline.bench.processes import PACELINE, running, serving


class Workers(NamedTuple):
    model: str
    number: int
    slots: int
    step_seconds: float


@dataclass(frozen=True)
class Fleet:
    url: str
    redis: redis.Redis
    gateway: psutil.Process
    workers: list[psutil.Process]

    def redis_cpu_seconds(self) -> float:
        info = self.redis.info("cpu")
        return float(info["used_cpu_user"] + info["used_cpu_sys"])


@contextmanager
def paced_fleet(gguf: Path, groups: Sequence[Workers], *options: str) -> Iterator[Fleet]:
    """Starts a fleet. `gguf` gives the vocabulary and template, and `options` go to the gateway."""
    with ExitStack() as stack:
        redis_url, workers = stack.enter_context(tcp_redis()), []
        program = [sys.executable, "-m", "benchmarks.load.worker", redis_url, str(gguf)]
        for model, number, slots, step_seconds in groups:
            command = [*program, model, str(slots), str(step_seconds)]
            workers += [stack.enter_context(running(command)) for _ in range(number)]
        command = [*PACELINE, "gateway", "--redis-url", redis_url, "--drain-timeout", "0", *options]
        gateway = stack.enter_context(serving(command, "/livez"))
        while len({slot["worker"] for slot in httpx2.get(f"{gateway.url}/slots").json()}) < len(
            workers
        ):
            if any(worker.poll() is not None for worker in workers):
                raise SystemExit("a paced worker ended before it was ready")
            time.sleep(0.1)
        httpx2.get(f"{gateway.url}/health", timeout=30).raise_for_status()
        processes = [psutil.Process(worker.pid) for worker in workers]
        yield Fleet(gateway.url, connect(redis_url), psutil.Process(gateway.pid), processes)
