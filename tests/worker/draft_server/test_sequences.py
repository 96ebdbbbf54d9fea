"""A drafter's branches on llama.cpp's own memory."""

import pytest

from tests.support.scripted import Rig, job
from tests.support.simulated_drafter import RemoteRig, draft_engine
from tests.worker.kv.conftest import open_model, write  # noqa: F401
from tests.worker.kv.real_models import check_logits


@pytest.mark.parametrize("kind", ["grouped-query", "sliding-window"])
def test_every_branch_gives_the_logits_of_its_whole_text(kind, write, open_model, monkeypatch):  # noqa: F811
    path = write(kind)
    model, reference = (open_model(path, cells=512, max_outputs=64) for _ in range(2))
    rig = RemoteRig()
    drafter = rig.add(lambda context: None)
    model.clock = drafter.clock
    decode = model.decode

    def timed_decode(spans):
        drafter.clock.now += 0.01
        return decode(spans)

    monkeypatch.setattr(model, "decode", timed_decode)
    drafter.engine = draft_engine(model, slots=2)
    # Random weights favour no token, so every branch is given a try.
    monkeypatch.setattr("worker.draft_server.tree._MIN_WORTH", 1e-9)
    monkeypatch.setattr("worker.draft_server.batch._OVERDUE_WORTH", 0.0)
    check_logits(monkeypatch, [model], reference)
    jobs = [job(name, prompt=name.encode() * 40, max_tokens=12) for name in "ab"]
    assert rig.run(*jobs).ids == Rig().run(jobs[0]).ids
    assert drafter.engine.drafted > 100
    rig.idle(1)
    assert drafter.engine.pool.free_cells == model.cells
