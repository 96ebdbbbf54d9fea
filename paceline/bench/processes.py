"""Starts and stops the servers that a benchmark measures."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx2

# -P keeps a `worker` or `common` in the current folder from being imported.
PACELINE = [sys.executable, "-P", "-m", "paceline"]

_SHOWN_LINES = 40


class ServerFailed(SystemExit):
    """Ends a benchmark with a message, unless it can go on without that server."""


class Server(NamedTuple):
    url: str
    pid: int


@contextmanager
def running(
    command: Sequence[str], is_ready: Callable[[int], bool] = lambda pid: True
) -> Iterator[subprocess.Popen[bytes]]:
    """If anything fails meanwhile, it shows the end of the program's output."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not is_ready(process.pid):
                if process.poll() is not None:
                    raise ServerFailed(f"`{' '.join(command)}` ended before it was ready")
                time.sleep(0.1)
            yield process
        except (Exception, ServerFailed):
            log.seek(0)
            sys.stderr.writelines(log.readlines()[-_SHOWN_LINES:])
            raise
        finally:
            process.terminate()


@contextmanager
def serving(command: Sequence[str], probe: str = "/health") -> Iterator[Server]:
    """Runs a server on a free port, given as `--port`, and waits until `probe` answers."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def answers(pid: int) -> bool:
        with suppress(httpx2.HTTPError):
            return httpx2.get(url + probe, trust_env=False).is_success
        return False

    with running([*command, "--port", str(port)], answers) as process:
        yield Server(url, process.pid)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
