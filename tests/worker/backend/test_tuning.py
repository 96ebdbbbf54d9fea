"""The flags that change what a model computes, judged by a plain NumPy forward pass."""

from contextlib import closing

import gguf
import llama_cpp
import numpy as np
import pytest

from common.errors import SetupError
from paceline.models.pull import pull
from paceline.models.reference import parse_reference
from paceline.settings.build_worker_config import worker_config
from tests.support.checkpoints import forward, write_checkpoint
from tests.support.settings import settings
from tests.support.shards import split_gguf
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span

TEXT = list(range(5, 45))


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "model")


@pytest.fixture
def logits(checkpoint, tmp_path):
    def compute(line):
        exact = f"-m {tmp_path}/model:F32 -ctk f32 -ctv f32 -fa off -c 512"
        config = worker_config(settings(f"{exact} {line}"), tmp_path)
        with closing(LlamaModel(config.target)) as model:
            return np.array(model.decode([Span(0, 0, TEXT, len(TEXT))]))

    return compute


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=0.02)


def write_adapter(path, architecture="llama"):
    """Writes a LoRA adapter for the first layer's `ffn_down`, and returns what it adds to that."""
    rng = np.random.default_rng(0)
    a, b = (rng.normal(0, 0.1, shape).astype(np.float32) for shape in ((4, 256), (128, 4)))
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 4)
    writer.add_tensor("blk.0.ffn_down.weight.lora_a", a)
    writer.add_tensor("blk.0.ffn_down.weight.lora_b", b)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return b @ a


@pytest.mark.parametrize(
    ("line", "scale"),
    [("--lora FILE", 1), ("--lora-scaled FILE:-0.5", -0.5), ("--lora FILE --lora FILE", 2)],
)
def test_an_adapter_is_added_at_its_scale(checkpoint, logits, tmp_path, line, scale):
    config, weights = checkpoint
    change = write_adapter(tmp_path / "a:b.gguf")
    weights["model.layers.0.mlp.down_proj.weight"] += scale * change
    found = logits(line.replace("FILE", f"{tmp_path}/a:b.gguf"))
    assert_close(found, forward(config, weights, TEXT))
    assert np.abs(found - logits("")).max() > 0.2


def test_an_adapter_for_another_model_is_refused(logits, tmp_path):
    write_adapter(tmp_path / "a.gguf", "qwen2")
    with pytest.raises(SetupError, match=r"cannot apply the adapter .*arch"):
        logits(f"--lora {tmp_path}/a.gguf")


@pytest.mark.parametrize(
    ("line", "change"),
    [
        ("--rope-freq-base 500", {"rope_theta": 500.0}),
        ("--rope-scale 4", {"rope_scaling": {"rope_type": "linear", "factor": 4}}),
        (
            "--rope-scaling linear --rope-freq-scale 0.5",
            {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        ),
        ("--rope-scaling none --rope-scale 4", {}),
        ("-ot ffn=CPU -cmoe -sm none -nkvo --no-mmap -tb 1", {}),
    ],
)
def test_rope_follows_the_flags_and_placement_changes_nothing(checkpoint, logits, line, change):
    config, weights = checkpoint
    assert_close(logits(line), forward(config | change, weights, TEXT))


def test_placement_flags_reach_llama_cpp(logits, monkeypatch):
    """On a CPU they change no result, so this inspects llama.cpp's parameters."""
    seen = []
    for name in ("llama_model_load_from_file", "llama_init_from_model"):
        real = getattr(llama_cpp, name)
        monkeypatch.setattr(llama_cpp, name, lambda a, p, real=real: seen.append(p) or real(a, p))
    logits("-sm none --no-mmap -cmoe -nkvo -t 1 -tb 2")
    model, context = seen[-2:]
    assert model.split_mode == llama_cpp.LLAMA_SPLIT_MODE_NONE
    assert model.load_mode == llama_cpp.LLAMA_LOAD_MODE_NONE
    assert model.tensor_buft_overrides
    assert (context.offload_kqv, context.n_threads, context.n_threads_batch) == (False, 1, 2)


def test_yarn_is_not_linear_scaling(logits):
    yarn = logits("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 128")
    assert np.abs(yarn - logits("--rope-scale 4")).max() > 0.2
    assert np.abs(yarn - logits("--rope-scaling yarn --rope-scale 4")).max() > 0.2


def test_a_split_model_computes_what_the_whole_does(logits, tmp_path):
    whole = pull(parse_reference(f"{tmp_path}/model:F32"), tmp_path)
    assert_close(logits(f"-m {split_gguf(whole, tmp_path, 3)[1]}"), logits(""))
