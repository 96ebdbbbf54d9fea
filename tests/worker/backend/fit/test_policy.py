"""The fit's rules, on a model whose sizes are round numbers."""

import re
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import model_config
from worker.backend.fit.budget import Machine, largest
from worker.backend.llama.footprint import COMPUTE, COPIED, KV, MAPPED, Layers
from worker.backend.memory_plan import MIB, MemoryPlanner
from worker.config import Caching, Drafting, Fitting, HeadConfig, ModelConfig, WorkerConfig

OPEN = Fitting(context=True, layers=True, experts=True, split=True, draft=True)
LAYERS = 16


class RoundSizer:
    """The target has 16 layers and an output of 256 MiB each, and 4 MiB of KV a layer for 1,024
    cells. The draft model has a sixteenth of that. Each device in use has 128 MiB of compute."""

    def __init__(self, trained=131072, experts=0, draft_share=1 / 16):
        self.trained, self.experts, self.draft_share = trained, experts * MIB, draft_share
        self.gpus = ()

    def trained_length(self, config):
        return self.trained

    def is_recurrent(self, config):
        return False

    def layers(self, config):
        return Layers((256 * MIB,) * (LAYERS + 1), (*(self.experts,) * LAYERS, 0))

    def measure(self, config, beside=None):
        if beside:
            return self.measure(replace(beside.config.model, cells=config.cells))
        gpus = self.gpus if config.devices is None else config.devices
        count = 0 if not gpus else LAYERS + 1 if config.gpu_layers < 0 else config.gpu_layers
        ends = list(accumulate(config.tensor_split or [1] * len(gpus)))
        owners = ["CPU"] * (LAYERS + 1 - count)
        owners += [gpus[bisect_right(ends, ends[-1] * n / count)] for n in range(count)]
        share = self.draft_share if config.path.name == "draft" else 1
        sizes = {name: np.zeros(5, np.int64) for name in ("CPU", *owners)}
        for n, owner in enumerate(owners):
            tensor = f"blk.{n}.ffn_up_exps.weight"
            moved = self.experts * any(re.search(p, tensor) for p, _ in config.placement.overrides)
            sizes["CPU"][MAPPED] += moved
            sizes[owner][MAPPED if owner == "CPU" else COPIED] += share * (256 * MIB - moved)
            cell_bytes = 4096 if config.key_type == "f16" else 2048
            sizes[owner][KV] += share * config.cells * cell_bytes * (n < LAYERS)
            sizes[owner][COMPUTE] = share * 128 * MIB
        return sizes

    of = measure


def plan_for(mib, *, host=65536, fitting=OPEN, model=None, draft=False, last=None, **options):
    """`mib` has each GPU's free memory. Other options are the target's, or else the machine's."""
    own = {name: options.pop(name) for name in options.keys() & ModelConfig.__annotations__}
    target = model_config(Path("target"), **{"cells": 8192} | own)
    drafter = replace(target, path=Path("draft"), cells=0)
    config = WorkerConfig(
        model_name="m",
        target=target,
        draft=drafter if draft is True else None,
        head=HeadConfig(kind="eagle3", model=drafter) if draft == "head" else None,
        drafting=Drafting(max_length=4),
        caching=Caching(),
        costs_folder=Path(),
        fitting=fitting,
    )
    sizer = model or RoundSizer()
    sizer.gpus = tuple(mib)
    free = {name: size * MIB for name, size in {"CPU": host, **mib}.items() if size is not None}
    return MemoryPlanner(sizer, Machine(free, sizer.gpus, **options)).plan(config, last)


def flags(*arguments, **options):
    plan = plan_for(*arguments, **options)
    assert not plan.overfull
    return str(plan.choice)


# Weights, compute and the reserve come to 5,504 MiB, and 1,024 cells take 64.
@pytest.mark.parametrize(
    ("mib", "expected"),
    [
        (99999, "-c 131072"),
        (5504 + 64 * 50, "-c 51200"),
        (5504 + 64 * 50 - 1, "-c 50176"),
        (5504 + 64 * 8, "-c 8192"),
        (5504 + 64 * 8 - 1, "-c 12288 -ngl 16"),
        (1152 + 256, "-c 131072 -ngl 1"),
        (1024, "-c 131072 -dev none"),
    ],
)
def test_the_context_shrinks_to_8192_before_any_layer_leaves_the_gpu(mib, expected):
    assert flags({"G": mib}) == expected


@pytest.mark.parametrize(
    ("trained", "cells"), [(0, 8192), (512, 8192), (8192, 32768), (65536, 131072), (2**18, 2**18)]
)
def test_each_slot_may_have_the_trained_length_up_to_128k_in_all(trained, cells):
    assert flags({"G": 99999}, model=RoundSizer(trained)) == f"-c {cells}"


