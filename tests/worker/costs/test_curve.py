"""How the cost curve learns from live passes."""

import random

import pytest

from worker.costs.curve import CostCurve
from worker.costs.load import Load


def test_the_curve_interpolates_extrapolates_and_never_falls():
    curve = CostCurve({1: 1.0, 3: 2.5, 4: 2.0, 8: 4.0}, max_batch_size=16)
    assert [curve.seconds(size) for size in (0, 1, 3, 4, 6, 12)] == [0, 1, 2, 2, 3, 6]
    assert curve.seconds(33) == 2 * 8 + 1
    assert [curve.tokens_within(seconds) for seconds in (0.5, 2.0, 99)] == [0, 4, 16]


def test_live_passes_correct_a_batch_size_that_start_up_got_wrong():
    curve = CostCurve({1: 1.0, 4: 1.2, 8: 3.0}, max_batch_size=8)
    for _ in range(40):
        curve.observe(Load(1), 1.0)
        curve.observe(Load(4), 2.0)
    assert (curve.seconds(1), curve.seconds(4)) == pytest.approx((1.0, 2.0), rel=0.06)


def test_a_stall_hardly_moves_the_curve_and_a_slower_host_moves_all_of_it():
    curve = CostCurve({1: 1.0, 8: 3.0}, max_batch_size=8)
    for seconds in [1.0] * 30 + [500.0]:
        curve.observe(Load(1), seconds)
    assert curve.seconds(1) < 1.08
    for _ in range(60):
        curve.observe(Load(1), 2.0)
    assert curve.seconds(1) == pytest.approx(2.0, rel=0.02)
    assert curve.seconds(8) > 4.8


def test_the_cost_of_context_and_of_a_new_shape_is_learned_from_noisy_passes():
    def true_seconds(load):
        context = 1e-4 * load.attended + 5e-5 * load.context
        return 1 + 0.25 * (load.batch_size - 1) + context - 0.2 * load.repeats

    curve = CostCurve({size: true_seconds(Load(size)) for size in (1, 2, 4, 8)}, max_batch_size=8)
    rng = random.Random(0)
    for _ in range(20):
        cells = rng.randrange(8000)
        for _ in range(40):
            size = rng.randint(1, 8)
            load = Load(size, cells, size * cells, rng.random() < 0.5)
            curve.observe(load, true_seconds(load) * rng.gauss(1, 0.03))
    for size, cells in [(1, 0), (8, 0), (1, 8000), (8, 8000)]:
        expected = true_seconds(Load(size, cells, size * cells))
        assert curve.seconds(size, cells) == pytest.approx(expected, rel=0.08)
    assert curve.graph_reuse_seconds == pytest.approx(0.2, rel=0.2)


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_host_that_made_long_drafts_look_slow_does_not_keep_them_short(seed):
    def true_seconds(size):
        return 1 + 0.05 * size

    def tokens(size):
        return (1 - 0.85**size) / 0.15

    sizes, rng = range(1, 9), random.Random(seed)
    curve = CostCurve(
        {n: true_seconds(n) * (1 if n <= 3 else 1.8) for n in sizes}, max_batch_size=8
    )
    chosen = []
    for _ in range(600):
        chosen.append(max(sizes, key=lambda n: tokens(n) / curve.optimistic_by_size[n]))
        curve.observe(Load(chosen[-1]), true_seconds(chosen[-1]) * rng.lognormvariate(0, 0.15))
    assert chosen[0] == 3
    assert sum(size >= 6 for size in chosen[-200:]) > 180


def test_a_batch_size_that_is_never_seen_gets_the_largest_discount():
    curve = CostCurve({1: 1.0, 2: 2.0, 3: 3.0, 4: 4.0}, max_batch_size=4)
    for size in [1, 2, 4] * 100:
        curve.observe(Load(size), float(size))
    discounts = 1 - curve.optimistic_by_size[1:] / curve.by_size[1:]
    assert discounts[2] > 1.3 * max(discounts[[0, 1, 3]]) > 0
