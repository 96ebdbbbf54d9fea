"""How much of a prompt a step prefills."""

from itertools import count

import pytest

from tests.support.scripted import Rig, always_wrong, flat_cost, job
from tests.support.simulated_gpu import NO_EFFECTS, SLICES, GpuRig, host_experts_cost


def chunks(rig):
    return [sum(len(span.tokens) for span in spans) for spans in rig.target.passes]


def test_a_lone_prompt_is_prefilled_in_equal_chunks_of_64_tokens_or_more():
    rig = Rig()
    rig.run(job(prompt=b"x" * 150, max_tokens=1))
    assert chunks(rig) == [75, 75]


def test_a_slow_model_keeps_its_steps_short_instead():
    rig = Rig(cost=lambda size: 0.1 + 0.1 * size)
    rig.run(job(prompt=b"x" * 150, max_tokens=1))
    assert max(chunks(rig)) <= 16


def test_a_large_fixed_cost_is_spread_over_whole_batches():
    rig = GpuRig(cost=host_experts_cost, max_batch_size=512)
    rig.run(job(prompt=b"x" * 1500, max_tokens=1))
    assert chunks(rig) == [500, 500, 500]


@pytest.mark.parametrize(("prompt", "passes"), [(1000, 2), (40, 4)])
def test_beside_a_reply_only_a_long_prompt_is_worth_that_fixed_cost(prompt, passes):
    rig = GpuRig(cost=host_experts_cost, max_batch_size=512)
    rig.admit(job("reply", max_tokens=20))
    rig.step()
    rig.admit(job("late", b"x" * prompt, 1))
    rig.run()
    assert sum(size > 1 for size in chunks(rig)) == passes


def test_where_unequal_spans_are_costly_a_prompt_and_the_replies_take_turns():
    def spans_beside_a_prompt(effects):
        rig = GpuRig(effects)
        rig.admit(*(job(str(number), [number] * 200) for number in range(3)))
        while not rig.results["2"].ids:
            rig.step()
        rig.target.passes.clear()
        rig.admit(job("late", b"x" * 150))
        rig.step(6)
        assert rig.results["late"].ids
        return [len(spans) for spans in rig.target.passes]

    assert spans_beside_a_prompt(SLICES) == [3, 1, 3, 1, 3, 1]
    assert spans_beside_a_prompt(NO_EFFECTS) == [4] * 6


def test_long_fixed_drafts_do_not_hold_up_a_waiting_prompt():
    def steps_to_first_token(**options):
        rig = Rig(cost=flat_cost, slots=9, **options)
        rig.admit(*(job(str(number), [number], 400) for number in range(8)))
        rig.step(2)
        rig.admit(job("late", b"x" * 400))
        return next(steps for steps in count(1) if rig.step() or rig.results["late"].ids)

    assert steps_to_first_token(draft=always_wrong, speculate=16) == steps_to_first_token()


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    rig = Rig()
    rig.admit(job("long", b"x" * 2000))
    rig.step(2)
    rig.admit(job("short", b"y" * 20))
    rig.step()
    assert rig.results["short"].ids


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    rig = Rig()
    rig.admit(job("long", b"x" * 500, 1))
    for number in range(40):
        if sum(slot.state == "idle" for slot in rig.engine.report()):
            rig.admit(job(str(number), [number] * 64, 1))
        rig.step()
    assert rig.results["long"].ending
