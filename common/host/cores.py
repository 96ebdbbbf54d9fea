"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from common.host.memory import own_groups

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP_V1 = Path("/sys/fs/cgroup/cpu")


def usable_cores() -> int:
    """Counts physical cores, since llama.cpp gains nothing from hyper-threads. A CPU quota caps
    the count, because one throttled thread would hold up all the others."""
    return max(min([_allowed_cores(), *map(math.floor, _quotas())]), 1)


def _allowed_cores() -> int:
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return physical
    allowed = os.sched_getaffinity(0)
    with suppress(OSError):
        return len({(_CPUS / f"cpu{n}/topology/thread_siblings_list").read_text() for n in allowed})
    return min(len(allowed), physical)


def _quotas() -> Iterator[float]:
    """Yields the cgroup CPU quotas of a container or service, in cores."""
    limits = [[group / "cpu.max"] for group in own_groups()]
    limits.append([_CGROUP_V1 / "cpu.cfs_quota_us", _CGROUP_V1 / "cpu.cfs_period_us"])
    for files in limits:
        with suppress(OSError, ValueError):  # a group with no limit says "max", or -1
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                yield quota / period
