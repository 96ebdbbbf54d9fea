"""The load benchmarks. Each prints its figures, and ends the run if a reply is incomplete."""

import asyncio
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.idle_cpu import cpu_seconds
from benchmarks.load.client import Stream, closed_loop, open_stream, time_get
from benchmarks.load.fleet import Fleet, Workers, paced_fleet

_MODEL = "paced"
_OPENING = 100  # streams that may wait for their first token at once


def _milliseconds(seconds: Iterable[float]) -> str:
    median, high = 1000 * np.percentile(list(seconds), [50, 99])
    return f"median {median:.1f} ms, p99 {high:.1f} ms"


async def _finish(streams: Iterable[Stream]) -> list[Stream]:
    return await asyncio.gather(*(stream.finish() for stream in streams))


async def first_token(gguf: Path) -> None:
    """Times the first token with an instant worker. /livez shows the cost of HTTP alone."""
    with paced_fleet(gguf, [Workers(_MODEL, 1, 4, 0.001)]) as fleet:
        seconds, bare = [], []
        for _ in range(520):
            stream = await (await open_stream(fleet.url, _MODEL, 2)).finish()
            seconds.append(stream.arrivals[0] - stream.sent_at)
            await asyncio.sleep(0.02)
            bare.append(await time_get(fleet.url, "/livez"))
            await asyncio.sleep(0.02)
    print(f"request to first token: {_milliseconds(seconds[20:])}")
    print(f"a bare HTTP request: {_milliseconds(bare[20:])}")


