"""The default number of threads, and how workers share a machine."""

import os
import subprocess
import sys

import pytest

from common.host import cores
from paceline.up.worker_shares import as_variables, shares
from tests.support.settings import settings
from worker.backend.llama import devices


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
    monkeypatch.setattr(cores, "_OLD_GROUP", tmp_path)
    monkeypatch.setattr(cores, "_allowed_cores", lambda: 16)
    assert cores.usable_cores() == count


@pytest.mark.parametrize(
    ("line", "workers", "expected"),
    [
        ("", 1, ["8"]),
        ("", 2, ["4 G0,G1", "4 G2,G3"]),
        ("", 3, ["3 G0", "3 G1", "2 G2,G3"]),
        ("-t 5 -dev g3,G1", 3, ["5 G3", "5 G1", "5 G3"]),
        ("-ts 1,1,1,1", 2, ["4", "4"]),
        ("-dev none", 9, ["1"] * 9),
    ],
)
def test_workers_divide_the_cores_and_gpus(monkeypatch, line, workers, expected):
    monkeypatch.setattr("paceline.up.worker_shares.usable_cores", lambda: 8)
    monkeypatch.setattr(devices, "gpus", lambda: {f"G{n}": n for n in range(4)})
    given = [" ".join(as_variables(each).values()) for each in shares(settings(line), workers)]
    assert given == expected
