"""The start-up measurement, and the files that keep it."""

import json
from collections import Counter

import pytest

from tests.support.scripted import ScriptedModel, babble, cpu_cost
from worker.costs.calibration import FINE_SIZES, calibrate, measure


def test_measuring_finds_the_steps_despite_a_stall_and_leaves_the_model_empty():
    model = ScriptedModel(babble)

    def stall_once():
        model.clock.now += 0.2 * (len(model.passes) == 5)

    model.during_pass = stall_once
    seconds = measure(model, FINE_SIZES, model.clock)
    for size in range(1, 10):
        assert seconds[size] == pytest.approx(cpu_cost(size))
    assert model.used_cells == 0


@pytest.mark.parametrize("slow_passes", [1, 2])
@pytest.mark.parametrize("slow_sizes", [{1}, {9}, set(FINE_SIZES)])
def test_kernels_that_compile_on_first_use_leave_the_curve_whole(slow_sizes, slow_passes):
    seen = Counter()

    def cost(size):
        seen[size] += 1
        return 0.001 * size + 3.0 * (size in slow_sizes and seen[size] <= slow_passes)

    model = ScriptedModel(babble, cost=cost, max_batch_size=32)
    expected = {size: 0.001 * size for size in FINE_SIZES if size <= 32}
    assert measure(model, FINE_SIZES, model.clock) == pytest.approx(expected)


def test_a_stored_curve_that_a_stall_cut_short_is_measured_again(tmp_path):
    model = ScriptedModel(babble, cost=lambda size: 0.001 * size, max_batch_size=32)
    whole = calibrate(model, FINE_SIZES, model.clock, tmp_path, "a").seconds
    (path,) = tmp_path.iterdir()
    short = {size: seconds for size, seconds in whole.items() if size <= 9}
    path.write_text(json.dumps({"format": 1, "setup": "a", "seconds": short}))
    assert calibrate(model, FINE_SIZES, model.clock, tmp_path, "a").seconds == pytest.approx(whole)


def measures(folder, setup="a", slowdown=1):
    """Calibrates a model. Returns whether it measured anew, which takes batches of over a token."""
    model = ScriptedModel(babble, cost=lambda size: slowdown * cpu_cost(size))
    seconds = calibrate(model, FINE_SIZES, model.clock, folder, setup).seconds
    assert seconds[8] == pytest.approx(slowdown * cpu_cost(8))
    return any(len(span.tokens) > 1 for (span,) in model.passes)


def test_a_second_start_measures_only_if_the_setup_or_the_speed_has_changed(tmp_path):
    assert [measures(tmp_path), measures(tmp_path)] == [True, False]
    assert [measures(tmp_path, "b"), measures(tmp_path)] == [True, False]
    assert [measures(tmp_path, slowdown=2), measures(tmp_path, slowdown=2)] == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        {"format": 3},
        {"device": {"replay_saving": -1}},
        {"seconds": {}},
        {"seconds": {"1": 0.1, "0": -1}},
        None,
    ],
)
def test_a_file_that_cannot_be_used_is_replaced(tmp_path, change):
    measures(tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else '{"form')
    assert [measures(tmp_path), measures(tmp_path)] == [True, False]


def test_a_folder_that_cannot_be_written_costs_only_the_measuring(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert measures(tmp_path / "file" / "costs")
    assert "cannot keep the measurement" in caplog.text
