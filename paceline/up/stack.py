"""Starts Redis, the gateway and the workers in order, and waits until each is ready."""

import json
import os
import socket
import sys
from functools import partial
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


class Stack:
    def __init__(
        self,
        listener: socket.socket,
        redis_url: str | None,
        sharing: Sharing | None,
        variables: dict[str, str],
        drain_seconds: float,
    ) -> None:
        self._listener = listener
        self._url = url_of(listener)
        self._redis_url = redis_url
        self._sharing = sharing
        self._drain_seconds = drain_seconds
        # Settings travel as variables, which keeps a Redis password out of the process list.
        self._environment = os.environ | variables
        self._http = httpx2.Client(base_url=self._url, timeout=1, trust_env=False)

    def run(self, workers: list[dict[str, str]], *, needs_key: bool) -> None:
        """Runs until a signal arrives. `workers` has each worker's own environment variables."""
        with Supervisor(self._drain_seconds) as supervisor:
            redis_url = self._redis_url or self._start_redis(supervisor)
            self._environment |= {"PACELINE_REDIS_URL": redis_url, "PACELINE_REDIS_PASSWORD": ""}

            descriptor = self._listener.fileno()
            gateway = self._child("the gateway", "gateway", "--listen-fd", str(descriptor))
            # It stops first, since it needs the workers until its streams have ended.
            gateway.pass_fds, gateway.stage = [descriptor], 0
            supervisor.start(gateway, partial(self._responds, "/livez"))
            # Workers start one at a time, so that none times its passes while another computes.
            for number, variables in enumerate(workers, 1):
                worker = self._child(f"worker {number}", "worker")
                worker.environment = worker.environment | variables
                supervisor.start(worker, partial(self._is_serving, worker, redis_url))

            private_url = None if self._redis_url else redis_url
            print(_ready_message(self._url, private_url, self._sharing, needs_key), flush=True)
            supervisor.keep_running()

    def _start_redis(self, supervisor: Supervisor) -> str:
        path = supervisor.folder / "redis.sock"
        if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
            raise SetupError(f"{path} is too long for a socket: set TMPDIR to a shorter folder")
        url, command = f"unix://{quote(str(path))}", private_redis_command(path)
        if self._sharing:
            url = url.replace("://", f"://:{self._sharing.password}@", 1)
            command += self._sharing.redis_options
        redis = Child("Redis", command, self._environment, stage=2)
        try:
            supervisor.start(redis, partial(_is_reachable, url))
        except SetupError as error:
            raise SetupError(f"{error}: {last_log_line(path) or 'it logged nothing'}") from None
        return url

    def _child(self, name: str, *arguments: str) -> Child:
        return Child(name, [sys.executable, "-P", "-m", "paceline", *arguments], self._environment)

    def _is_serving(self, worker: Child, redis_url: str) -> bool:
        """Whether the worker is ready. Redis is asked, since the gateway may require a key."""
        try:
            workers = from_redis(redis_url).workers
        except SetupError:
            return False
        is_listed = any(is_name_of(name, worker.process.pid) for _, name in workers)
        return is_listed and self._responds("/health")

    def _responds(self, path: str) -> bool:
        try:
            return self._http.get(path).is_success
        except httpx2.HTTPError:
            return False


def _is_reachable(redis_url: str) -> bool:
    try:
        connect(redis_url).close()
    except SetupError:
        return False
    return True


def _ready_message(
    url: str, private_redis_url: str | None, sharing: Sharing | None, needs_key: bool
) -> str:
    key = " -H 'Authorization: Bearer KEY'" if needs_key else ""
    body = json.dumps({"stream": True, "messages": [{"role": "user", "content": "Hello!"}]})
    queue = f"To see the queue:  rq info --url {private_redis_url}\n" if private_redis_url else ""
    joining = f"To draft on another machine:\n\n  {sharing.drafter_line}\n\n" if sharing else ""
    return (
        f"\nPaceline is ready at {url}\n\nOpen that in a browser to chat, or:\n\n"
        f"  curl -N {url}/v1/chat/completions{key} -H 'Content-Type: application/json' "
        f"-d '{body}'\n\n"
        f"{joining}{queue}Ctrl-C stops it."
    )
