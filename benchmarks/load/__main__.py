"""Runs the named cases of the load benchmark, or all of them."""

import argparse
import resource

import uvloop

from benchmarks.load import cases
from paceline.models.pull import pull
from paceline.models.reference import parse_reference
from paceline.settings.shared import CacheSettings
from paceline.settings.worker import DEFAULT_DRAFT

_CASES = {
    "first-token": cases.first_token,
    "streams": cases.streams,
    "scaling": cases.scaling,
    "memory": cases.memory,
    "stalled-readers": cases.stalled_readers,
    "redis-cost": cases.redis_cost,
    "redis-capacity": cases.redis_capacity,
}
_FILES = 4096


def main() -> None:
    parser = argparse.ArgumentParser(description="Load a gateway and Redis with paced workers.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(_CASES))
    names = parser.parse_args().cases or list(_CASES)
    if unknown := set(names) - set(_CASES):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(_CASES)}")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, _FILES), hard))
    gguf = pull(parse_reference(DEFAULT_DRAFT), CacheSettings(cache_dir=None).cache)
    for name in names:
        print(f"== {name}", flush=True)
        uvloop.run(_CASES[name](gguf))


if __name__ == "__main__":
    main()
