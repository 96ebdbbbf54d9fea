"""Sends the requests, injects the faults, and checks what is left.

The seed fixes the requests, the faults and their order. Their exact timing varies from run to run.
"""

import asyncio
import itertools
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import httpx2

from tests.chaos.cases import GRACE_SECONDS, make_case
from tests.chaos.client import SILENCE_SECONDS, Client
from tests.chaos.fleet import FaultyRedis, Member, Worker, running_fleet
from tests.chaos.model import WORKERS, Chatter
from tests.support.processes import metric_total

_CLIENTS = 32  # more than there are slots, so faults find requests in the queue too
_FAULTS_AT_ONCE = 2
_HANG_SECONDS = 90
# A fault may be shorter than a worker's lease, longer, or longer than a Redis call's timeout.
_FAULT_SECONDS = (0.3, 1.0, 3.0, 6.0)
_REQUEST_KEYS = ("paceline:request:", "paceline:events:")
# These keys belong to no request, and expire once the fleet has gone.
_FLEET_KEYS = (
    "paceline:card:",
    "paceline:served:",
    "paceline:gateways",
    "paceline:drafters",
    "paceline:faults",
    "paceline:account:",
)


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    endings: Counter = field(default_factory=Counter)
    resumed: int = 0
    handed_over: int = 0
    refused_for_memory: int = 0
    sick_exits: int = 0
    has_remote_drafts: bool = False
    longest_seconds: float = 0.0
    problems: list = field(default_factory=list)


async def run_chaos(model_path, *, requests, faults, seed):
    rng, chatter, report = random.Random(seed), Chatter(model_path), Report()
    cases = [make_case(number, chatter, rng) for number in range(requests)]
    limits = httpx2.Limits(max_connections=None)
    async with (
        running_fleet(model_path) as fleet,
        httpx2.AsyncClient(timeout=SILENCE_SECONDS, limits=limits) as http,
    ):
        clients = [Client(case, http, fleet.urls, random.Random(case.id)) for case in cases]
        await _run_clients_and_faults(clients, _plan(fleet, faults, rng), fleet, report)
        report.sick_exits = sum(getattr(each, "exits_when_sick", 0) for each in fleet.members)
        report.problems += await _leftovers(fleet, http)
    return report


def _plan(fleet, count, rng):
    """Returns (part, fault, seconds) for each fault. Every kind comes once before any repeats."""
    kinds = [("Redis", fault) for fault in FaultyRedis.FAULTS]
    kinds += [("worker", fault) for fault in Worker.FAULTS]
    kinds += itertools.product(("gateway", "drafter"), Member.FAULTS)
    faults = []
    while len(faults) < count:
        faults += rng.sample(kinds, len(kinds))
    parts = [fleet.redis, *fleet.members]
    return [
        (rng.choice([p for p in parts if p.kind == kind]), fault, rng.choice(_FAULT_SECONDS))
        for kind, fault in faults[:count]
    ]


async def _run_clients_and_faults(clients, plan, fleet, report):
    """Starts some clients just before each fault and some just after, so it meets both kinds."""
    client_limit, fault_limit = asyncio.Semaphore(_CLIENTS), asyncio.Semaphore(_FAULTS_AT_ONCE)
    locks = defaultdict(asyncio.Lock)

    async def serve(client):
        await _serve(client, report)
        client_limit.release()

    async def start(some):
        for client in some:
            await client_limit.acquire()
            tasks.create_task(serve(client))

    async def inject(part, fault, seconds):
        await part.inject(fault, seconds)
        report.faults[f"{part.kind} {fault}"] += 1
        locks[part].release()
        fault_limit.release()

    async with asyncio.TaskGroup() as tasks:
        counting = tasks.create_task(_watch_fleet(fleet.redis.server, report))
        for number, (part, fault, seconds) in enumerate(plan):
            await fault_limit.acquire()
            await locks[part].acquire()
            share = clients[number :: len(plan)]
            await start(share[::2])
            await asyncio.sleep(0.02 * (number % 10))
            tasks.create_task(inject(part, fault, seconds))
            await start(share[1::2])
        counting.cancel()


async def _serve(client, report):
    started = time.monotonic()
    try:
        await asyncio.wait_for(client.run(), _HANG_SECONDS)
    except TimeoutError:
        client.ending = "hung"
    report.longest_seconds = max(report.longest_seconds, time.monotonic() - started)
    report.endings[client.ending if isinstance(client.ending, str) else "error"] += 1
    report.resumed += bool(client.resumes)
    report.refused_for_memory += bool(client.refusals)
    if not client.is_correct:
        case = client.case
        report.problems.append(f"{case.id}: {client.ending}, {client.texts} for {case.texts}")


async def _watch_fleet(server, report):
    """Counts failovers from the requests' records, since a worker's counters die with it. It also
    looks for accepted tokens of the remote drafter."""
    seen = set()

    def look():
        for name in server.client.keys("paceline:request:*"):
            if server.client.hexists(name, "failovers"):
                seen.add(name)
        for name in server.client.keys("paceline:worker:*"):
            text = (server.client.hget(name, "metrics") or b"").decode()
            if metric_total(
                text, "spec_decode_num_accepted_tokens_total", drafter="remote_drafter"
            ):
                report.has_remote_drafts = True

    while True:
        await asyncio.gather(asyncio.to_thread(look), asyncio.sleep(2), return_exceptions=True)
        report.handed_over = len(seen)


async def _leftovers(fleet, http):
    """Stops the fleet, and returns a problem for each slot or Redis key that was not freed."""
    redis = fleet.redis.server.client

    def keys():
        return [name.decode() for name in redis.keys("*")]

    # A request that its client left may wait out its grace, and is then kept as long again.
    deadline = time.monotonic() + 3 * GRACE_SECONDS
    while time.monotonic() < deadline and any(name.startswith(_REQUEST_KEYS) for name in keys()):
        await asyncio.sleep(0.5)
    slots = (await http.get(f"{fleet.urls[0]}/slots")).json()
    problems = [
        f"a slot is not empty: {slot}"
        for slot in slots
        if slot["is_processing"]
        or slot["kv_cells"]
        or slot["pool_used_cells"]
        or slot["draft_kv_cells"]
    ]
    if len(slots) != sum(count for count, _ in WORKERS):
        problems.append(f"the fleet has {len(slots)} slots")
    await fleet.stop_members()
    return problems + [
        f"a key is left: {name}"
        for name in keys()
        if not name.startswith(_FLEET_KEYS) or redis.ttl(name) == -1
    ]
