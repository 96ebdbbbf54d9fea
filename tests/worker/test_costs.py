import pytest

from tests.support.scripted import ScriptedModel, babble, cpu_cost
from worker.costs import FINE_ROWS, CostCurve, measure_costs


def test_the_curve_interpolates_extrapolates_and_never_falls():
    curve = CostCurve({1: 1.0, 3: 2.5, 4: 2.0, 8: 4.0}, max_rows=16)
    assert [curve.seconds(rows) for rows in (0, 1, 3, 4, 6, 12)] == [0, 1, 2, 2, 3, 6]
    assert curve.seconds(33) == 2 * 8 + 1
    assert [curve.rows_within(seconds) for seconds in (0.5, 2.0, 99)] == [0, 4, 16]


def test_live_passes_correct_a_count_that_start_up_got_wrong():
    curve = CostCurve({1: 1.0, 4: 1.2, 8: 3.0}, max_rows=8)
    for _ in range(40):
        curve.observe(1, 1.0)
        curve.observe(4, 2.0)
    assert (curve.seconds(1), curve.seconds(4)) == pytest.approx((1.0, 2.0), rel=0.06)


def test_a_stall_hardly_moves_the_curve_and_a_slower_host_moves_all_of_it():
    curve = CostCurve({1: 1.0, 8: 3.0}, max_rows=8)
    for seconds in [1.0] * 30 + [500.0]:
        curve.observe(1, seconds)
    assert curve.seconds(1) < 1.05
    for _ in range(60):
        curve.observe(1, 2.0)
    assert curve.seconds(1) == pytest.approx(2.0, rel=0.02)
    assert curve.seconds(8) > 4.8


def test_measuring_finds_the_steps_despite_a_stall_and_leaves_the_model_empty():
    model = ScriptedModel(babble)

    def stall_once():
        model.clock.now += 0.2 * (len(model.passes) == 5)

    model.during_pass = stall_once
    curve = measure_costs(model, FINE_ROWS, model.clock)
    for rows in range(1, 10):
        assert curve.seconds(rows) == pytest.approx(cpu_cost(rows))
    assert model.used_cells == 0
