"""How many recurrent states the fit keeps, by llama.cpp's dry runs of Qwen3.5 27B's shape."""

import pytest

from paceline import memory_report
from paceline.memory_report import describe, make_plan
from paceline.settings.build_worker_config import worker_config
from tests.support.architectures import write_gguf
from tests.support.real_shapes import write_hollow_gguf
from tests.support.settings import settings
from worker.backend.llama.footprint import KV
from worker.startup import load

GIB, MIB = 2**30, 2**20


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_hollow_gguf(tmp_path_factory.mktemp("hollow") / "model.gguf", "qwen3.5-27b")


@pytest.fixture
def plan_for(monkeypatch, tmp_path):
    def plan_for(line, gib=64):
        monkeypatch.setattr(memory_report, "free_memory", lambda _: {"CPU": int(gib * GIB)})
        given = settings(line)
        return make_plan(worker_config(given, tmp_path), [given])

    return plan_for


def test_more_memory_gives_longer_drafts_and_more_snapshots(large, plan_for):
    plans = [plan_for(f"-m {large} --no-repack", gib) for gib in (19, 26, 64)]
    kept = [(plan.states["target"].rollback, plan.states["target"].snapshots) for plan in plans]
    assert kept == [(1, 1), (3, 4), (3, 6)]
    assert not any(plan.overfull for plan in plans)


def test_the_plan_shows_the_states_and_its_flags_give_them_again(large, plan_for):
    plan = plan_for(f"-m {large} --no-repack -c 4096", 22)
    (line,) = (each for each in describe(plan) if each.startswith("Recurrent"))
    assert line == (
        "Recurrent states of the target, 150 MiB each and 5,386 of its KV: "
        "4 slots, 4 snapshots, 1 checkpoint, each with 3 more for rollback"
    )
    attention = 4096 * 16 * 4096  # cells, layers, and the bytes of a layer's cell
    assert (plan.sizes["target"]["CPU"][KV] - attention) / MIB == pytest.approx(5386, rel=0.01)
    again = plan_for(f"-m {large} -c 4096 --fit off {plan.choice}")
    assert again.states == plan.states


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (16, 1, 6)),
        ("--speculate 5", (5, 1, 6)),
        ("--speculate off", (0, 0, 6)),
        ("--no-cache-prompt --draft-max 2", (2, 1, 0)),
        ("--rollback-states 0 --state-snapshots 9", (0, 4, 9)),
        ("--fit off", (3, 1, 6)),
    ],
)
def test_small_states_are_limited_only_by_the_flags(
    flags, expected, tiny_model, tmp_path, plan_for
):
    path = write_gguf(tmp_path / "model.gguf", "delta-net", tiny_model)
    assert plan_for(f"-m {path} -c 512 {flags}").states["target"][:3] == expected


def test_a_worker_loads_the_states_that_were_planned(tiny_model, tmp_path, plan_for):
    target = write_gguf(tmp_path / "target.gguf", "mamba-hybrid", tiny_model)
    draft = write_gguf(tmp_path / "draft.gguf", "delta-net", tiny_model)
    plan = plan_for(f"-m {target} -md {draft} -c 512 -b 32 -t 1 --speculate 2")
    parts, _ = load(plan.config)
    for role, expected in (("target", (0, 4, 6)), ("draft", (0, 8, 6))):
        limits = getattr(parts, role).pool.limits
        assert (limits.max_rollback, limits.checkpoints, limits.sequences - 4) == expected
        assert plan.states[role][:3] == expected
