"""What each command does. Each imports its parts itself: a gateway must not load llama.cpp, and
`--help` should not wait for anything."""

import logging
import os
import socket
from argparse import Namespace
from functools import partial
from typing import TypeVar

from common.errors import SetupError
from paceline.settings import (
    DEFAULT_DRAFT,
    AccessSettings,
    AdmissionSettings,
    BenchSettings,
    CacheSettings,
    DrafterSettings,
    DrainSettings,
    FetchSettings,
    GatewaySettings,
    LogSettings,
    PairSettings,
    RedisSettings,
    StatusSettings,
    UpSettings,
    WorkerSettings,
    flags,
)

_Settings = TypeVar("_Settings")

log = logging.getLogger(__name__)


def _read(settings: type[_Settings], arguments: Namespace) -> _Settings:
    return flags.resolve(settings, arguments, os.environ)


def up(arguments: Namespace) -> None:
    from common.broker.connection import connect
    from gateway.auth.keys import KeyRing
    from gateway.server import bind
    from paceline.memory_report import make_plan
    from paceline.pair.auto_draft import with_best_draft
    from paceline.settings.build_gateway_config import api_keys
    from paceline.settings.build_worker_config import worker_config
    from paceline.up.redis_server import find_redis_server
    from paceline.up.shared_redis import share
    from paceline.up.stack import Stack
    from paceline.up.worker_shares import as_variables, shares
    from worker.backend.llama.devices import select

    network, settings = _read(GatewaySettings, arguments), _read(WorkerSettings, arguments)
    own, cache = _read(UpSettings, arguments), _read(CacheSettings, arguments).cache
    redis = _read(RedisSettings, arguments)
    redis_url = redis.url if redis.redis_url else None
    # What fails at once is tried before the models, whose first fetch takes minutes.
    access, drain = _read(AccessSettings, arguments), _read(DrainSettings, arguments).drain_timeout
    _read(AdmissionSettings, arguments)
    needs_key = KeyRing(api_keys(access), access.keys_file).is_required
    listener = bind(network.host, network.port)
    if redis_url and own.share_redis:
        raise SetupError("--share-redis is for the Redis that `up` starts: leave out --redis-url")
    sharing = share(*own.share_redis, cache, settings) if own.share_redis else None
    if redis_url:
        connect(redis_url).close()
    else:
        find_redis_server()
    workers = shares(settings, own.workers)
    config = worker_config(workers[0], cache)

    variables: dict[str, str] = {}
    gateways = (GatewaySettings, AccessSettings, AdmissionSettings)
    for group in (WorkerSettings, *gateways, DrainSettings, CacheSettings, LogSettings):
        variables |= flags.given_as_variables(group, arguments)
    variables["PACELINE_CONFIG"] = ""  # the file's settings are variables by now
    if workers[1:] and settings.draft_reference == "auto":
        # Left to themselves, the first workers might take the memory that the last ones need.
        config = with_best_draft(config, workers, cache)
        variables["PACELINE_MODEL_DRAFT"] = str(config.draft.path) if config.draft else "none"
    # Each worker plans for itself alone, and would find room for its own repacked weights.
    # With all weights on GPUs there is nothing to decide, and a plan would open those GPUs here.
    target = config.target
    share_the_host = workers[1:] and (target.placement.overrides or not select(target.devices))
    if share_the_host and make_plan(config, workers).forgoes_repacking:
        log.warning("repacked weights would not fit %d times, so --no-repack is on", len(workers))
        variables["PACELINE_NO_REPACK"] = "true"
    stack = Stack(listener, redis_url, sharing, variables, drain)
    stack.run(list(map(as_variables, workers)), needs_key=needs_key)


