"""Which GPUs are used, and the real 135M on RPC devices, which take llama.cpp's GPU path."""

import logging
import subprocess
import sys
from contextlib import closing

import llama_cpp
import psutil
import pytest

from common.errors import SetupError
from common.model_file import vocabulary
from paceline.memory_report import make_plan
from paceline.settings.build_worker_config import worker_config
from tests.support.architectures import WITH_EXPERTS, write_gguf
from tests.support.greedy import assert_greedy, cpu_model
from tests.support.processes import ROOT
from tests.support.rpc import connected, endpoints, rpc_servers
from tests.support.scripted_worker import load_vocabulary
from tests.support.settings import settings
from worker.backend.llama import devices, kernels
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span

PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def running():
    with rpc_servers(2, logs_buffers=True) as servers:
        yield servers


@pytest.fixture
def servers(running):
    with connected(running):
        yield running


@pytest.fixture
def load(servers, cleanup, tmp_path):
    """Returns a function that plans and loads a target as a worker would, from its flags."""

    def load(path, line):
        given = settings(f"-m {path} --rpc {endpoints(servers)} -t 1 -c 2048 -ub 32 {line}")
        plan = make_plan(worker_config(given, tmp_path), [given])
        return plan, cleanup.enter_context(closing(LlamaModel(plan.config.target)))

    return load


@pytest.fixture(scope="module")
def on_cpu(small_model):
    with cpu_model(small_model) as model:
        yield model


def greedy(model, prompt, length=10):
    tokens, position = list(prompt), 0
    for _ in range(length):
        logits = model.decode([Span(0, position, tokens[position:], 1)])
        position = len(tokens)
        tokens.append(int(logits[0].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("line", "has_cpu_weights", "tolerance"),
    [
        ("-ngl all -ts 3,1", False, 0.05),
        ("-ngl 12 -dev RPC1", True, 0.05),
        (r"-ngl all -ts 1,0 -ot blk\.1\d\.ffn_=CPU,blk\.2\d\.ffn_=RPC1", True, 0.05),
        ("-ngl 20 -ts 1,1 -ctk q8_0 -ctv q8_0", True, 0.05),
        ("-ngl all -sm none -mg 1 -nkvo", False, 0.05),
        ("-ngl all -sm tensor", False, 0.15),  # a dry run does not say what each GPU repeats
    ],
)
def test_a_placed_model_writes_the_cpus_text_in_the_planned_memory(
    load, servers, small_model, on_cpu, line, has_cpu_weights, tolerance
):
    plan, model = load(small_model, line)
    prompt = load_vocabulary(small_model)[1].tokenize(PROMPT, parse_control=True)
    assert_greedy(on_cpu, prompt, greedy(model, prompt))

    planned = {device: parts.sum() for device, parts in plan.sizes["target"].items()}
    held = {f"RPC{n}": server.allocated_bytes() for n, server in enumerate(servers)}
    assert sum(held.values()) > 50 * 2**20
    assert {device: planned.get(device, 0) for device in held} == pytest.approx(held, rel=tolerance)
    assert model.repacked_bytes == pytest.approx(plan.repacked_bytes, rel=0.05)
    uses_kernels = has_cpu_weights and kernels.in_use(plan.config.target.placement)
    assert (model.repacked_bytes > 0) == uses_kernels
    for server in servers:  # none has opened a port for its peers
        connections = psutil.Process(server.process.pid).net_connections()
        assert len({each.laddr for each in connections}) == 1


@pytest.mark.parametrize("kind", WITH_EXPERTS)
def test_a_split_sequence_is_saved_and_restored_in_each_architecture(
    load, tiny_model, tmp_path, kind
):
    path = write_gguf(tmp_path / "model.gguf", kind, tiny_model, layers=4)
    plan, model = load(path, "-ngl 4 -ts 1,1 -cmoe")
    tokens = list(range(10, 30))
    model.decode([Span(0, 0, tokens[:-1], 1)])
    state = model.memory.save(0)
    model.memory.clear()
    model.memory.restore(1, state)
    with cpu_model(path) as reference:
        expected = reference.decode([Span(0, 0, tokens, 1)])
        assert model.decode([Span(1, 19, tokens[-1:], 1)]) == pytest.approx(expected, abs=0.02)
    assert plan.sizes["target"].keys() == {"CPU", "RPC0", "RPC1"}


def test_gpus_that_cannot_split_rows_split_layers(load, servers, tiny_model, caplog):
    load(tiny_model, "-ngl all -sm row -ts 1,1")
    assert all(server.allocated_bytes() for server in servers)
    assert caplog.text.count("lack -sm row") == 1


@pytest.mark.parametrize("line", ["-dev RPC0", "-sm none"])
def test_a_gpu_that_is_not_used_is_never_asked_for_its_memory(load, servers, tiny_model, line):
    """On CUDA, that question opens a context."""
    before = [server.output.count("GET_DEVICE_MEMORY") for server in servers]
    load(tiny_model, line)
    after = [server.output.count("GET_DEVICE_MEMORY") for server in servers]
    assert (after[0] > before[0], after[1] > before[1]) == (True, False)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-dev RPC2", "no device 'RPC2'; this build has: RPC0, RPC1"),
        ("-dev RPC0,RPC1 -ts 1,1,1", "-ts has 3 parts"),
        ("-dev RPC0,RPC1 -sm none -mg 2", "-mg 2 counts from 0"),
        ("-dev RPC0 -ot ffn_up=RPC1", "-ot names RPC1, but the model's devices are: RPC0, CPU"),
        ("-sm tensor -fa off", "requires flash_attn"),
    ],
)
def test_a_placement_that_cannot_be_is_refused(load, tiny_model, line, expected):
    with pytest.raises(SetupError, match=expected):
        load(tiny_model, line)


