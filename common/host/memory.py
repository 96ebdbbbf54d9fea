"""How much memory this process can still have: the host's, or less under a container's limit."""

from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS, _OWN_GROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_bytes() -> int:
    spare = [psutil.virtual_memory().available]
    for group in own_groups():
        with suppress(OSError, ValueError, KeyError):  # a group with no limit says "max"
            spare.append(_spare_in(group))
    return max(min(spare), 0)


def own_groups() -> list[Path]:
    """The folders of this process's control group, and of those above it."""
    with suppress(OSError):
        group = Path(_OWN_GROUP.read_text().rpartition("::/")[2].strip())
        return [_GROUPS / each for each in (group, *group.parents)]
    return []


def _spare_in(group: Path) -> int:
    """Bytes left under a cgroup's limit. The page cache counts, since the kernel reclaims it."""
    limit = int((group / "memory.max").read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    files = int(counts["active_file"]) + int(counts["inactive_file"])
    return limit - int((group / "memory.current").read_text()) + files
