"""The replay simulator, on traces whose answer is known."""

import random

import msgspec
import pytest

from benchmarks.replay.heads import invented_replay
from benchmarks.replay.simulate import GPU_DRAFT, GPU_TARGET, ceiling, drafting_for
from worker.simulation.replay import Replay
from worker.simulation.traces import HeadRecord, Recording, Trace


def replay(is_right):
    reply = list(range(1000, 1065))
    guesses = [(token if is_right else 7, 0.99) for token in reply]
    return Replay(
        Recording([Trace([1, 2], reply, guesses)], {1: 1.0, 512: 1.0}, {1: 0.1, 512: 0.1})
    )


def test_a_right_draft_on_a_flat_curve_gains_what_arithmetic_says():
    right = replay(is_right=True)
    plain, drafted = right.run(drafting_for("off"), 1), right.run(drafting_for(3), 1)
    assert plain.decode / drafted.decode == pytest.approx(4 / 1.3)
    assert ceiling(right.recording) == pytest.approx(64 / (4 + 6.0))
    assert (
        drafted.decode
        > right.run(drafting_for("auto"), 1).decode
        >= plain.decode / ceiling(right.recording) - 1e-6
    )


@pytest.mark.parametrize(("prompts", "gains"), [((2, 3, 4), True), ((2, 2, 2), False)])
def test_replies_are_recalled_only_for_another_prompt(prompts, gains):
    traces = [Trace([1, each], list(range(1000, 1040)), []) for each in prompts]
    recording, auto = Recording(traces, {1: 1.0, 512: 1.0}, {}), drafting_for("auto")
    alone, recalling = (
        Replay(recording, recalls=recalls).run(auto, 1, with_draft_model=False).decode
        for recalls in (False, True)
    )
    assert (recalling < 0.9 * alone) == gains


def test_a_wrong_draft_has_no_ceiling_to_reach():
    assert ceiling(replay(is_right=False).recording) == pytest.approx(1)


@pytest.mark.parametrize("clients", [1, 8, 32])
def test_on_a_gpu_shaped_curve_auto_is_level_with_the_best_fixed_length(clients):
    rng, traces = random.Random(0), []
    for _ in range(4):
        reply = rng.sample(range(1000, 1400), 96)  # nothing repeats, so lookup cannot help
        confidences = [rng.betavariate(1.5, 0.5) for _ in reply]
        guesses = [
            (t if rng.random() < c else 7, c) for t, c in zip(reply, confidences, strict=True)
        ]
        traces.append(Trace(list(range(2000, 2040)), reply, guesses))
    gpu = Replay(Recording(traces, GPU_TARGET, GPU_DRAFT))
    best_fixed = min(gpu.run(drafting_for(length), clients).total for length in (1, 2, 3, 5))
    assert gpu.run(drafting_for("auto"), clients).total < 1.02 * best_fixed


@pytest.mark.parametrize(
    ("is_block", "step"),
    # A chain's first pass has the 4 accepted tokens too. A block writes those, and then has 4 rows.
    [(False, 1 + 3 * 0.1 + 3 * 0.01), (True, 1 + 0.1 + 4 * 0.01)],
)
def test_a_right_head_costs_its_passes_and_its_upkeep(is_block, step):
    recording = replay(is_right=True).recording
    head = HeadRecord(is_block, 8, {1: 0.01, 512: 5.12})
    times = Replay(msgspec.structs.replace(recording, head=head)).run(drafting_for(3), 1)
    assert times.decode == pytest.approx(3 * 16 * step, rel=0.005)


@pytest.mark.parametrize(
    ("device", "head", "slots", "length"),
    [("gpu", "chain", 1, 7), ("gpu", "block", 16, 3), ("gpu-shapes", "chain", 1, 11)],
)
def test_with_a_head_auto_is_level_with_the_best_fixed_length(device, head, slots, length):
    """The lengths are those that `benchmarks.replay.heads` finds."""
    invented = invented_replay(device, head, 0.9, slots, tokens=64)
    fixed, auto = (invented.run(drafting_for(how), slots).total for how in (length, "auto"))
    assert auto < 1.03 * fixed
