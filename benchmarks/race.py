"""Starts servers, compares them with `paceline bench`, and stops them.

python -m benchmarks.race 'off=paceline up --speculate off' 'auto=paceline up' -- --requests 16

Each command gets `--port`, and must answer on /health. They start one at a time, so that none
measures itself while another loads.
"""

import argparse
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import httpx2


@contextmanager
def serving(command: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, words = f"http://127.0.0.1:{port}", [*shlex.split(command), "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_healthy(url):
                if server.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{log.read()}`{command}` ended before it was ready")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def _is_healthy(url: str) -> bool:
    with suppress(httpx2.HTTPError):
        return httpx2.get(f"{url}/health").is_success
    return False


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND")
    split = [*sys.argv, "--"].index("--")
    servers = [server.partition("=") for server in parser.parse_args(sys.argv[1:split]).servers]
    if not all(command for _, _, command in servers):
        parser.error("each server needs a name and a command")
    with ExitStack() as stack:
        urls = [f"{name}={stack.enter_context(serving(command))}" for name, _, command in servers]
        bench = [sys.executable, "-m", "paceline", "bench", *urls, *sys.argv[split + 1 :]]
        sys.exit(subprocess.run(bench).returncode)


if __name__ == "__main__":
    main()
