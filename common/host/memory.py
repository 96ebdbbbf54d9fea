"""How much memory this process can still have: the host's, or less under a container's limit."""

from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS, _OWN_GROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, which is "" in cgroup v2: the files of the limit and the use, and the prefix of the
# counts that include the groups below.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_bytes() -> int:
    spare = [psutil.virtual_memory().available]
    for controller, names in _MEMORY_FILES.items():
        for group in own_groups(controller):
            with suppress(OSError, ValueError, KeyError):  # a group with no limit may say "max"
                spare.append(_spare_in(group, *names))
    return max(min(spare), 0)


def own_groups(controller: str = "") -> list[Path]:
    """The folders of this process's control group, and of those above it: in cgroup v2, or under a
    `controller` of v1. In a container, only the topmost may exist."""
    with suppress(OSError, ValueError):
        for line in _OWN_GROUP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                return [_GROUPS / controller / each for each in (group, *group.parents)]
    return []


def _spare_in(group: Path, limit_file: str, use_file: str, prefix: str) -> int:
    """Bytes left under a cgroup's limit. The page cache counts, since the kernel reclaims it."""
    limit = int((group / limit_file).read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    files = int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])
    return limit - int((group / use_file).read_text()) + files
