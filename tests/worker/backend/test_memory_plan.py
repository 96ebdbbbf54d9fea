"""The memory plan, against what llama.cpp reports when it really loads a model."""

import ctypes
import re
from collections import Counter
from contextlib import closing
from dataclasses import replace

import llama_cpp
import pytest

from tests.support.architectures import KINDS, write_gguf
from tests.support.checkpoints import model_config
from tests.support.processes import run_paceline
from worker.backend.fit.budget import Machine
from worker.backend.llama.footprint import COPIED, KV, MAPPED, REPACKED, Footprints
from worker.backend.llama.model import LlamaModel
from worker.backend.memory_plan import MIB, MemoryPlanner
from worker.config import Caching, WorkerConfig


@pytest.fixture(scope="module")
def footprints():
    with closing(Footprints()) as footprints:
        yield footprints


@pytest.fixture(scope="module")
def deep_model(tiny_model, tmp_path_factory):
    """28 layers, with 2 KV heads of 128."""
    path = tmp_path_factory.mktemp("deep") / "deep.gguf"
    return write_gguf(path, "grouped-query", tiny_model, layers=28, head=128)


def reported_mib(config):
    lines, function, data = [], llama_cpp.llama_log_callback(), ctypes.c_void_p()
    collect = llama_cpp.llama_log_callback(lambda level, text, data: lines.append(text))
    llama_cpp.llama_log_get(ctypes.byref(function), ctypes.byref(data))
    llama_cpp.llama_log_set(collect, None)
    try:
        LlamaModel(config).close()
    finally:
        llama_cpp.llama_log_set(function, data)
    sizes = Counter()
    for what, mib in re.findall(rb"(model|KV|RS) buffer size = +([\d.]+) MiB", b"".join(lines)):
        sizes["weights" if what == b"model" else "kv"] += float(mib)
    return sizes


def planned_mib(footprints, config):
    parts = sum(footprints.of(config).values()) / MIB
    return {"weights": parts[[MAPPED, COPIED, REPACKED]].sum(), "kv": parts[KV]}


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0"])
def test_weights_and_kv_are_within_5_percent_of_llama_cpps_report(kind, small_model, footprints):
    config = model_config(small_model, cells=3000, key_type=kind, value_type=kind)
    assert planned_mib(footprints, config) == pytest.approx(reported_mib(config), rel=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_other_architectures_are_within_5_percent_too(kind, tiny_model, tmp_path, footprints):
    path = write_gguf(tmp_path / "model.gguf", kind, tiny_model, layers=8)
    config = model_config(path, cells=4096, caches_prompts=True, rollback_states=3)
    assert planned_mib(footprints, config) == pytest.approx(reported_mib(config), rel=0.05)


def test_a_dry_run_without_the_vocabulary_gives_the_same_sizes(small_model):
    with closing(Footprints()) as footprints:
        first, later = (footprints.of(model_config(small_model, gpu_layers=n)) for n in (1, 2))
    assert list(later["CPU"]) == list(first["CPU"])


@pytest.mark.parametrize(
    ("flags", "mib"), [((), "896"), (("-ctkd", "q8_0", "-ctvd", "q8_0"), "476")]
)
def test_the_command_prints_the_draft_models_kv_size(flags, mib, tiny_model, deep_model):
    result = run_paceline("plan", "-m", tiny_model, "-md", deep_model, "-c", 32768, *flags)
    (draft,) = (line.split() for line in result.stdout.splitlines() if " draft " in line)
    assert (result.returncode, draft[-3]) == (0, mib)
    assert "The largest context that fits is -c" in result.stdout


def worker_config(target, draft):
    return WorkerConfig(
        model_name="m",
        target=target,
        draft=draft,
        drafting=None,
        caching=Caching(),
        costs_folder="",
    )


def test_each_remedy_fits_and_no_larger_context_does(tiny_model, deep_model, footprints):
    planner = MemoryPlanner(footprints, Machine({"CPU": 1100 * MIB}))
    target, draft = model_config(tiny_model, cells=32768), model_config(deep_model, cells=0)
    plan = planner.plan(worker_config(target, draft))
    assert plan.overfull == ["CPU"]
    assert {"-ctkd q8_0 -ctvd q8_0", "--speculate off"} < set(plan.remedies)
    assert not any(flags.startswith("-ub") for flags in plan.remedies)
    most = {flags.split()[0]: flags.split()[1] for flags in plan.remedies}
    for more, overfull in ((0, []), (256, ["CPU"])):
        smaller = replace(target, cells=int(most["-c"]) + more)
        assert planner.plan(worker_config(smaller, draft)).overfull == overfull
        smaller = replace(draft, cells=int(most["-cd"]) + more)
        assert planner.plan(worker_config(target, smaller)).overfull == overfull


@pytest.mark.parametrize("command", ["plan", "worker"])
def test_a_context_beyond_any_machine_is_refused_with_one_that_fits(
    command, deep_model, redis_server
):
    result = run_paceline(command, "-m", deep_model, "-c", 2**30, "--redis-url", redis_server.url)
    assert result.returncode == {"plan": 1, "worker": 2}[command]
    assert re.search(r"will not fit, as CPU lacks [\d,]+ MiB: .*`-c \d+`", result.stderr)