def test_a_stretched_model_gets_its_stretched_length_and_no_more():
    rope = (("rope_freq_scale", 0.5),)
    assert flags({"G": 99999}, model=RoundSizer(8192), rope=rope) == "-c 16384"


def test_a_pool_that_is_shifted_stays_at_32k_unless_more_is_asked_for():
    assert flags({"G": 99999}, shifts_cells=True) == "-c 32768"
    assert (
        flags({"G": 99999}, shifts_cells=True, fitting=replace(OPEN, min_cells=65536)) == "-c 65536"
    )


def test_experts_leave_the_gpu_for_32k_cells_and_layers_only_for_8k():
    def fitted(mib):
        return flags({"G": mib}, model=RoundSizer(experts=224))

    assert fitted(5504 + 64 * 32) == "-c 32768"
    assert fitted(5504 + 64 * 32 - 224 * 3) == "-c 32768 -ncmoe 3"
    assert fitted(5504 + 64 * 8 - 224 * 15) == "-c 8192 -ncmoe 15"
    assert fitted(5504 + 64 * 8 - 224 * 16 - 64 * 4) == "-c 8192 -ngl 13 -ncmoe 16"


def test_fit_ctx_and_fit_target_change_the_floor_and_the_margin():
    assert flags({"G": 6016}, fitting=replace(OPEN, min_cells=32768)) == "-c 32768 -ngl 13"
    assert flags({"G": 5760}, fitting=replace(OPEN, min_cells=4000)) == "-c 4096"
    assert flags({"G": 6016}, margins={"G": 512 * MIB}) == "-c 16384"


def test_a_given_context_is_kept_and_the_layers_make_room():
    assert flags({"G": 6016}, cells=65536, fitting=replace(OPEN, context=False)) == "-ngl 10"


def test_given_layers_are_kept_and_the_context_goes_down_to_4096_for_them():
    given_layers = {"gpu_layers": -1, "fitting": replace(OPEN, layers=False, experts=False)}
    assert flags({"G": 5504 + 64 * 5}, **given_layers) == "-c 5120"
    plan = plan_for({"G": 5000}, **given_layers)
    assert (str(plan.choice), plan.overfull) == ("-c 8192", ["G"])
    assert "-ngl 13" in plan.remedies


def test_with_nothing_left_open_nothing_is_chosen():
    plan = plan_for({"G": 99999}, fitting=Fitting())
    assert (plan.choice.flags, plan.config.target.cells) == ({}, 8192)


def test_a_gpu_that_reports_no_memory_gets_the_floor_and_all_layers():
    assert flags({"G": None, "H": 2000}, fitting=OPEN, margins={"H": -(2**40)}) == "-c 8192"


@given(st.lists(st.integers(1000, 7000), min_size=2, max_size=3), st.sampled_from([0, 224]))
@settings(max_examples=40)
def test_on_any_gpus_it_fits_and_more_memory_never_moves_more_to_the_host(sizes, experts):
    def on_host(more):
        plan = plan_for(
            {f"G{n}": size + more for n, size in enumerate(sizes)},
            fitting=replace(OPEN, context=False),
            model=RoundSizer(experts=experts),
        )
        assert not plan.overfull
        return plan.sizes["target"]["CPU"][MAPPED]

    assert on_host(300) <= on_host(0)


def test_two_gpus_share_the_layers_so_that_both_fill_up():
    # With 8 MiB a layer for each 2,048 cells, 4 layers and 12 with the output fill both exactly.
    sizes = {"G": 1152 + 4 * 512, "H": 1152 + 12 * 512 + 256}
    assert flags(sizes) == "-c 65536 -ts 4,13"
    assert flags({"G": 900, "H": 6016}) == "-c 8192 -dev H"


def test_the_draft_model_takes_one_gpu_and_a_local_one_if_it_can():
    sizes = {"RPC0": 99999, "G": 20000, "H": 30000}
    assert flags(sizes, draft=True, remote=frozenset({"RPC0"})) == "-c 131072 -devd H"


def test_the_draft_model_leaves_the_gpu_only_to_keep_the_target_whole_or_if_it_is_large():
    assert flags({"G": 6016 + 312}, draft=True) == "-c 8192"
    assert flags({"G": 6016}, draft=True) == "-c 8192 -devd none"
    assert "-devd" not in flags({"G": 4000}, draft=True)
    assert "-devd none" in flags({"G": 4000}, draft=True, model=RoundSizer(draft_share=0.4))
    assert "-devd" not in flags({"G": 6016}, draft=True, fitting=replace(OPEN, draft=False))


