"""Starts servers, compares them with `paceline bench`, and stops them.

python -m benchmarks.race 'off=paceline up --speculate off' 'auto=paceline up' -- --requests 16

Each command gets `--port`, and must answer on /health.
"""

import subprocess
import sys

from benchmarks.servers import parser_with_servers, serving_all


def main() -> None:
    split = [*sys.argv, "--"].index("--")
    options = parser_with_servers(__doc__).parse_args(sys.argv[1:split])
    with serving_all(options.servers) as servers:
        urls = [f"{name}={server.url}" for name, server in servers.items()]
        bench = [sys.executable, "-m", "paceline", "bench", *urls, *sys.argv[split + 1 :]]
        sys.exit(subprocess.run(bench).returncode)


if __name__ == "__main__":
    main()
