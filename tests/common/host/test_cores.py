"""The default number of threads."""

import os
import subprocess
import sys

import pytest

from common.host import cores


def test_threads_follow_the_affinity():
    core = min(os.sched_getaffinity(0))
    code = "from common.host.cores import usable_cores; print(usable_cores())"
    pinned = subprocess.check_output(
        [sys.executable, "-c", code], preexec_fn=lambda: os.sched_setaffinity(0, [core])
    )
    assert pinned == b"1\n"


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"own/cpu.max": "max 100000"}, 16),
        ({"own/cpu.max": "250000 100000"}, 2),
        ({"own/cpu.max": "20000 100000"}, 1),
        ({"own/cpu.max": "800000 100000", "cpu.max": "300000 100000"}, 3),
        ({"cpu.cfs_quota_us": "400000", "cpu.cfs_period_us": "100000"}, 4),
        ({"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_stay_within_a_containers_quota(tmp_path, monkeypatch, files, count):
    (tmp_path / "own").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "own_groups", lambda: [tmp_path / "own", tmp_path])
    monkeypatch.setattr(cores, "_CGROUP_V1", tmp_path)
    monkeypatch.setattr(cores, "_allowed_cores", lambda: 16)
    assert cores.usable_cores() == count
