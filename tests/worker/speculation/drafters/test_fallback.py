"""With a fixed length, lookup drafts for just the requests that the draft model cannot."""

import pytest

from tests.support.processes import metric_total
from tests.support.scripted import Rig, job, perfect, sure_of


def cycle(context):
    return sure_of(context[-4])


@pytest.mark.parametrize(
    ("repeats", "drafters"),
    [(2, {"draft_model"}), (30, {"draft_model", "lookup"}), (80, {"lookup"})],
)
def test_lookup_takes_over_once_a_request_outgrows_the_draft_pool(repeats, drafters):
    rig = Rig(cycle, perfect(cycle), draft_cells=256, speculate=8)
    result = rig.run(job(prompt=b"abcd" * repeats, max_tokens=200))
    page = rig.engine.metrics.text()
    used = {
        name
        for name in ("draft_model", "lookup")
        if metric_total(page, "spec_decode_num_accepted_tokens_total", drafter=name)
    }
    assert (result.text, used) == ("abcd" * 50, drafters)
    assert result.steps < 30
