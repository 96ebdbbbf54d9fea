"""The commands, and at the end their table. Each imports what it needs when it runs, since a
gateway must not load llama.cpp, and `--help` should be instant."""

import logging
import os
import socket
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from paceline.settings.check import CheckedDeviceSettings, CheckSettings
from paceline.settings.clients import BenchSettings, PairSettings, StatusSettings
from paceline.settings.flags import Flag, flags_of, resolve
from paceline.settings.gateway import AccessSettings, AdmissionSettings, GatewaySettings
from paceline.settings.model import DeviceSettings, FetchSettings
from paceline.settings.rpc_server import RpcServerSettings
from paceline.settings.several_models import ResidenceSettings, SeveralModelsSettings
from paceline.settings.shared import CacheSettings, DrainSettings, LogSettings, RedisSettings
from paceline.settings.worker import DEFAULT_DRAFT, DrafterSettings, UpSettings, WorkerSettings

log = logging.getLogger(__name__)


def up(arguments: Namespace) -> None:
    from paceline.up.command import run_up

    run_up(arguments)


def plan(arguments: Namespace) -> None:
    from paceline.memory_report import describe, make_plan, shortfall
    from paceline.pair.auto_draft import with_best_draft
    from paceline.settings.build_worker_config import worker_config
    from paceline.up.on_demand.command import show_plans, sources_of
    from paceline.up.worker_shares import shares

    if sources := sources_of(arguments):
        show_plans(sources, arguments)
        return
    cache = resolve(CacheSettings, arguments).cache
    workers = shares(resolve(WorkerSettings, arguments), resolve(UpSettings, arguments).workers)
    config = with_best_draft(worker_config(workers[0], cache), workers, cache, unmeasured="largest")
    memory = make_plan(config, workers)
    print(*describe(memory), sep="\n")
    if memory.overfull:
        raise SystemExit(f"paceline: {shortfall(memory)}")


def gateway(arguments: Namespace) -> None:
    from gateway.server import bind, run_gateway
    from paceline.settings.build_gateway_config import gateway_config

    settings, config = resolve(GatewaySettings, arguments), gateway_config(arguments)
    if settings.listen_fd is None:
        run_gateway(config, bind(settings.host, settings.port))
    else:
        os.set_inheritable(settings.listen_fd, False)
        run_gateway(config, socket.socket(fileno=settings.listen_fd))


def worker(arguments: Namespace) -> None:
    from common.broker.connection import connect_for_serving
    from common.broker.worker_side import loading
    from paceline.memory_report import planned
    from paceline.pair.auto_draft import with_best_draft
    from paceline.settings.build_worker_config import worker_config
    from paceline.settings.model_names import model_name
    from worker.backend.llama import rpc
    from worker.backend.llama.unused_gpus import describe_unused_gpus
    from worker.config import Timeouts
    from worker.embedding.startup import load_embedder
    from worker.main import run_worker
    from worker.model_files import ModelFiles, describe_setup
    from worker.startup import load

    settings, cache = resolve(WorkerSettings, arguments), resolve(CacheSettings, arguments).cache
    drain = resolve(DrainSettings, arguments).drain_timeout
    client = connect_for_serving(resolve(RedisSettings, arguments).url)
    with loading(client, model_name(settings), describe_setup(settings.reference)):
        config = with_best_draft(worker_config(settings, cache), [settings], cache)
        config = planned(config, settings)
        files = ModelFiles(config.target)
        parts, card = load_embedder(config) if config.target.embedding else load(config)
    if unused := describe_unused_gpus(config.target):
        log.warning("%s", unused)
    timeouts = Timeouts(lease=settings.lease, stall=settings.stall_timeout, drain=drain)
    run_worker(parts, card, client, timeouts, files, rpc.watch)


def drafter(arguments: Namespace) -> None:
    from common.broker.connection import connect_for_serving
    from common.model_file.gguf_header import GgufHeader
    from paceline.settings.build_worker_config import draft_server_config
    from paceline.settings.model_names import name_of
    from worker.backend.llama import rpc
    from worker.draft_server.process import DraftServer, run_draft_server
    from worker.draft_server.startup import load

    settings, cache = resolve(DrafterSettings, arguments), resolve(CacheSettings, arguments).cache
    client = connect_for_serving(resolve(RedisSettings, arguments).url)
    config = draft_server_config(settings, cache)
    header = GgufHeader.read(config.path)
    engine = load(
        config, name_of(settings.reference or DEFAULT_DRAFT), settings.slots, cache / "costs"
    )
    rpc.watch()
    run_draft_server(DraftServer(engine, header, client))


