"""Starts Redis, the gateway and the workers in order, and waits until each is ready."""

import json
import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import httpx2

from common.broker.connection import connect
from common.errors import SetupError
from common.host.naming import is_name_of
from gateway.server import url_of
from paceline.status import from_redis
from paceline.up.redis_server import last_log_line, private_redis_command
from paceline.up.shared_redis import Sharing
from paceline.up.supervisor import Child, Supervisor

_LONGEST_SOCKET_PATH = 100


class Started(NamedTuple):
    """Redis, running, and what is needed to start the rest."""

    supervisor: Supervisor
    redis_url: str
    environment: dict[str, str]
    start_gateway: Callable[[], None]  # returns once it answers
    http: httpx2.Client  # for the gateway
    on_exit: ExitStack  # unwound once all children have stopped


@dataclass
class Stack:
    listener: socket.socket
    redis_url: str | None  # None to start a private Redis
    sharing: Sharing | None
    # Settings travel as variables, which keeps a Redis password out of the process list.
    environment: dict[str, str]
    drain_seconds: float

    def run(self, start: Callable[[Started], str], *, needs_key: bool) -> None:
        """Runs until a signal arrives. `start` starts the gateway and the workers, and returns once
        they are ready, with any lines for the ready message."""
        url = url_of(self.listener)
        http = httpx2.Client(base_url=url, timeout=1, trust_env=False)
        with ExitStack() as on_exit, Supervisor(self.drain_seconds) as supervisor:
            redis_url = self.redis_url or self._start_redis(supervisor)
            self.environment |= {"PACELINE_REDIS_URL": redis_url, "PACELINE_REDIS_PASSWORD": ""}

            descriptor = self.listener.fileno()
            arguments = "gateway", "--listen-fd", str(descriptor)
            gateway = _child("the gateway", self.environment, *arguments)
            # It stops first, since it needs the workers until its streams have ended.
            gateway.pass_fds, gateway.stage = [descriptor], 0
            start_gateway = partial(supervisor.start, gateway, partial(_responds, http, "/livez"))
            lines = start(
                Started(supervisor, redis_url, self.environment, start_gateway, http, on_exit)
            )

            private_url = None if self.redis_url else redis_url
            print(_ready_message(url, lines, private_url, self.sharing, needs_key), flush=True)
            supervisor.keep_running()

    def _start_redis(self, supervisor: Supervisor) -> str:
        path = supervisor.folder / "redis.sock"
        if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
            raise SetupError(f"{path} is too long for a socket: set TMPDIR to a shorter folder")
        url, command = f"unix://{quote(str(path))}", private_redis_command(path)
        if self.sharing:
            url = url.replace("://", f"://:{self.sharing.password}@", 1)
            command += self.sharing.redis_options
        redis = Child("Redis", command, self.environment, stage=2)
        try:
            supervisor.start(redis, partial(_is_reachable, url))
        except SetupError as error:
            raise SetupError(f"{error}: {last_log_line(path) or 'it logged nothing'}") from None
        return url


def start_workers(workers: list[dict[str, str]], started: Started) -> str:
    """Starts the gateway, and then workers with these variables of their own. They start one at a
    time, so that none times its passes while another computes."""
    started.start_gateway()
    for number, variables in enumerate(workers, 1):
        worker = _child(f"worker {number}", started.environment | variables, "worker")
        is_serving = partial(_is_serving, worker, started.redis_url, started.http)
        started.supervisor.start(worker, is_serving)
    return ""


def _child(name: str, environment: dict[str, str], *arguments: str) -> Child:
    return Child(name, [sys.executable, "-P", "-m", "paceline", *arguments], environment)


def _is_serving(worker: Child, redis_url: str, http: httpx2.Client) -> bool:
    """Whether the worker is ready. Redis is asked, since the gateway may require a key."""
    with suppress(SetupError):
        if any(is_name_of(name, worker.process.pid) for _, name in from_redis(redis_url).workers):
            return _responds(http, "/health")
    return False


def _responds(http: httpx2.Client, path: str) -> bool:
    with suppress(httpx2.HTTPError):
        return http.get(path).is_success
    return False


def _is_reachable(redis_url: str) -> bool:
    with suppress(SetupError):
        connect(redis_url).close()
        return True
    return False


def _ready_message(
    url: str, lines: str, private_redis_url: str | None, sharing: Sharing | None, needs_key: bool
) -> str:
    key = " -H 'Authorization: Bearer KEY'" if needs_key else ""
    body = json.dumps({"stream": True, "messages": [{"role": "user", "content": "Hello!"}]})
    queue = f"To see the queue:  rq info --url {private_redis_url}\n" if private_redis_url else ""
    joining = f"To draft on another machine:\n\n  {sharing.drafter_line}\n\n" if sharing else ""
    return (
        f"\nPaceline is ready at {url}\n\n{lines}Open that in a browser to chat, or:\n\n"
        f"  curl -N {url}/v1/chat/completions{key} -H 'Content-Type: application/json' "
        f"-d '{body}'\n\n"
        f"{joining}{queue}Ctrl-C stops it."
    )
