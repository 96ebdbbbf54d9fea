"""How workers share a machine."""

import pytest

from paceline.up.worker_shares import as_variables, shares
from tests.support.settings import settings
from worker.backend.llama import devices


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