def rpc_server(arguments: Namespace) -> None:
    from common.host.cores import usable_cores
    from worker.backend.llama.rpc_server import serve

    own, cache = resolve(RpcServerSettings, arguments), resolve(CacheSettings, arguments).cache
    tensors = cache / "rpc" if own.caches_tensors else None
    serve(own.host, own.port, own.devices, own.threads or usable_cores(), tensors)


def status(arguments: Namespace) -> None:
    from paceline.status import from_gateway, from_redis, show, watch

    settings, redis = resolve(StatusSettings, arguments), resolve(RedisSettings, arguments)
    if redis.redis_url and not (arguments.url or arguments.port):
        fetch = partial(from_redis, redis.url)
    else:
        key = settings.metrics_key or next(iter(settings.api_keys or ()), None)
        fetch = partial(from_gateway, arguments.url or f"127.0.0.1:{settings.port}", key)
    if settings.watch:
        watch(fetch)
    show(fetch, settings)


def pull(arguments: Namespace) -> None:
    from common.model_file.gguf_header import GgufHeader
    from common.model_file.heads import head_kind
    from paceline.models.head_search import pull_head
    from paceline.models.listing import is_named_as_companion
    from paceline.models.projectors import own_projector
    from paceline.models.pull import pull
    from paceline.models.reference import parse_reference

    cache, fetching = resolve(CacheSettings, arguments).cache, resolve(FetchSettings, arguments)
    reference = parse_reference(arguments.reference)
    path = pull(reference, cache, fetching)
    if not (is_named_as_companion(path.name) or head_kind(GgufHeader.read_shards(path))):
        own_projector(reference, path, cache, fetching)
        pull_head(reference, path, cache, fetching)
    print(path)


def models(arguments: Namespace) -> None:
    from paceline.models.list_and_remove import show_models

    show_models(resolve(CacheSettings, arguments).cache)


def rm(arguments: Namespace) -> None:
    from paceline.models.list_and_remove import remove_models

    remove_models(arguments.references, resolve(CacheSettings, arguments).cache)


def pair(arguments: Namespace) -> None:
    from paceline.pair.command import run_pair

    run_pair(arguments)


def bench(arguments: Namespace) -> None:
    from paceline.bench.command import run_bench

    run_bench(arguments.urls, resolve(BenchSettings, arguments))


def check(arguments: Namespace) -> None:
    from paceline.check.command import run_check

    run_check(arguments)


def list_devices(arguments: Namespace) -> None:
    from worker.backend.llama import rpc
    from worker.backend.llama.devices import describe_gpus

    rpc.connect(resolve(DeviceSettings, arguments).rpc_servers)
    print("Available devices:", *describe_gpus(), "none: the CPU", sep="\n  ")


class Command(NamedTuple):
    summary: str
    run: Callable[[Namespace], None]
    settings: tuple[type, ...]

    @property
    def groups(self) -> tuple[type, ...]:
        return (*self.settings, LogSettings)

    @property
    def flags(self) -> list[Flag]:
        return [flag for group in self.groups for flag in flags_of(group).values()]


_GATEWAY = (GatewaySettings, AccessSettings, AdmissionSettings)
_SERVING = (DrainSettings, RedisSettings)
_SEVERAL = (SeveralModelsSettings, ResidenceSettings)
_UP = (WorkerSettings, UpSettings, *_SEVERAL, *_GATEWAY, *_SERVING, CacheSettings)
COMMANDS = {
    "up": Command("serve one model or several, with Redis, a gateway and workers", up, _UP),
    "plan": Command("show the memory that `up` would take with these flags", plan, _UP),
    "gateway": Command("run a gateway alone", gateway, (*_GATEWAY, *_SERVING)),
    "worker": Command("run a worker alone", worker, (WorkerSettings, *_SERVING, CacheSettings)),
    "drafter": Command(
        "run a draft model for workers on other machines",
        drafter,
        (DrafterSettings, RedisSettings, CacheSettings),
    ),
    "rpc-server": Command(
        "lend this machine's devices to a worker's --rpc",
        rpc_server,
        (RpcServerSettings, CacheSettings),
    ),
    "status": Command("show the fleet", status, (StatusSettings, RedisSettings)),
    "pull": Command(
        "fetch a model and print its GGUF's path", pull, (FetchSettings, CacheSettings)
    ),
    "models": Command("list the cached models", models, (CacheSettings,)),
    "rm": Command("remove cached models", rm, (CacheSettings,)),
    "pair": Command(
        "find the best draft model or trained head for a target",
        pair,
        (WorkerSettings, PairSettings, CacheSettings),
    ),
    "bench": Command("compare OpenAI-compatible servers", bench, (BenchSettings,)),
    "check": Command(
        "test and measure this machine, on models of random weights",
        check,
        (CheckSettings, CheckedDeviceSettings, CacheSettings),
    ),
}


def flags_by_command() -> dict[str, list[Flag]]:
    return {name: command.flags for name, command in COMMANDS.items()}
