"""Workers that fail: the notes that they leave, and where their requests go."""

from common.broker.scripts import KEYS
from common.broker.worker_side import record_fault
from common.protocol.messages import WorkerFault


def test_the_fleet_shows_the_latest_faults_until_they_expire(fleet):
    faults = [WorkerFault(f"w{number}", "model", "damaged") for number in range(70)]
    for fault in faults:
        record_fault(fleet.redis, fault)
    assert fleet.run(fleet.gateway.fleet()).faults == faults[-64:]
    assert 0 < fleet.redis.ttl(KEYS["faults"]) <= 300
