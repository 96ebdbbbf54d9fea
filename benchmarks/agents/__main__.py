"""Runs the named cases, or all of them, in namespaces of their own."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.agents.cases import CASES
from benchmarks.agents.run import run

# Whatever an agent leaves running ends with the namespace of processes.
_UNSHARE = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


def main() -> None:
    parser = argparse.ArgumentParser(description="Run real coding agents against a gateway.")
    parser.add_argument("folder", type=Path, help="where npm installed the agents")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep each case's logs")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        if os.getppid() == 0:
            raise SystemExit("a new network namespace has more than loopback here")
        os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, "-m", __package__, *sys.argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    modules, has_failed = options.folder.resolve() / "node_modules", False
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases or CASES:
            outcome = run(CASES[name], modules, Path(options.keep or scratch).resolve() / name)
            verdict = "; ".join(outcome.problems) or "passed"
            print(f"{name}: {verdict}\n    {outcome.figures}", flush=True)
            has_failed |= bool(outcome.problems)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
