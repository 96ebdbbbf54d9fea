"""The memory that a process can still have under cgroup v1."""

import pytest

from common.host import memory


@pytest.mark.parametrize(
    ("folder", "limit", "is_limited"),
    [
        ("memory/docker/abc", 1000, True),
        ("memory", 1000, True),  # a container sees its own group as the top
        ("memory/docker/abc", 2**63 - 4096, False),
        ("memory/other", 1000, False),
    ],
)
def test_a_cgroup_v1_limit_bounds_the_free_memory(tmp_path, monkeypatch, folder, limit, is_limited):
    group = tmp_path / folder
    group.mkdir(parents=True)
    (group / "memory.limit_in_bytes").write_text(f"{limit}\n")
    (group / "memory.usage_in_bytes").write_text("700\n")
    (group / "memory.stat").write_text(
        "active_file 1\ninactive_file 2\ntotal_active_file 10\ntotal_inactive_file 20\n"
    )
    (tmp_path / "own").write_text("5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUP", tmp_path / "own")
    available = memory.available_bytes()
    assert available == 330 if is_limited else 330 < available < 2**62
