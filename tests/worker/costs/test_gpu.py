"""What start-up finds out about a simulated GPU."""

import json
import random

import msgspec
import pytest

from tests.support.simulated_gpu import REPLAYS, GpuModel, gpu_cost, host_experts_cost
from worker.costs.calibration import FINE_SIZES, FORMAT, calibrate
from worker.costs.curve import CostCurve, DeviceCosts
from worker.costs.load import Load


@pytest.mark.parametrize("effects", [(0.002, 0.003, 0), (0, 0, 1e-6), (0.004, 0.001, 1e-6)])
def test_replays_captures_and_unequal_spans_are_measured_apart(effects):
    model = GpuModel(effects=DeviceCosts(*effects))
    seconds, device = model.measure()
    assert msgspec.structs.astuple(device)[:3] == pytest.approx(effects)
    assert seconds[8] == pytest.approx(gpu_cost(8) + effects[0])  # as a new shape
    assert model.used_cells == 0


def test_noise_alone_is_seldom_taken_for_an_effect():
    rng = random.Random(0)
    model = GpuModel(cost=lambda size: gpu_cost(size) * rng.gauss(1, 0.03), max_batch_size=16)
    found = [model.measure().device for _ in range(20)]
    assert sum(bool(each.replay_saving or each.per_foreign_cell) for each in found) <= 2


@pytest.mark.parametrize("size", [1, 2, 7, 33])
def test_a_tiny_batch_or_pool_can_be_measured(size):
    model = GpuModel(effects=REPLAYS, max_batch_size=size, cells=size)
    assert max(model.measure().seconds) == size
    assert model.used_cells == 0


def test_a_large_fixed_cost_does_not_hide_the_large_batches():
    seconds, device = GpuModel(cost=host_experts_cost, max_batch_size=512).measure()
    assert seconds[512] == pytest.approx(host_experts_cost(512))
    assert device.break_even_size == 512


def test_a_device_that_is_simply_slow_is_not_given_large_batches():
    seconds, device = GpuModel(cost=lambda size: 0.1 * size, max_batch_size=512).measure()
    assert (max(seconds), device.break_even_size) == (64, 0)


def test_live_passes_tell_a_capture_from_a_replay():
    curve = CostCurve({1: 1.0, 2: 1.0}, 2, DeviceCosts(replay_saving=0.5, capture_seconds=0.6))
    for _ in range(60):
        for repeats, seconds in enumerate([1.0, 1.2, 0.3, 0.3]):
            curve.observe(Load(1, repeats=repeats), seconds)
    assert [curve.saving(n) for n in range(4)] == pytest.approx([0, -0.2, 0.7, 0.7], abs=0.04)


def start(folder):
    """Returns the measurement of a GPU whose replays save most of a pass, and its passes' sizes."""
    model = GpuModel(effects=DeviceCosts(0.012, 0.013), max_batch_size=16)
    measured = calibrate(model, FINE_SIZES, model.clock, folder, "setup", gpu_slots=1)
    return measured, {len(span.tokens) for spans in model.passes for span in spans}


def test_a_second_start_knows_that_its_test_passes_are_replays(tmp_path):
    first, _ = start(tmp_path)
    assert start(tmp_path) == (first, {1})


def test_a_file_of_format_1_keeps_its_curve_and_gains_the_rest(tmp_path):
    model = GpuModel(effects=REPLAYS, max_batch_size=16)
    first = calibrate(model, FINE_SIZES, model.clock, tmp_path, "setup", gpu_slots=1)
    (path,) = tmp_path.iterdir()
    seconds = first.seconds | {3: 0.0123}
    path.write_text(json.dumps({"format": 1, "setup": "setup", "seconds": seconds}))
    second = calibrate(model, FINE_SIZES, model.clock, tmp_path, "setup", gpu_slots=1)
    assert second.seconds == seconds
    assert second.device.replay_saving == pytest.approx(REPLAYS.replay_saving)
    assert json.loads(path.read_text())["format"] == FORMAT