@pytest.mark.parametrize(
    ("found", "expected", "asks_for_ids"),
    [
        ("CUDA0:a CUDA1:b", "CUDA0 CUDA1", False),
        ("Vulkan0:integrated Vulkan1:a", "Vulkan1", False),
        ("CUDA0:a Vulkan0:integrated Vulkan1:a Vulkan2:b", "CUDA0 Vulkan2", True),
        ("CUDA0: Vulkan0:", "CUDA0 Vulkan0", True),
        ("ROCm0:integrated ROCm1:integrated Vulkan0:integrated", "ROCm0 ROCm1", False),
        ("", "", False),
    ],
)
def test_integrated_and_duplicate_gpus_are_left_out(found, expected, asks_for_ids):
    pairs, asked = [word.split(":") for word in found.split()], []
    gpus = [
        devices.Gpu(name, handle, backend=ord(name[0]), is_integrated=place == "integrated")
        for handle, (name, place) in enumerate(pairs)
    ]
    chosen = devices.worth_using(gpus, lambda n: asked.append(n) or pairs[n][1].encode() or None)
    assert ([gpu.name for gpu in chosen], bool(asked)) == (expected.split(), asks_for_ids)


def test_a_tokenizer_starts_no_backend(tiny_model):
    """With lazy binding, the dynamic linker logs the first call of each function."""
    script = (
        "import ctypes, os, sys, pathlib\n"
        "ctypes.CDLL(None).dlopen(os.fsencode(sys.argv[2]), os.RTLD_LAZY)\n"
        "import common.model_file.vocabulary as v\n"
        "v.Vocabulary(v.GgufHeader.read(pathlib.Path(sys.argv[1])))\n"
        "print('TOKENIZER LOADED', file=sys.stderr, flush=True)\n"
        "v.start_backends()"
    )
    library = llama_cpp.llama_cpp._lib._name
    command = ["env", "LD_DEBUG=bindings", sys.executable, "-c", script, tiny_model, library]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    before, after = done.stderr.split("TOKENIZER LOADED")
    assert ["`ggml_backend_rpc_reg'" in part for part in (before, after)] == [False, True]


def test_llama_cpps_warnings_are_shown_once_for_each_kind(caplog):
    for layer in range(3):
        vocabulary._record(3, b"test: layer %d is odd\n" % layer, None)
    vocabulary._record(3, b"test: ********\n", None)
    vocabulary._record(3, b"test: possible training context overflow\n", None)
    vocabulary._record(2, b"test: all is well\n", None)
    shown = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert shown == ["llama.cpp: test: layer 0 is odd"]


def test_a_backend_that_fails_to_start_is_a_warning(caplog, monkeypatch):
    def fail():
        vocabulary._record(4, b"ggml_cuda_init: failed to initialize CUDA: old driver\n", None)

    monkeypatch.setattr("llama_cpp.llama_backend_init", fail)
    vocabulary.start_backends.__wrapped__()
    assert "failed to initialize CUDA: old driver" in caplog.text
    assert vocabulary.take_llama_error() == "llama.cpp gave no reason"
