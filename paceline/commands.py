"""What each command does. Each imports its parts itself: a gateway must not load llama.cpp, and
`--help` should not wait for anything."""

import os
import socket
from argparse import Namespace
from functools import partial
from typing import TypeVar

from common.errors import SetupError
from paceline import flags
from paceline.settings import (
    AccessSettings,
    AdmissionSettings,
    BenchSettings,
    CacheSettings,
    DrafterSettings,
    DrainSettings,
    GatewaySettings,
    LogSettings,
    RedisSettings,
    StatusSettings,
    UpSettings,
    WorkerSettings,
)

_Settings = TypeVar("_Settings")


def _read(settings: type[_Settings], arguments: Namespace) -> _Settings:
    return flags.resolve(settings, arguments, os.environ)


def up(arguments: Namespace) -> None:
    from common.broker.connection import connect
    from gateway.keys import KeyRing
    from gateway.server import bind
    from paceline.redis_server import find_redis_server
    from paceline.sharing import share
    from paceline.up import Stack
    from paceline.worker_config import usable_cores, worker_config

    network, settings = _read(GatewaySettings, arguments), _read(WorkerSettings, arguments)
    own, cache = _read(UpSettings, arguments), _read(CacheSettings, arguments).cache
    redis = _read(RedisSettings, arguments)
    redis_url = redis.url if redis.redis_url else None
    # What fails at once is tried before the models, whose first fetch takes minutes.
    access, drain = _read(AccessSettings, arguments), _read(DrainSettings, arguments).drain_timeout
    _read(AdmissionSettings, arguments)
    KeyRing((), access.keys_file)
    listener = bind(network.host, network.port)
    if redis_url and own.share_redis:
        raise SetupError("--share-redis is for the Redis that `up` starts: leave out --redis-url")
    sharing = share(*own.share_redis, cache, settings) if own.share_redis else None
    if redis_url:
        connect(redis_url).close()
    else:
        find_redis_server()
    worker_config(settings, cache)

    variables = {"PACELINE_THREADS": str(settings.threads or max(usable_cores() // own.workers, 1))}
    gateways = (GatewaySettings, AccessSettings, AdmissionSettings)
    for group in (WorkerSettings, *gateways, DrainSettings, CacheSettings, LogSettings):
        variables = flags.given_as_variables(group, arguments) | variables
    stack = Stack(listener, redis_url, sharing, variables, drain)
    stack.run(own.workers, needs_key=bool(access.api_keys or access.keys_file))


def gateway(arguments: Namespace) -> None:
    from gateway.server import bind, run_gateway
    from paceline.gateway_config import gateway_config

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
    from paceline.plan import log_plan
    from paceline.worker_config import model_name, worker_config
    from worker.config import Patience
    from worker.process import run_worker
    from worker.startup import load

    settings, cache = _read(WorkerSettings, arguments), _read(CacheSettings, arguments).cache
    drain = _read(DrainSettings, arguments).drain_timeout
    client = connect_for_serving(_read(RedisSettings, arguments).url)
    with loading(client, model_name(settings)):
        config = worker_config(settings, cache)
        log_plan(config)
        engine, card = load(config)
    patience = Patience(lease=settings.lease, stall=settings.stall_timeout, drain=drain)
    run_worker(engine, card, client, patience)


def drafter(arguments: Namespace) -> None:
    from common.broker.connection import connect_for_serving
    from common.gguf_header import GgufHeader
    from paceline.worker_config import drafter_config, name_of
    from worker.drafter.process import Drafter, run_drafter
    from worker.drafter.startup import load

    settings, cache = _read(DrafterSettings, arguments), _read(CacheSettings, arguments).cache
    client = connect_for_serving(_read(RedisSettings, arguments).url)
    config = drafter_config(settings, cache)
    header = GgufHeader.read(config.path)
    engine = load(config, name_of(settings.model), settings.slots, cache / "costs")
    run_drafter(Drafter(engine, header, client))


def plan(arguments: Namespace) -> None:
    from paceline.plan import describe, make_plan, shortfall
    from paceline.worker_config import worker_config

    config = worker_config(_read(WorkerSettings, arguments), _read(CacheSettings, arguments).cache)
    memory = make_plan(config, _read(UpSettings, arguments).workers)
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

    print(pull(parse_reference(arguments.reference), _read(CacheSettings, arguments).cache))


def bench(arguments: Namespace) -> None:
    from paceline.bench.run import run_bench

    run_bench(arguments.urls, _read(BenchSettings, arguments))
