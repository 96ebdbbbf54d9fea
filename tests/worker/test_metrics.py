"""A worker's figures, exactly, on a fake clock."""

import pytest

from tests.support.processes import metric_total
from tests.support.scripted import Rig, always_wrong, babble, job, perfect


def total(rig, name):
    return metric_total(rig.engine.metrics.text(), name)


@pytest.mark.parametrize("clients", [1, 3])
@pytest.mark.parametrize("draft", [None, perfect(babble), always_wrong])
def test_the_estimated_speed_up_is_the_true_one(draft, clients):
    jobs = [job(name, name.encode(), max_tokens=201) for name in "abc"[:clients]]
    plain, drafted = Rig(), Rig(draft=draft)
    for rig in (plain, drafted):
        rig.run(*jobs)
    estimate = total(drafted, "plain_decode_seconds_total") / total(drafted, "decode_seconds_total")
    assert estimate == pytest.approx(plain.clock.now / drafted.clock.now, rel=0.02)


def test_slots_report_what_they_do():
    rig = Rig(cells=600)
    rig.admit(job("a", b"a"), job("b", b"b" * 400), job("c", b"c" * 400))
    rig.step()
    assert [slot.state for slot in rig.engine.report()] == ["decode", "prompt", "paused", "idle"]