async def streams(gguf: Path) -> None:
    count, seconds = 2000, 15
    with paced_fleet(gguf, [Workers(_MODEL, 8, count // 8, 0.18)]) as fleet:
        opened = []
        for _ in range(count):
            opened.append(await open_stream(fleet.url, _MODEL, 200))
            while len(opened) > _OPENING and not opened[-_OPENING].has_begun:
                await asyncio.sleep(0.01)
        await asyncio.sleep(2)
        start, before = time.monotonic(), (cpu_seconds(fleet.gateway), fleet.redis_cpu_seconds())
        await asyncio.sleep(seconds)
        end, after = time.monotonic(), (cpu_seconds(fleet.gateway), fleet.redis_cpu_seconds())
        megabytes = fleet.gateway.memory_info().rss / 1e6
        await _finish(opened)
    throughout = sum(each.arrivals[0] < start and each.arrivals[-1] > end for each in opened)
    events = (pair for each in opened for pair in zip(each.arrivals, each.delays, strict=True))
    delays = [delay for arrival, delay in events if start <= arrival < end]
    gateway, redis = (np.array(after) - before) / (end - start)
    print(f"{throughout} open streams, {len(delays) / (end - start):.0f} events/s")
    print(f"worker to client: {_milliseconds(delays)}")
    print(f"gateway {gateway:.0%} of a core and {megabytes:.0f} MB, Redis {redis:.0%} of a core")


async def scaling(gguf: Path) -> None:
    """Compares one worker's throughput with eight's, each with twice as many clients as slots."""
    groups, tokens = [Workers("one", 1, 4, 0.025), Workers("eight", 8, 4, 0.025)], 64
    with paced_fleet(gguf, groups) as fleet:
        for _ in range(3):
            rates = []
            for group in groups:
                slots, start = group.number * group.slots, time.monotonic()
                request = partial(open_stream, fleet.url, group.model, tokens)
                await closed_loop(4 * slots, 2 * slots, request)
                rates.append(4 * slots * tokens / (time.monotonic() - start))
            one, eight = rates
            print(f"tokens/s: one worker {one:.0f}, eight {eight:.0f}, {eight / one:.2f}x")


async def memory(gguf: Path) -> None:
    """Looks for leaks. Retention is one second, so Redis's memory should stay flat too."""
    with paced_fleet(gguf, [Workers(_MODEL, 1, 32, 0.005)], "--retention", "1") as fleet:
        print("requests  MB: gateway  its tokenizers  worker  Redis")
        for done in range(4000, 20_001, 4000):
            await closed_loop(4000, 32, partial(open_stream, fleet.url, _MODEL, 8))
            await asyncio.sleep(3)
            groups = [fleet.gateway], fleet.gateway.children(), fleet.workers
            sizes = [sum(each.memory_info().rss for each in group) for group in groups]
            sizes.append(fleet.redis.info("memory")["used_memory"])
            print(f"{done:8}", *(f"{size / 1e6:11.1f}" for size in sizes))


async def stalled_readers(gguf: Path) -> None:
    """Measures whether stalled clients delay others. 100 ordinary streams run beside 4 of 10 MB,
    more than a socket buffers, which are read in one round and left unread in the next."""
    with paced_fleet(gguf, [Workers(_MODEL, 1, 104, 0.025)]) as fleet:
        delays: dict[bool, list[float]] = {True: [], False: []}
        for is_read in (True, False) * 3:
            heavy = [
                await open_stream(fleet.url, _MODEL, 200, padding=50_000, is_read=is_read)
                for _ in range(4)
            ]
            others = await _finish([await open_stream(fleet.url, _MODEL, 200) for _ in range(100)])
            delays[is_read] += [delay for stream in others for delay in stream.delays]
            await _finish(heavy)
    print(f"worker to client, beside clients that read: {_milliseconds(delays[True])}")
    print(f"worker to client, beside clients that do not: {_milliseconds(delays[False])}")


async def redis_cost(gguf: Path) -> None:
    """Measures Redis's own CPU time, heartbeats and the gateway's calls included."""
    steps, requests = 400, 2000
    for slots in (1, 4, 32, 128):
        with paced_fleet(gguf, [Workers(_MODEL, 1, slots, 0.02)]) as fleet:
            before = fleet.redis_cpu_seconds()
            await _finish([await open_stream(fleet.url, _MODEL, steps) for _ in range(slots)])
            cost, size = (fleet.redis_cpu_seconds() - before) / steps, _event_bytes(fleet)
        print(f"{slots:3} slots: {1e6 * cost:.0f} µs a step, {size / slots / steps:.0f} B an event")
    with paced_fleet(gguf, [Workers(_MODEL, 1, 4, 0)]) as fleet:
        before = fleet.redis_cpu_seconds()
        await closed_loop(requests, 1, partial(open_stream, fleet.url, _MODEL, 1))
        cost = (fleet.redis_cpu_seconds() - before) / requests
    print(f"a request of one token: {1e6 * cost:.0f} µs")


async def redis_capacity(gguf: Path) -> None:
    """Measures the steps that one core of Redis carries, while it serves six full workers."""
    workers, slots, seconds = 6, 32, 8
    for step_seconds in (0.04, 0.02, 0.01):
        with paced_fleet(gguf, [Workers(_MODEL, workers, slots, step_seconds)]) as fleet:
            tokens = round((seconds + 5) / step_seconds)
            opened = [await open_stream(fleet.url, _MODEL, tokens) for _ in range(workers * slots)]
            await asyncio.sleep(2)
            cpu, before = fleet.redis_cpu_seconds(), _tokens_written(fleet)
            await asyncio.sleep(seconds)
            cpu = fleet.redis_cpu_seconds() - cpu
            steps = (_tokens_written(fleet) - before) / slots
            await _finish(opened)
        pace = f"{1000 * step_seconds:.0f} ms steps ({steps / seconds:.0f} a second)"
        print(f"{pace}: {1e6 * cpu / steps:.0f} µs each, or {steps / cpu:.0f} a second for a core")


def _tokens_written(fleet: Fleet) -> int:
    pipeline = fleet.redis.pipeline(transaction=False)
    for name in fleet.redis.keys("paceline:request:*"):
        pipeline.hget(name, "completion_tokens")
    return sum(int(count or 0) for count in pipeline.execute())


def _event_bytes(fleet: Fleet) -> int:
    names = fleet.redis.keys("paceline:events:*")
    return sum(fleet.redis.memory_usage(name, samples=0) or 0 for name in names)
