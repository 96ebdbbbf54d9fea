"""llama.cpp's real converter. It needs the `convert` extra, so `make test-convert` runs this."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from paceline.models import llama_cpp_source
from paceline.models.llama_cpp_source import find_converter
from tests.paceline.models.test_convert import convert, logits_of
from tests.paceline.models.test_hub import Hub
from tests.support.file_host import FileHost

SIZES = {"vocab_size": 49152, "hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
# The converter loads this architecture's tokenizer with `trust_remote_code=True`.
TRUSTING = "DreamModel"


def save_model(folder, tokenizer_folder, kind="qwen3", **sizes):
    """Saves a random model with SmolLM2's tokenizer, as transformers itself does."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes, initializer_range=0.05)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder / name, folder / name)
    return model


def change_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_another_architecture_gives_the_logits_of_transformers(tmp_path, small_checkpoint):
    model, tokens = save_model(tmp_path / "model", small_checkpoint), list(range(100, 160))
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    assert np.abs(logits_of(convert(tmp_path / "model"), tokens) - expected).max() < 0.01
    quantized = convert(tmp_path / "model", "Q4_K_M")
    assert GgufHeader.read(quantized).get("general.file_type") == 15
    assert np.corrcoef(logits_of(quantized, tokens).ravel(), expected.ravel())[0, 1] > 0.9


def test_a_repositorys_code_is_not_run_though_the_bare_converter_runs_it(
    tmp_path, small_checkpoint, monkeypatch
):
    folder, mark = tmp_path / "model", tmp_path / "mark"
    save_model(folder, small_checkpoint, "qwen2")
    change_json(folder / "config.json", architectures=[TRUSTING], model_type="Dream")
    classes = {"AutoTokenizer": ["own.OwnTokenizer", "own.OwnTokenizer"]}
    change_json(folder / "tokenizer_config.json", auto_map=classes, tokenizer_class="OwnTokenizer")
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    with pytest.raises(SetupError, match="it needs code from its repository, which is never run"):
        convert(folder)
    # A tokenizer that transformers has too is loaded without the repository's own.
    change_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert GgufHeader.read(convert(folder)).get("general.architecture") == "dream"
    assert not mark.exists()

    change_json(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    converter = find_converter(tmp_path, is_offline=True)
    subprocess.run([sys.executable, converter, folder, "--vocab-only"], capture_output=True)
    assert mark.exists()


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(
    tmp_path, small_checkpoint, cleanup
):
    save_model(tmp_path / "model", small_checkpoint)
    change_json(tmp_path / "model/config.json", architectures=["NextYearsModel"])
    host = FileHost(None)
    cleanup.callback(host.close)
    hub = Hub(host, tmp_path)
    hub.offer({file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()})
    assert "a GGUF is needed: Model NextYearsModel is not supported" in hub.pull("me/model").stderr
    assert not any(each.path.endswith(".safetensors") for each in host.requests)


@pytest.mark.timeout(600)
def test_an_install_without_the_source_fetches_the_converter_once(
    tmp_path, small_checkpoint, monkeypatch
):
    monkeypatch.setattr(llama_cpp_source, "_KEPT_BY_BUILD", tmp_path / "nowhere")
    with pytest.raises(SetupError, match="--offline forbids"):
        find_converter(tmp_path / "cache", is_offline=True)
    save_model(tmp_path / "model", small_checkpoint)
    assert GgufHeader.read(convert(tmp_path / "model")).get("general.architecture") == "qwen3"
    assert find_converter(tmp_path / "cache", is_offline=True).is_relative_to(tmp_path)
