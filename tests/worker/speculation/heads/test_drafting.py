"""What a head drafts, what that costs, and when the head stops."""

import numpy as np
import pytest
from msgspec.structs import replace

from common.errors import SetupError
from tests.support.scripted import (
    SIZE,
    Rig,
    ScriptedModel,
    always_wrong,
    babble,
    flat_cost,
    job,
    right_sometimes,
)
from tests.support.scripted_head import (
    KINDS,
    HeadRig,
    ScriptedBlockHead,
    ScriptedChainHead,
    head_cost,
)
from tests.support.simulated_gpu import REPLAYS, SLICES, GpuModel, GpuRig
from worker.speculation.heads.headed_model import HeadedModel


def jobs(count, tokens, prompt=20):
    return [job(str(n), [n, *range(100, 100 + prompt)], tokens) for n in range(count)]


def seconds(rig, requests, at_once=1):
    for first in range(0, len(requests), at_once):
        rig.run(*requests[first : first + at_once])
    return rig.clock.now


def metric(rig, name):
    (line,) = (
        x for x in rig.engine.metrics.text().splitlines() if x.startswith(f"paceline_{name} ")
    )
    return float(line.split()[-1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_that_has_the_targets_logits_picks_its_tokens_at_any_temperature(kind):
    request = job(temperature=1.5, seed=7, top_k=10)
    result = HeadRig(kind).run(request)
    assert result.ids == Rig().run(request).ids
    assert result.ending.timings.accepted == result.ending.timings.proposed == 29


@pytest.mark.parametrize(("kind", "sizes"), [("chain", [16, 4, 4]), ("block", [16, 4])])
def test_each_pass_of_a_head_serves_all_slots(kind, sizes):
    """A chain's first pass also has the tokens that the last step accepted, and no rejected one."""
    rig = HeadRig(kind)
    rig.admit(*jobs(4, 99, prompt=2))
    rig.step(4)
    rig.head.passes.clear()
    rig.step()
    assert [sum(len(span.tokens) for span in spans) for spans in rig.head.passes] == sizes


def test_rejected_tokens_cost_a_head_no_upkeep():
    rig = HeadRig("chain", always_wrong)
    rig.run(job(max_tokens=30))
    followed = [len(span.tokens) for (span,) in rig.head.passes if not span.depth]
    assert sum(followed) == 29  # all but the last two tokens


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_goes_on_after_tokens_that_a_grammar_forces(kind):
    request = replace(job(), grammar='start: (/[a-z]{2}/ "=>")+', shows_tags=True)
    rig = HeadRig(kind, speculate=6)
    result = rig.run(request)
    assert result.ids == Rig().run(request).ids
    assert result.ending.timings.accepted == result.ending.timings.proposed > 30


@pytest.mark.parametrize(("confidence", "drafts"), [(0.3, False), (0.7, True), (np.nan, False)])
def test_a_heads_own_confidence_replaces_that_of_its_logits(confidence, drafts):
    rig = HeadRig("block", min_confidence=0.5)
    rig.head.confidence = confidence
    assert bool(rig.run(job()).ending.timings.proposed) == drafts


def test_origins_and_metrics_name_the_head():
    rig = HeadRig("block")
    rig.engine.admit(replace(job(max_tokens=5), token_origins=True))
    rig.engine.step()
    rig.engine.step()
    origins = [each for _, event in rig.engine.take_events()[:2] for each in event.origins]
    assert [each.exact_origin for each in origins] == [None, "dspark", "dspark", "dspark", None]
    assert metric(rig, 'spec_decode_num_accepted_tokens_total{drafter="dspark"}') == 3
    assert metric(rig, "spec_decode_head_seconds_total") > 0


def test_a_head_whose_logits_are_not_numbers_is_refused_and_leaves_no_trace():
    target = ScriptedModel(babble)
    head = ScriptedChainHead(target, lambda context: np.full(SIZE, np.nan), head_cost, 4)
    with pytest.raises(SetupError, match="not numbers"):
        HeadedModel(target, head, target.clock, 4)
    assert (head.is_tapped, target.used_cells) == (False, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_in_any_pass_of_a_head_ends_its_drafts_but_no_request(kind, caplog):
    requests, plain = [*jobs(2, 20, prompt=40), job("late", max_tokens=5)], Rig()
    plain.run(*requests)
    for passes in range(6):
        rig = HeadRig(kind, speculate="auto" if passes % 2 else 3)

        def cost(size, outputs, head=rig.head, passes=passes):
            if len(head.passes) > passes:
                raise RuntimeError("llama_decode returned -2")
            return head_cost(size, outputs) / 10

        rig.head.cost = cost
        caplog.clear()
        seconds(rig, requests, at_once=2)
        assert all(rig.results[each.id].ids == plain.results[each.id].ids for each in requests)
        assert (len(rig.head.passes), rig.head.is_tapped) == (passes + 1, False)
        assert caplog.text.count("drafts no more: llama_decode returned -2") == 1
        assert metric(rig, "spec_decode_head_active") == 0


def costly(size, outputs):
    return 0.008 + 0.004 * size + 0.004 * outputs


@pytest.mark.slow
@pytest.mark.parametrize("clients", [1, 4])
@pytest.mark.parametrize("kind", ["chain", "block"])
def test_a_useless_head_is_switched_off_and_costs_little(kind, clients):
    rig = HeadRig(kind, always_wrong, cost=costly, speculate="auto")
    requests, states = jobs(5 * clients, 120), []
    rig.target.during_pass = lambda: states.append(rig.head.is_tapped)
    assert seconds(rig, requests, clients) < 1.04 * seconds(Rig(), requests, clients)
    assert len(rig.head.passes) < 0.2 * len(rig.target.passes)
    assert np.mean(states) < 0.5
    assert metric(rig, "spec_decode_head_active") == states[-1]


@pytest.mark.slow
def test_slow_switches_make_a_useless_heads_trials_rarer():
    def switches(slow_passes):
        target = ScriptedModel(babble, cost=flat_cost)
        rig = HeadRig("chain", always_wrong, target=target, cost=costly, speculate="auto")
        states = [True]

        def during_pass():
            if rig.head.is_tapped != states[-1]:
                states.append(rig.head.is_tapped)
                rig.clock.now += slow_passes * target.curve.seconds(1)

        target.during_pass = during_pass
        seconds(rig, jobs(25, 120))
        return len(states) - 1

    assert switches(20) < switches(0) - 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chain", "block"])
def test_a_head_that_has_become_useful_is_found_again_in_mid_reply(kind):
    target = ScriptedModel(lambda context: babble(context[-9:]), cost=flat_cost)
    rig = HeadRig(kind, always_wrong, target=target, cost=costly, speculate="auto")
    rig.admit(job(max_tokens=3000))
    for is_on in (False, True):
        assert any(rig.step() or rig.follower.is_on == is_on for _ in range(1200))
        rig.head.script = target.script
    rig.step(40)
    assert len(rig.results["a"].ids) > rig.results["a"].steps + 150


def test_a_good_head_stays_on_through_a_long_prompt():
    target = ScriptedModel(babble, cost=flat_cost)
    rig = HeadRig("chain", target=target, cost=costly, speculate="auto")
    result = rig.run(job(prompt=[*range(250), *range(250, 0, -1)] * 2, max_tokens=150))
    assert result.steps < 50
    assert rig.follower.is_on


def test_a_good_head_stops_where_replies_are_too_short_to_repay_their_prompts():
    rig = HeadRig("chain", cost=costly, speculate="auto")
    requests = jobs(30, 1, prompt=150)
    assert seconds(rig, requests) < 1.04 * seconds(Rig(), requests)


@pytest.mark.parametrize("effects", [REPLAYS, SLICES], ids=["replays", "slices"])
@pytest.mark.parametrize("kind", ["chain", "block"])
def test_a_head_pays_under_the_planner_for_gpus(kind, effects):
    def cost(size, outputs):
        return 0.0005 + 0.00001 * size

    target = GpuModel(babble, effects, max_batch_size=64)
    rig = HeadRig(kind, right_sometimes(babble, 0.8), target=target, cost=cost, speculate="auto")
    plain = GpuRig(effects)
    assert seconds(rig, jobs(3, 150), 3) < 0.7 * seconds(plain, jobs(3, 150), 3)
    assert rig.results["1"].ids == plain.results["1"].ids
    lengths = [{len(span.tokens) for span in spans} for spans in rig.target.passes]
    assert effects is REPLAYS or np.mean([len(each) == 1 for each in lengths]) > 0.7


class WholeBlocksHead(ScriptedBlockHead):
    """Like LiLiCorr, it runs whole blocks whatever their length. Two fit in a pass."""

    def rows(self, length):
        return self.max_batch_size // 2

    def draft(self, anchors, length):
        for start in range(0, len(anchors), 2):
            rows = len(some := anchors[start : start + 2]) * self.rows(length)
            self._count(some, rows, rows)
        return [self._block(anchor, length) for anchor in anchors]


def test_whole_blocks_are_priced_by_their_rows_over_several_passes(monkeypatch):
    monkeypatch.setitem(KINDS, "whole", WholeBlocksHead)
    rig = HeadRig("whole")
    rig.run(*jobs(4, 60))
    full = rig.head.max_batch_size
    assert rig.follower.costs.drafts.seconds(full) == pytest.approx(head_cost(full, full), rel=0.05)
