"""What each command does. Each imports its parts itself: a gateway must not load llama.cpp, and
`--help` should not wait for anything."""

import os
import socket
from argparse import Namespace
from functools import partial
from typing import TypeVar

from paceline import flags
from paceline.settings import (
    BenchSettings,
    CacheSettings,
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
    from gateway.server import bind
    from paceline.redis_server import find_redis_server
    from paceline.up import Stack
    from paceline.worker_config import usable_cores, worker_config

    network, settings = _read(GatewaySettings, arguments), _read(WorkerSettings, arguments)
    workers, cache = _read(UpSettings, arguments).workers, _read(CacheSettings, arguments).cache
    redis = _read(RedisSettings, arguments)
    redis_url = redis.url if redis.redis_url else None
    # What fails at once is tried before the models, whose first fetch takes minutes.
    listener = bind(network.host, network.port)
    if redis_url:
        connect(redis_url).close()
    else:
        find_redis_server()
    worker_config(settings, cache)

    variables = {"PACELINE_THREADS": str(settings.threads or max(usable_cores() // workers, 1))}
    for group in (WorkerSettings, GatewaySettings, CacheSettings, LogSettings):
        variables = flags.given_as_variables(group, arguments) | variables
    Stack(listener, redis_url, variables).run(workers)


def gateway(arguments: Namespace) -> None:
    from gateway.config import GatewayConfig
    from gateway.request import FALLBACK_SAMPLING
    from gateway.server import bind, run_gateway

    settings = _read(GatewaySettings, arguments)
    given = {name: getattr(settings, name) for name in FALLBACK_SAMPLING}
    config = GatewayConfig(
        redis_url=_read(RedisSettings, arguments).url,
        keep_alive_seconds=settings.keep_alive,
        sampling_defaults={name: value for name, value in given.items() if value is not None},
        cors_origins=settings.cors_origins or (),
        log_prompts=settings.log_prompts,
    )
    if settings.listen_fd is None:
        run_gateway(config, bind(settings.host, settings.port))
    else:
        os.set_inheritable(settings.listen_fd, False)
        run_gateway(config, socket.socket(fileno=settings.listen_fd))


def worker(arguments: Namespace) -> None:
    from common.broker.connection import connect
    from paceline.worker_config import worker_config
    from worker.startup import run_worker

    settings, cache = _read(WorkerSettings, arguments), _read(CacheSettings, arguments).cache
    client = connect(_read(RedisSettings, arguments).url)
    run_worker(worker_config(settings, cache), client)


def status(arguments: Namespace) -> None:
    from paceline.status import from_gateway, from_redis, show, watch

    settings, redis = _read(StatusSettings, arguments), _read(RedisSettings, arguments)
    if redis.redis_url and not (arguments.url or arguments.port):
        look = partial(from_redis, redis.url)
    else:
        look = partial(from_gateway, arguments.url or f"127.0.0.1:{settings.port}")
    if settings.watch:
        watch(look)
    show(look, require_local=settings.require_local)


def pull(arguments: Namespace) -> None:
    from paceline.models.pull import pull
    from paceline.models.reference import parse_reference

    print(pull(parse_reference(arguments.reference), _read(CacheSettings, arguments).cache))


def bench(arguments: Namespace) -> None:
    from paceline.bench.run import run_bench

    run_bench(arguments.urls, _read(BenchSettings, arguments))
