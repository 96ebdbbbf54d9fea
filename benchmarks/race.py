"""Starts servers, compares them with `paceline bench`, and stops them.

python -m benchmarks.race 'off=paceline up --speculate off' 'auto=paceline up' -- --requests 16

Each command gets `--port`, and must answer on /health. They start one at a time, so that none
measures itself while another loads.
"""

import argparse
import shlex
import subprocess
import sys
from contextlib import ExitStack

from paceline.bench.processes import serving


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
        urls = [
            f"{name}={stack.enter_context(serving(shlex.split(command))).url}"
            for name, _, command in servers
        ]
        bench = [sys.executable, "-m", "paceline", "bench", *urls, *sys.argv[split + 1 :]]
        sys.exit(subprocess.run(bench).returncode)


if __name__ == "__main__":
    main()
