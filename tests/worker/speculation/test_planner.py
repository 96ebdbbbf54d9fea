"""`auto` against plain and fixed-length decoding, in the fake clock's time."""

import pytest

from tests.support.scripted import (
    Rig,
    always_wrong,
    babble,
    cpu_cost,
    flat_cost,
    job,
    perfect,
    right_sometimes,
)


def seconds(draft=None, *, clients=1, rounds=4, prompt=40, max_tokens=128, **options):
    rig = Rig(draft=draft, **options)
    for turn in range(rounds):
        rig.run(
            *(job(f"{turn}-{n}", [turn, n] * (prompt // 2), max_tokens) for n in range(clients))
        )
    return rig.clock.now


@pytest.mark.parametrize("clients", [1, 4])
def test_a_useless_draft_costs_next_to_nothing(clients):
    def first_and_later(draft, **options):
        first, all_nine = (seconds(draft, clients=clients, rounds=n, **options) for n in (1, 9))
        return first, all_nine - first

    auto, plain = first_and_later(always_wrong, speculate="auto"), first_and_later(None)
    assert auto[0] < 1.12 * plain[0]  # finding out
    assert auto[1] < 1.02 * plain[1]


@pytest.mark.parametrize("cost", [cpu_cost, flat_cost])
@pytest.mark.parametrize("clients", [1, 4])
@pytest.mark.parametrize("share", [0.4, 0.75, 0.95])
def test_auto_is_close_to_the_best_fixed_length_or_to_none(share, clients, cost):
    draft, setting = right_sometimes(babble, share), {"clients": clients, "cost": cost}
    fixed = [seconds(draft, speculate=length, **setting) for length in (1, 3, 7, 15)]
    assert seconds(draft, speculate="auto", **setting) < 1.07 * min(*fixed, seconds(**setting))


def test_a_pass_ends_at_the_top_of_a_step_in_the_cost_curve():
    rig = Rig(draft=perfect(babble), speculate="auto")
    rig.run(job(max_tokens=200))
    assert {len(span.tokens) % 4 for (span,) in rig.target.passes[1:-1]} == {0}


def test_the_draft_reads_no_prompt_that_the_reply_cannot_repay():
    rig = Rig(draft=perfect(babble), speculate="auto")
    rig.run(job(prompt=b"x" * 2000, max_tokens=16))
    assert rig.draft.passes == []


def test_drafting_comes_back_when_it_pays_again():
    rig = Rig(draft=always_wrong, speculate="auto")
    for number in range(3):
        rig.run(job(f"bad{number}", [number], 200))
    rig.draft.script = perfect(babble)
    last = [rig.run(job(f"good{number}", [number], 128)) for number in range(3)][-1]
    assert last.ending.timings.accepted > 90


def test_rows_go_to_the_slot_whose_drafts_are_right():
    def draft(context):
        return (perfect(babble) if context[0] == ord("g") else always_wrong)(context)

    rig = Rig(draft=draft, speculate="auto")
    good = rig.run(job("good", b"g", 400), job("bad", b"b", 60))
    assert good.ending.timings.accepted > 300
    assert rig.results["bad"].ending.timings.proposed < good.ending.timings.proposed / 4