def gateway(arguments: Namespace) -> None:
    from gateway.server import bind, run_gateway
    from paceline.settings.build_gateway_config import gateway_config

    settings = _read(GatewaySettings, arguments)
    config = gateway_config(
        settings,
        _read(AccessSettings, arguments),
        _read(AdmissionSettings, arguments),
        _read(RedisSettings, arguments).url,
        _read(DrainSettings, arguments).drain_timeout,
    )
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
    from paceline.settings.build_worker_config import model_name, worker_config
    from worker.config import Patience
    from worker.main import run_worker
    from worker.startup import load

    settings, cache = _read(WorkerSettings, arguments), _read(CacheSettings, arguments).cache
    drain = _read(DrainSettings, arguments).drain_timeout
    client = connect_for_serving(_read(RedisSettings, arguments).url)
    with loading(client, model_name(settings)):
        config = with_best_draft(worker_config(settings, cache), [settings], cache)
        engine, card = load(planned(config, settings))
    patience = Patience(lease=settings.lease, stall=settings.stall_timeout, drain=drain)
    run_worker(engine, card, client, patience)


def drafter(arguments: Namespace) -> None:
    from common.broker.connection import connect_for_serving
    from common.model_file.gguf_header import GgufHeader
    from paceline.settings.build_worker_config import drafter_config, name_of
    from worker.draft_server.process import Drafter, run_drafter
    from worker.draft_server.startup import load

    settings, cache = _read(DrafterSettings, arguments), _read(CacheSettings, arguments).cache
    client = connect_for_serving(_read(RedisSettings, arguments).url)
    config = drafter_config(settings, cache)
    header = GgufHeader.read(config.path)
    engine = load(
        config, name_of(settings.reference or DEFAULT_DRAFT), settings.slots, cache / "costs"
    )
    run_drafter(Drafter(engine, header, client))


def plan(arguments: Namespace) -> None:
    from paceline.memory_report import describe, make_plan, shortfall
    from paceline.pair.auto_draft import with_best_draft
    from paceline.settings.build_worker_config import worker_config
    from paceline.up.worker_shares import shares

    cache = _read(CacheSettings, arguments).cache
    workers = shares(_read(WorkerSettings, arguments), _read(UpSettings, arguments).workers)
    config = with_best_draft(worker_config(workers[0], cache), workers, cache, may_measure=False)
    memory = make_plan(config, workers)
    print(*describe(memory), sep="\n")
    if memory.overfull:
        raise SystemExit(f"paceline: {shortfall(memory)}")


def status(arguments: Namespace) -> None:
    from paceline.status import from_gateway, from_redis, show, watch

    settings, redis = _read(StatusSettings, arguments), _read(RedisSettings, arguments)
    if redis.redis_url and not (arguments.url or arguments.port):
        look = partial(from_redis, redis.url)
    else:
        key = settings.metrics_key or next(iter(settings.api_keys or ()), None)
        look = partial(from_gateway, arguments.url or f"127.0.0.1:{settings.port}", key)
    if settings.watch:
        watch(look)
    show(look, settings)


def pull(arguments: Namespace) -> None:
    from paceline.models.pull import pull
    from paceline.models.reference import parse_reference

    cache, fetching = (
        _read(CacheSettings, arguments).cache,
        _read(FetchSettings, arguments).fetching,
    )
    print(pull(parse_reference(arguments.reference), cache, fetching))


def models(arguments: Namespace) -> None:
    from paceline.models.list_and_remove import show_models

    show_models(_read(CacheSettings, arguments).cache)


def rm(arguments: Namespace) -> None:
    from paceline.models.list_and_remove import remove_models

    remove_models(arguments.references, _read(CacheSettings, arguments).cache)


def pair(arguments: Namespace) -> None:
    from paceline.pair.command import run_pair

    if arguments.draft_model or arguments.draft_repository:
        raise SetupError("pair takes candidates with no flag: paceline pair -m TARGET DRAFT...")
    groups = (WorkerSettings, CacheSettings, LogSettings)
    words = [word for group in groups for word in flags.given_as_words(group, arguments)]
    words += ["--temp", arguments.temperature] if arguments.temperature else []
    settings, own = _read(WorkerSettings, arguments), _read(PairSettings, arguments)
    run_pair(arguments.candidates, settings, own, _read(CacheSettings, arguments).cache, words)


def list_devices(arguments: Namespace) -> None:
    from worker.backend.llama.devices import describe_gpus

    print("Available devices:", *describe_gpus(), "none: the CPU", sep="\n  ")


def bench(arguments: Namespace) -> None:
    from paceline.bench.command import run_bench

    run_bench(arguments.urls, _read(BenchSettings, arguments))
