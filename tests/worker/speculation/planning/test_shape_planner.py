"""`auto` on a simulated GPU, against the same engine when it takes that GPU for a CPU."""

from itertools import pairwise

import numpy as np
import pytest

from tests.support.scripted import Rig, always_wrong, babble, job, perfect
from tests.support.simulated_gpu import NO_EFFECTS, REPLAYS, SLICES, GpuRig
from worker.config import Caching
from worker.costs.curve import DeviceCosts

BOTH = DeviceCosts(0.002, 0.003, 1e-6)


def unsure(context):
    return babble(context) + 0.3 * np.clip(babble(context, salt=1), -9, 9)


def jobs(clients, tokens=200, prompt=40, **options):
    return [job(str(n), [n] * prompt, tokens, **options) for n in range(clients)]


def served(effects, clients, draft=unsure, tokens=200, **options):
    rig = GpuRig(effects, draft, **{"speculate": "auto"} | options)
    rig.run(*jobs(clients, tokens))
    return rig


def lengths(model):
    return [[len(span.tokens) for span in spans] for spans in model.passes]


def share_repeated(model):
    sizes = list(map(sum, lengths(model)))
    return np.mean([a == b for a, b in pairwise(sizes)])


@pytest.mark.parametrize("clients", [1, 3])
def test_where_graphs_are_replayed_both_models_keep_their_shapes_and_gain(clients):
    blind, knowing = (served(REPLAYS, clients, knows_gpu=knows) for knows in (False, True))
    assert share_repeated(knowing.target) > 0.7
    assert share_repeated(knowing.draft) > 0.85 > share_repeated(blind.draft)
    assert knowing.clock.now < 0.85 * blind.clock.now


def test_where_unequal_spans_cost_more_drafts_are_equally_long():
    def share_equal(model):
        return np.mean([len(set(each)) == 1 for each in lengths(model) if len(each) == 4])

    blind, knowing = (served(SLICES, 4, knows_gpu=knows) for knows in (False, True))
    assert share_equal(knowing.target) > 0.9 > share_equal(blind.target)
    assert share_equal(knowing.draft) > 0.95 > share_equal(blind.draft)
    assert knowing.clock.now < 0.9 * blind.clock.now


def test_where_shapes_cost_nothing_every_pass_is_as_on_a_cpu():
    blind, knowing = (served(NO_EFFECTS, 3, tokens=60, knows_gpu=knows) for knows in (False, True))
    assert lengths(knowing.target) == lengths(blind.target)
    assert lengths(knowing.draft) == lengths(blind.draft)


def test_a_useless_draft_settles_on_plain_replayed_steps():
    useless = served(REPLAYS, 1, always_wrong, tokens=600)
    assert useless.clock.now < 1.08 * served(REPLAYS, 1, None, 600, speculate=None).clock.now


def test_drafting_comes_back_when_it_pays_again():
    rig = served(REPLAYS, 1, always_wrong, tokens=300)
    rig.draft.script = perfect(babble)
    last = [rig.run(job(f"good{number}", [number], 200)) for number in range(3)][-1]
    assert last.ending.timings.accepted > 150


def test_padding_counts_as_no_draft_token():
    rig = served(REPLAYS, 1)
    verified = sum(span.outputs - 1 for (span,) in rig.target.passes if span.outputs)
    timings = rig.results["0"].ending.timings
    assert timings.accepted < timings.proposed < verified


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"speculate": 3},
        {"cells": 150},  # too few for all, so requests are preempted
        {"min_length": 3, "max_length": 5},
        {"max_length": 1},
        {"min_confidence": 0.6},
        {"caching": Caching(is_on=True)},
    ],
)
def test_shapes_change_no_reply_and_keep_to_the_bounds(options):
    requests = [
        job(str(n), b"shared" * 4 + bytes([n]), 30 + 9 * n, temperature=n % 2, seed=n)
        for n in range(4)
    ]
    plain, rig = Rig(), GpuRig(BOTH, unsure, **{"speculate": "auto"} | options)
    plain.run(*requests)
    rig.run(*requests)
    assert [rig.results[each.id].ids for each in requests] == [
        plain.results[each.id].ids for each in requests
    ]
    longest = max(span.outputs - 1 for spans in rig.target.passes for span in spans)
    assert 0 < longest <= options.get("max_length", 16)
    if "caching" not in options:
        assert rig.target.used_cells == rig.draft.used_cells == 0
