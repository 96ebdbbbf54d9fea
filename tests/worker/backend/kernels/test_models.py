"""Whole models on the kernels, and what happens without them."""

import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing

import numpy as np
import psutil
import pytest

from benchmarks.kernels.quality import divergence, log_probabilities
from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import Vocabulary
from tests.conftest import SMALL, pull_model
from tests.support.architectures import WITH_EXPERTS, write_gguf
from tests.support.checkpoints import model_config
from tests.support.processes import ROOT, SMALL_BATCHES, Server, environment, run_paceline
from tests.support.requests import Stream, chat
from tests.support.waiting import wait_for
from worker.backend.fit.budget import Machine
from worker.backend.kernels import build
from worker.backend.llama.footprint import Footprints
from worker.backend.llama.model import LlamaModel
from worker.backend.llama.quantize import quantize
from worker.backend.memory_plan import MIB, MemoryPlanner
from worker.config import Caching, Placement, WorkerConfig


@pytest.mark.model
@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
def test_a_real_model_differs_from_llama_cpp_about_as_it_does_from_itself(kernels, quant):
    path = pull_model(f"{SMALL}:{quant}")
    text = (ROOT / "LICENSE").read_text()
    tokens = Vocabulary(GgufHeader.read(path)).tokenize(text, parse_control=False)[:128]
    config = model_config(path)
    stock = log_probabilities(config, None, tokens, 128)
    own_difference = divergence(stock, log_probabilities(config, None, tokens, 1))
    for name in kernels.instruction_sets:
        ours = log_probabilities(config, name, tokens, 9)
        assert 0 < divergence(stock, ours) < 2 * own_difference


@pytest.mark.parametrize(
    ("kind", "cache"), [*((kind, "f16") for kind in WITH_EXPERTS), ("sliding-window", "q8_0")]
)
def test_other_architectures_agree_with_llama_cpp(kernels, tiny_model, tmp_path, kind, cache):
    head = 16 if kind == "hybrid" else 32
    quantize(write_gguf(tmp_path / "f32", kind, tiny_model, head=head), tmp_path / "q8", "Q8_0")
    config = model_config(tmp_path / "q8", key_type=cache, value_type=cache)
    tokens = np.random.default_rng(0).integers(200, size=70).tolist()
    stock = log_probabilities(config, None, tokens, 7)
    assert (
        0
        < divergence(stock, log_probabilities(config, kernels.instruction_sets[0], tokens, 7))
        < 0.02
    )


def resident_bytes(path):
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))


@pytest.mark.parametrize("is_locked", [False, True])
def test_the_file_does_not_stay_resident_beside_repacked_weights(small_model, tmp_path, is_locked):
    path = shutil.copy(small_model, tmp_path / "own.gguf")  # no other test has this one mapped
    with closing(LlamaModel(model_config(path, placement=Placement(is_locked=is_locked)))):
        assert resident_bytes(path) < 0.3 * path.stat().st_size
    with closing(LlamaModel(model_config(path, placement=Placement(repacks=False)))):
        assert resident_bytes(path) > 0.9 * path.stat().st_size


def repacked_mib(plan):
    (target,) = (line.split() for line in plan.splitlines() if " target " in line)
    return float(target[-4])


def test_the_plan_names_the_kernels_and_counts_their_memory(kernels, small_model, tiny_model):
    plan = run_paceline("plan", "-m", small_model).stdout
    assert f"CPU kernels: Paceline's, for {kernels.instruction_sets[0]}\n" in plan
    assert repacked_mib(plan) == pytest.approx(small_model.stat().st_size / MIB, rel=0.03)
    plan = run_paceline("plan", "-m", small_model, "--no-repack").stdout
    assert "CPU kernels: llama.cpp's, with no repacking (--no-repack)\n" in plan
    assert repacked_mib(plan) == 0
    assert "in attention only" in run_paceline("plan", "-m", tiny_model).stdout  # it is F32


def test_workers_share_mapped_weights_where_repacked_ones_would_not_fit(small_model):
    config = WorkerConfig(
        model_name="m",
        target=model_config(small_model),
        draft=None,
        drafting=None,
        caching=Caching(),
        costs_folder="",
    )
    with closing(Footprints()) as footprints:
        machines = [Machine({"CPU": 2100 * MIB}, workers=count) for count in (1, 4)]
        plans = [MemoryPlanner(footprints, machine).plan(config) for machine in machines]
    assert [plan.skips_repacking for plan in plans] == [False, True]
    assert [plan.config.target.placement.repacks for plan in plans] == [True, False]
    assert plans[1].overfull == []


def test_up_tells_all_its_workers_when_repacked_weights_would_not_fit(
    small_model, cleanup, tmp_path
):
    """Each worker would find room for itself alone."""
    (tmp_path / "sitecustomize.py").write_text(
        "import common.host.memory; common.host.memory.available_bytes = lambda: 1000 * 2**20"
    )
    flags = "-m", small_model, "-c", 512, "--speculate", "off", "--workers", 2, *SMALL_BATCHES
    server = Server("up", *flags, variables={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    cleanup.callback(server.close)
    assert "repacked weights would not fit 2 times" in server.output
    wait_for(lambda: server.output.count("with no repacking (--no-repack)") == 2)


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "were not built"), (b"damaged", "cannot be loaded: .*")]
)
def test_without_the_library_a_server_runs_on_llama_cpp_and_says_so_once(
    small_model, tmp_path, cleanup, content, reason
):
    shutil.copytree(ROOT / "worker", tmp_path / "worker", ignore=shutil.ignore_patterns("*.so"))
    if content:
        (tmp_path / build.LIBRARY.relative_to(ROOT)).write_bytes(content)
    variables = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    flags = ("-m", small_model, "--speculate", "off", *SMALL_BATCHES)
    server = Server("up", *flags, variables=variables)
    cleanup.callback(server.close)
    assert Stream(server, chat(max_tokens=5, ignore_eos=True)).finish().finish_reason == "length"
    (line,) = re.findall("CPU kernels: .*", server.output)
    assert re.search(f"llama.cpp's, which are slower; Paceline's {reason}", line)


@pytest.mark.slow
def test_a_package_is_built_without_the_kernels_where_they_do_not_compile(tmp_path):
    """It is built from the sdist, so the checkout's own library is left alone."""
    command = [sys.executable, "-m", "build", "--outdir", tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, env=environment(CXX="no-such-compiler"), capture_output=True, text=True
    )
    assert "kernels are left out: cannot run no-such-compiler" in done.stdout + done.stderr
    (wheel,) = tmp_path.glob("*-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]
