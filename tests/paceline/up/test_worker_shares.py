"""How workers share a machine."""

import pytest

from common.errors import SetupError
from paceline.up.worker_shares import shares, variables_of_share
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
        ("-dev none --rpc a:1,b:1,c:1", 2, ["4 a:1", "4 b:1,c:1"]),
        ("-ts 1,1 --rpc a:1,b:1,c:1,d:1", 2, ["4 a:1,b:1", "4 c:1,d:1"]),
        ("-dev RPC0,G1,G2 --rpc a:1,b:1", 2, ["4 RPC0,G1 a:1", "4 RPC0,G2 b:1"]),
    ],
)
def test_workers_divide_the_cores_and_gpus(monkeypatch, line, workers, expected):
    monkeypatch.setattr("paceline.up.worker_shares.usable_cores", lambda: 8)
    gpus = [devices.Gpu(f"G{n}", n, backend=1, is_integrated=False) for n in range(4)]
    monkeypatch.setattr(devices, "_local_gpus", lambda: gpus)
    given = [
        " ".join(variables_of_share(each).values()) for each in shares(settings(line), workers)
    ]
    assert given == expected


def test_workers_cannot_share_an_rpc_server():
    with pytest.raises(SetupError, match="--workers 3 needs at least 3 in --rpc, not 2"):
        shares(settings("--rpc a:1,b:1"), 3)
