"""The fit with llama.cpp's own dry runs, on RPC devices whose sizes the tests give."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from paceline import memory_report
from paceline.memory_report import describe, machine_for, make_plan, planned, planner_for
from paceline.settings.build_worker_config import worker_config
from paceline.up.joint_choices import joint_choices
from paceline.up.worker_shares import shares
from tests.support.architectures import write_gguf
from tests.support.real_shapes import SHAPES, write_hollow_gguf
from tests.support.rpc import endpoints, rpc_servers
from tests.support.settings import settings
from worker.backend.fit.policy import Fit
from worker.backend.llama import rpc
from worker.backend.llama.footprint import KV, MAPPED, Footprints
from worker.backend.llama.model import LlamaModel
from worker.backend.memory_plan import MemoryPlanner
from worker.backend.protocol import Span
from worker.startup import load

GIB, MIB = 2**30, 2**20


@pytest.fixture(scope="module")
def servers():
    with rpc_servers(2, logs_buffers=True) as servers:
        yield servers
        rpc.connect(None)


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")
    return {name: write_hollow_gguf(folder / f"{name}.gguf", name) for name in SHAPES}


@pytest.fixture
def on_devices(servers, monkeypatch, tmp_path):
    """Returns the config and settings for some flags, with so many bytes free on each device."""

    def build(sizes, line, host=256 * GIB):
        free = {"CPU": host} | {f"RPC{n}": int(size) for n, size in enumerate(sizes)}
        monkeypatch.setattr(memory_report, "free_memory", lambda _: free)
        monkeypatch.setattr("paceline.settings.drafter_choice.check_pair", lambda *_: None)
        given = settings(f"{line} --rpc {endpoints(servers[: len(sizes)])}" if sizes else line)
        return worker_config(given, tmp_path), given

    return build


def splits(count, gpus, near):
    """The ways to put so many layers on the GPUs that are within two layers of a given one."""
    return [None] if gpus == 1 else [(n, count - n) for n in range(near[0] - 2, near[0] + 3)]


@pytest.mark.parametrize(
    ("shape", "gib", "moves"),
    [
        ("llama-8b", (8,), None),
        ("llama-70b", (24,), "layers"),
        ("llama-70b", (24, 24), None),
        ("llama-70b", (8, 16), "layers"),
        ("qwen3-30b-a3b", (12,), "experts"),
        ("qwen3-30b-a3b", (8, 12), "experts"),
        ("gemma3-27b", (12,), "layers"),
        ("gemma3-27b", (12, 12), None),
        ("qwen3.5-27b", (24,), None),
        ("qwen3.5-27b", (8, 8), "layers"),
    ],
)
def test_it_fits_in_few_dry_runs_and_nothing_better_does(shape, gib, moves, hollow, on_devices):
    line = f"-m {hollow[shape]} --rollback-states 1 --state-snapshots 1"  # as a hybrid is placed
    config, given = on_devices([size * GIB for size in gib], line)
    machine = replace(machine_for(config, [given]), remote=frozenset())  # as if they were local
    with closing(Footprints()) as footprints:
        planner = MemoryPlanner(footprints, machine)
        choice = Fit(config, planner.budget).choose()
        assert planner.footprints.dry_runs <= 12
        assert planner.fits(choice.applied(config))
        moved = {"layers": choice.gpu_layers is not None, "experts": choice.host_experts > 0}
        assert [kind for kind in moved if moved[kind]] == ([moves] if moves else [])
        count = len(planner.footprints.layers(config.target).weights)
        if moves == "layers":
            better = replace(choice, cells=8192, gpu_layers=(count := choice.gpu_layers + 1))
        elif moves == "experts":
            better = replace(choice, cells=32768, host_experts=choice.host_experts - 1)
        else:
            better = replace(choice, cells=choice.cells + 1024)
        for split in splits(count, len(gib), choice.tensor_split):
            assert not planner.fits(replace(better, tensor_split=split).applied(config))


@pytest.mark.parametrize(("gib", "states"), [((24,), (3, 2)), ((8, 8), (1, 1))])
def test_a_hybrids_states_are_fitted_in_few_more_dry_runs(gib, states, hollow, on_devices):
    config, given = on_devices([size * GIB for size in gib], f"-m {hollow['qwen3.5-27b']}")
    with planner_for(config, [given]) as planner:
        fitted = planner.fitted(config)
        assert planner.footprints.dry_runs <= 16
        assert planner.fits(fitted)
        assert (fitted.target.rollback_states, fitted.target.snapshots) == states


def test_a_machine_with_room_takes_one_dry_run(hollow, on_devices):
    config, given = on_devices([], f"-m {hollow['llama-8b']}")
    with planner_for(config, [given]) as planner:
        assert planner.fitted(config).target.cells == 131072
        assert planner.footprints.dry_runs == 1


@pytest.mark.parametrize(
    ("line", "chosen"),
    [
        ("", "-c -ts -ncmoe"),
        ("-c 16384", "-ts -ncmoe"),
        ("-ngl 20", "-c -ts"),
        ("-ncmoe 0", "-c -ngl -ts"),
        ("-cmoe -ts 1,1", "-c"),
        ("-sm none -c 0", "-ngl -ncmoe"),
        ("--fit off", ""),
    ],
)
def test_it_chooses_only_what_no_flag_gives(line, chosen, hollow, on_devices):
    config, given = on_devices([8 * GIB, 8 * GIB], f"-m {hollow['qwen3-30b-a3b']} {line}")
    with planner_for(config, [given]) as planner:
        assert list(Fit(config, planner.budget).choose().flags) == chosen.split()


def test_the_flags_that_a_plan_prints_give_the_same_config(hollow, on_devices):
    sizes, line = [6 * GIB, 8 * GIB], f"-m {hollow['qwen3-30b-a3b']} -md {hollow['llama-1b']}"
    config, given = on_devices(sizes, f"{line} --fit-target 512,2048")
    plan = make_plan(config, [given])
    assert plan.machine.margins == {"RPC0": 512 * MIB, "RPC1": 2048 * MIB}
    assert {"-c", "-ts", "-ncmoe", "-devd"} == plan.choice.flags.keys()
    (printed,) = (each.partition(": ")[2] for each in describe(plan) if each.startswith("Fitted"))
    assert on_devices(sizes, f"{line} --fit off {printed}")[0] == plan.config


def test_md_auto_takes_no_draft_model_that_would_cost_the_repacking(hollow, on_devices):
    def is_taken(gib):
        line = f"-m {hollow['llama-8b']} -md {hollow['llama-1b']} -c 8192"
        config, given = on_devices([], line, host=int(gib * GIB))
        with planner_for(config, [given] * 2) as planner:
            assert planner.fits(planner.fitted(config))
            return bool(planner.paired(config))

    assert [is_taken(12.5), is_taken(16)] == [False, True]


def test_a_short_context_comes_with_the_flag_that_lengthens_it(hollow, on_devices):
    for line, is_short in (("", True), ("--fit-ctx 32768", False)):
        config, given = on_devices([7 * GIB], f"-m {hollow['llama-8b']} {line}")
        plan = make_plan(config, [given])
        assert (plan.config.target.cells < 32768) == is_short
        assert ("--fit-ctx 32768" in "".join(describe(plan))) == is_short


def test_a_restarted_worker_and_plan_come_to_the_context_of_the_last_start(hollow, on_devices):
    def cells(gib, start):
        config, given = on_devices([], f"-m {hollow['llama-8b']}", host=int(gib * GIB))
        fitted = planned(config, given) if start else make_plan(config, [given]).config
        return fitted.target.cells

    assert cells(19, start=False) < (first := cells(20, start=True))
    assert [cells(19, start=False), cells(19, start=True), cells(21, start=True)] == [first] * 3
    assert cells(9, start=True) < first


def test_the_workers_of_one_up_share_the_host_and_fit_their_own_devices(
    hollow, on_devices, tmp_path
):
    def choices(sizes, count, line="", **host):
        _, given = on_devices(sizes, f"-m {hollow['llama-8b']} {line}", **host)
        return joint_choices(shares(given, count), tmp_path)

    two, three = (choices([], count, host=20 * GIB) for count in (2, 3))
    assert two == [{"PACELINE_FIT": "off", "PACELINE_CTX_SIZE": "32768"}] * 2
    assert 8192 <= int(three[2]["PACELINE_CTX_SIZE"]) < 16384
    assert all(each["PACELINE_NO_REPACK"] == "true" for each in choices([], 3, host=12 * GIB))
    # Each worker has a server of its own, which it calls RPC0.
    first, second = choices([5 * GIB, 0], 2)
    assert first == second
    assert 20 < int(first["PACELINE_N_GPU_LAYERS"]) < 33


def greedy(model, count=12):
    tokens = list(range(5, 20))
    logits = model.decode([Span(0, 0, tokens, 1)])
    for _ in range(count):
        tokens.append(int(np.argmax(logits[-1])))
        logits = model.decode([Span(0, len(tokens) - 1, tokens[-1:], 1)])
    return tokens


@pytest.mark.parametrize("kind", ["grouped-query", "experts", "sliding-window", "hybrid"])
def test_a_fitted_placement_loads_within_its_devices_and_generates(
    kind, tiny_model, on_devices, servers, tmp_path
):
    path = write_gguf(tmp_path / "model.gguf", kind, tiny_model, layers=12)
    line = f"-m {path} -t 1 -ub 16 -ctk f32 -ctv f32 -fa off -fitt 0 --speculate off"
    config, given = on_devices([GIB], f"{line} -c 8192")
    whole = make_plan(config, [given]).needed["RPC0"]
    sizes = [0.4 * whole, 0.55 * whole]
    config = planned(*on_devices(sizes, line))
    assert 0 < config.target.gpu_layers < 13
    assert all(config.target.tensor_split)

    parts, card = load(config)
    with closing(parts.target.pool.model) as model:
        assert card.context_limit == config.target.cells >= 8192
        for server, size in zip(servers, sizes, strict=True):
            assert 0.5 * size < server.allocated_bytes() <= size
        text = greedy(model)
    on_cpu = replace(config.target, devices=(), tensor_split=None)
    with closing(LlamaModel(on_cpu)) as model:
        assert text == greedy(model)


def test_what_is_on_the_host_follows_the_tensors_and_not_the_flags(
    tiny_model, on_devices, tmp_path
):
    path = write_gguf(tmp_path / "model.gguf", "experts", tiny_model, layers=12)
    experts = 12 * 3 * 4 * 64 * 64 * 4

    def on_host(line):
        config, given = on_devices([4 * GIB], f"-m {path} -c 256 {line}")
        sizes = make_plan(config, [given]).sizes["target"]["CPU"]
        with closing(LlamaModel(config.target)) as model:
            return np.array([sizes[MAPPED], model.mapped_bytes, sizes[KV] + model.host_kv_bytes])

    assert list(on_host("-ngl 99")) == list(offloaded := on_host("-ngl all"))
    assert on_host("-cmoe") - offloaded == pytest.approx([experts, experts, 0], rel=0.05)


def test_experts_that_outgrow_the_host_are_mapped_though_the_gpu_has_room(hollow, on_devices):
    def repacked_bytes(gib):
        line = f"-m {hollow['qwen3-30b-a3b']} -cmoe"
        config, given = on_devices([80 * GIB], line, host=gib * GIB)
        plan = make_plan(config, [given])
        assert plan.config.target.cells == plan.trained_length
        return plan.repacked_bytes

    assert repacked_bytes(8) == 0 < repacked_bytes(64)


@pytest.mark.parametrize("gib", [(0.5, 24), (1.01, 1.01)])
def test_a_full_gpu_is_not_left_out_if_an_override_names_it(gib, hollow, on_devices):
    line = rf"-m {hollow['llama-8b']} -c 8192 -ot blk\.0\.ffn_up=rpc0"
    config, given = on_devices([size * GIB for size in gib], line)
    plan = make_plan(config, [given])
    assert plan.sizes["target"]["RPC0"].any()
    assert "RPC0" in plan.overfull
