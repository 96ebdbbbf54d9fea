"""`auto` against plain and fixed-length decoding, in the fake clock's time."""

from itertools import pairwise

import numpy as np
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
    says,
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


@pytest.mark.slow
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


def test_a_batch_size_that_costs_more_than_a_larger_one_is_avoided():
    def cost(size):
        return 0.3 if size == 3 else 0.06 + 0.04 * size

    rig = Rig(draft=right_sometimes(babble, 0.7), speculate="auto", cost=cost, max_length=2)
    rig.run(job(max_tokens=200))
    assert draft_lengths(rig) == {0, 1}


def test_the_draft_prefills_no_prompt_that_the_reply_cannot_repay():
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


def test_verified_tokens_go_to_the_slot_whose_drafts_are_right():
    def draft(context):
        return (perfect(babble) if context[0] == ord("g") else always_wrong)(context)

    rig = Rig(draft=draft, speculate="auto")
    good = rig.run(job("good", b"g", 400), job("bad", b"b", 60))
    assert good.ending.timings.accepted > 300
    assert rig.results["bad"].ending.timings.proposed < good.ending.timings.proposed / 4


def draft_lengths(rig):
    return {span.outputs - 1 for spans in rig.target.passes for span in spans if span.outputs}


@pytest.mark.parametrize("speculate", ["auto", 6])
def test_a_draft_is_within_its_bounds_or_empty(speculate):
    def lengths(**bounds):
        rig = Rig(draft=right_sometimes(babble, 0.8), speculate=speculate, max_length=6, **bounds)
        rig.run(job("a", b"a", 200), job("b", b"b", 150))
        return draft_lengths(rig)

    assert lengths() & {1, 2, 3, 4}
    assert {0} < lengths(min_length=5) <= {0, 5, 6}


def test_a_shortest_draft_that_cannot_pay_leaves_plain_decoding():
    draft = right_sometimes(babble, 0.4)
    assert seconds(draft, speculate="auto", min_length=12) < 1.04 * seconds()


@pytest.mark.parametrize("speculate", ["auto", 6])
def test_a_token_below_the_min_confidence_is_not_verified(speculate):
    def right_but_unsure_at_every_third(context):
        return perfect(babble)(context) / (1 if len(context) % 3 else 6)

    def longest(**bounds):
        options = {"speculate": speculate, "cost": flat_cost} | bounds
        rig = Rig(draft=right_but_unsure_at_every_third, **options)
        rig.run(job(max_tokens=100))
        return max(draft_lengths(rig))

    assert longest(min_confidence=0.9) == 2 < longest()


@pytest.mark.parametrize(("period", "shortest"), [(1, 0), (3, 4)])
def test_a_right_draft_that_the_bounds_keep_forbidding_is_given_up(period, shortest):
    def draft(context):
        return perfect(babble)(context) / (1 if len(context) % period else 5)

    bounded = seconds(draft, speculate="auto", min_confidence=0.75, min_length=shortest)
    assert bounded < 1.04 * seconds()


def test_the_draft_stops_prefilling_prompts_when_replies_keep_ending_early():
    rig = Rig(says(b"Yes.", 600), draft=perfect(says(b"Yes.", 600)), speculate="auto")
    for number in range(12):
        rig.draft.passes.clear()
        rig.run(job(str(number), b"x" * 600, max_tokens=2000))
    assert rig.draft.passes == []


def test_where_a_new_shape_is_costly_the_planner_keeps_its_shape():
    def changes(reshaping):
        def cost(size):
            last = [len(span.tokens) for spans in rig.target.passes[-2:-1] for span in spans]
            return 0.1 + 0.012 * size - reshaping * (last == [size])

        rig = Rig(draft=unsure, speculate="auto", cost=lambda size: 0.1 + 0.012 * size)
        rig.target.cost = cost
        rig.run(job(max_tokens=1500))
        size = [len(span.tokens) for (span,) in rig.target.passes[-200:]]
        return sum(a != b for a, b in pairwise(size))

    def unsure(context):
        return babble(context) + 0.4 * np.clip(babble(context, salt=1), -9, 9)

    assert changes(reshaping=0.04) < changes(reshaping=0) / 3


def test_drafts_shorten_where_every_token_attends_to_the_whole_pool():
    def mean_size(dense_cells):
        draft = right_sometimes(babble, 0.8)
        rig = Rig(draft=draft, speculate="auto", cost=lambda size: 0.1 + 0.005 * size)
        rig.target.cost = lambda size: 0.1 + size * (0.005 + dense_cells * 1e-5)
        rig.target.memory.dense_cells = lambda: dense_cells
        rig.parts.target.pool.compact = lambda sequences: None  # so those cells stay in use
        rig.run(job(max_tokens=300))
        return np.mean([len(span.tokens) for (span,) in rig.target.passes[-40:]])

    assert mean_size(3000) < 0.7 * mean_size(0)


def test_drafts_shorten_where_a_long_context_makes_tokens_costly():
    def mean_size(seconds_a_cell):
        def cost(size):
            return 0.1 + 0.005 * size + size * rig.target.used_cells * seconds_a_cell

        draft = right_sometimes(babble, 0.8)
        rig = Rig(draft=draft, speculate="auto", cost=lambda size: 0.1 + 0.005 * size)
        rig.target.cost = cost
        for prompt in (20, 1500, 20, 1500):
            rig.run(job(str(rig.clock.now), b"x" * prompt, 300))
        return np.mean([len(span.tokens) for (span,) in rig.target.passes[-40:]])

    assert mean_size(2e-5) < 0.7 * mean_size(0)
