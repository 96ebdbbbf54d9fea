"""`paceline up`: checks the settings, makes the choices that all workers share, and starts them."""

import logging
import os
from argparse import Namespace
from functools import partial
from pathlib import Path

from common.broker.connection import connect, connect_for_serving
from common.errors import SetupError
from gateway.auth.keys import KeyRing
from gateway.server import bind
from paceline.settings.build_gateway_config import gateway_config
from paceline.settings.flags import given_as_variables, resolve
from paceline.settings.gateway import AccessSettings, AdmissionSettings, GatewaySettings
from paceline.settings.model_names import model_name
from paceline.settings.shared import CacheSettings, DrainSettings, LogSettings, RedisSettings
from paceline.settings.worker import UpSettings, WorkerSettings
from paceline.up.joint_choices import joint_choices
from paceline.up.on_demand.command import sources_of, start_swapper
from paceline.up.redis_server import find_redis_server
from paceline.up.separate_process import call_separately
from paceline.up.shared_redis import share
from paceline.up.stack import Stack, start_workers
from paceline.up.worker_shares import shares, variables_of_share
from worker.backend.llama import rpc

log = logging.getLogger(__name__)


def run_up(arguments: Namespace) -> None:
    gateway, worker = resolve(GatewaySettings, arguments), resolve(WorkerSettings, arguments)
    own, cache = resolve(UpSettings, arguments), resolve(CacheSettings, arguments).cache
    redis = resolve(RedisSettings, arguments)
    redis_url = redis.url if redis.redis_url else None
    sources = sources_of(arguments)
    # The quick checks come before the models, whose first download takes minutes.
    access = gateway_config(arguments).access
    needs_key = KeyRing(access.api_keys, access.keys_file).is_required
    listener = bind(gateway.host, gateway.port)
    if redis_url and own.share_redis:
        raise SetupError("--share-redis is for the Redis that `up` starts: leave out --redis-url")
    sharing = share(*own.share_redis, cache, worker) if own.share_redis else None
    if redis_url:
        connect(redis_url).close()  # unlike its children, `up` does not wait for Redis
        connect_for_serving(redis_url).close()
    else:
        find_redis_server()

    variables: dict[str, str] = {}
    gateways = (GatewaySettings, AccessSettings, AdmissionSettings)
    for group in (WorkerSettings, *gateways, DrainSettings, CacheSettings, LogSettings):
        variables |= given_as_variables(group, arguments)
    variables["PACELINE_CONFIG"] = ""  # the file's settings are variables by now
    drain = resolve(DrainSettings, arguments).drain_timeout
    if sources:
        if worker.reference and not gateway.default_model:
            variables["PACELINE_DEFAULT_MODEL"] = next(iter(sources.models))
        stack = Stack(listener, redis_url, sharing, os.environ | variables, drain)
        stack.run(partial(start_swapper, sources, arguments), needs_key=needs_key)
        return
    variables["PACELINE_DEFAULT_MODEL"] = gateway.default_model or model_name(worker)
    prepare = partial(_prepare_workers, worker, own.workers, cache)
    # Planning for several workers opens their GPUs, which only the end of a process closes.
    logs = resolve(LogSettings, arguments)
    workers = call_separately(prepare, "up", logs) if own.workers > 1 else prepare()
    stack = Stack(listener, redis_url, sharing, os.environ | variables, drain)
    stack.run(partial(start_workers, workers), needs_key=needs_key)


def _prepare_workers(settings: WorkerSettings, count: int, cache: Path) -> list[dict[str, str]]:
    """Returns each worker's own variables, and leaves the RPC servers free for the workers."""
    workers = shares(settings, count)
    choices = joint_choices(workers, cache)
    rpc.connect(None)
    return [
        variables_of_share(each) | chosen for each, chosen in zip(workers, choices, strict=True)
    ]