# On the host, weights, compute and Python come to 4,864 MiB.
@pytest.mark.parametrize(
    ("spare", "cells"),
    [
        (64 * 5, 4096),
        (64 * 8, 8192),
        (1024 + 64 * 20, 20480),
        (1024 + 64 * 60, 32768),
        (1024 + 64 * 100, 51200),
    ],
)
def test_the_host_keeps_its_margin_and_above_32k_as_much_as_the_pool_takes(spare, cells):
    assert flags({}, host=4864 + spare) == f"-c {cells}"


def test_a_host_that_must_page_its_experts_does_not_shorten_the_gpus_context():
    plan = plan_for({"G": 5504 + 64 * 32 - 224 * 10}, host=1000, model=RoundSizer(experts=224))
    assert (str(plan.choice), plan.overfull) == ("-c 32768 -ncmoe 10", ["CPU"])


def test_workers_share_the_host_and_their_own_gpus():
    assert flags({"G": 2 * (5504 + 64 * 20)}, workers=3, by_gpu={"G": 2}) == "-c 20480"
    plan = plan_for({"G": 99999}, workers=3, by_gpu={"G": 2}, gpu_layers=1, fitting=Fitting())
    assert plan.needed == {
        "CPU": (4096 + 3 * (512 + 128 + 384)) * MIB,
        "G": 2 * (256 + 128 + 1024) * MIB,
    }


def test_unified_memory_is_not_counted_twice():
    half = {"host": 4500, "gpu_layers": 9, "fitting": Fitting()}
    assert not plan_for({"G": 4500}, **half).overfull
    assert plan_for({"G": 4500}, **half, unified=frozenset("G")).overfull == ["CPU"]
    assert flags({"G": 9472}, host=9472) == "-c 63488"
    assert flags({"G": 9472}, host=9472, unified=frozenset("G")) == "-c 32768"


@pytest.mark.parametrize(
    ("gpu", "is_offered"), [("CUDA0", False), ("ROCm0", False), ("Vulkan0", True), ("MTL0", True)]
)
def test_a_quantized_kv_is_not_recommended_where_each_pass_would_convert_it(gpu, is_offered):
    plan = plan_for({gpu: 7000}, cells=32768, draft=True, fitting=Fitting())
    assert any(remedy.startswith("-ctk") for remedy in plan.remedies) == is_offered
    assert "-c 18176" in plan.remedies


def test_a_restart_keeps_its_context_while_free_memory_drifts():
    def restarted(mib):
        return flags({"G": 5504 + 64 * 50 + mib}, last=51200)

    assert [restarted(mib) for mib in (-512, -100, 0, 1000)] == ["-c 51200"] * 4
    assert [restarted(mib) for mib in (-640, 3200)] == ["-c 40960", "-c 102400"]
    assert flags({"G": 5504 + 64 * 32}, last=30720) == "-c 32768"


@pytest.mark.parametrize("power", [1, 0.2, 9])
def test_the_search_is_exact_and_short_even_where_memory_is_not_linear(power):
    calls = []

    def slack_at(value):
        calls.append(value)
        return {"G": round(1e9 * (1 - (value / 700.5) ** power)), "CPU": 5}

    assert largest(range(1, 1025), slack_at) == 700
    assert len(calls) <= (4 if power == 1 else 17)
    assert largest(range(701, 800), slack_at) is None


def test_a_head_is_counted_and_goes_to_the_last_gpu_where_a_draft_model_takes_the_roomiest():
    assert flags({"G": 5504 + 64 * 50}, draft="head") == "-c 43008"  # 280 MiB, and 4 for 1,024
    assert flags({"A": 99999, "B": 9999}, draft=True).endswith("-devd A")
    assert flags({"A": 99999, "B": 9999}, draft="head").endswith("-devd B")


def test_a_head_that_no_flag_asked_for_is_left_out_only_if_the_target_needs_its_room():
    unasked = {"draft": "head", "fitting": replace(OPEN, head=True)}
    plain = plan_for({}, fitting=Fitting()).needed["CPU"] // MIB
    assert flags({}, host=plain, **unasked) == "-c 8192 -md none"
    assert plan_for({}, host=plain, **unasked).config.head is None
    assert plan_for({}, host=plain, draft="head").config.head
    assert "-md none" not in flags({}, host=plain + 400, **unasked)
    assert flags({"G": 5504 + 64 * 8}, **unasked) == "-c 8192 -devd none"
    assert "-md none" in plan_for({}, host=plain, draft="head", fitting=Fitting()).remedies
