"""What llama.cpp's converter is given, and what it is kept from doing.

PyTorch is not installed for these tests, so a few lines stand in for the converter, and do what a
library under it might. `tests/convert_extra` runs the real one.
"""

import json
import pickle
import re
import sys
from pathlib import Path

import pytest

from common.errors import SetupError
from paceline.models import llama_cpp_converter, llama_cpp_source
from tests.support.checkpoints import write_checkpoint

PREAMBLE = """
import os, pathlib, pickle, runpy, shutil, socket, sys, torch, transformers
folder = pathlib.Path(sys.argv[1])
"""
TRANSFORMERS = """
class AutoTokenizer:
    def from_pretrained(mark, trust_remote_code):
        if not trust_remote_code:
            raise ValueError("Please pass the argument `trust_remote_code=True`")
        open(mark, "w")
"""


class LeavesAMark:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return open, (self._path, "w")


@pytest.fixture
def folder(tmp_path):
    """A checkpoint whose code and pickles would make the file `mark` beside it."""
    folder = tmp_path / "model"
    write_checkpoint(folder, architectures=["OtherForCausalLM"])
    code, pickled = f"open({str(tmp_path / 'mark')!r}, 'w')", LeavesAMark(tmp_path / "mark")
    for name in ("own.py", "code.txt"):
        (folder / name).write_text(code)
    for name in ("pytorch_model.bin", "pickle.model"):
        (folder / name).write_bytes(pickle.dumps(pickled))
    return folder


@pytest.fixture
def convert_with(tmp_path, folder, fetch, monkeypatch):
    source = tmp_path / "source"
    source.mkdir()
    (source / "torch.py").write_text("def load(path): pass")
    (source / "transformers.py").write_text(TRANSFORMERS)
    monkeypatch.syspath_prepend(source)
    monkeypatch.setattr(llama_cpp_source, "_KEPT_BY_BUILD", source)

    def convert(script, quant="Q8_0"):
        (source / llama_cpp_source.CONVERTER).write_text(PREAMBLE + script)
        return fetch(f"{folder}:{quant}")

    return convert


def test_without_the_extra_one_line_says_how_to_install_it(folder, fetch, monkeypatch):
    monkeypatch.setattr(llama_cpp_converter, "find_spec", lambda name: None)
    with pytest.raises(SetupError) as refusal:
        fetch(str(folder))
    assert re.fullmatch(
        r"model needs llama.cpp's converter, since its architecture is OtherForCausalLM, .*"
        r"python\S* -m pip install 'paceline\[convert]'",
        str(refusal.value),
    )


def test_the_converter_sees_only_data_files_and_no_token(
    convert_with, tmp_path, weights, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    (tmp_path / "result").write_bytes(weights)
    script = f"""
print(*sorted(os.listdir(folder)), os.environ.get("HF_TOKEN"), file=open("{tmp_path}/seen", "w"))
shutil.copy("{tmp_path}/result", sys.argv[sys.argv.index("--outfile") + 1])
"""
    assert convert_with(script).read_bytes() == weights
    assert (tmp_path / "seen").read_text().split() == [
        *("code.txt", "config.json", "model.safetensors", "pickle.model", "tokenizer.model"),
        *("tokenizer_config.json", "None"),
    ]
    assert len(convert_with(script, "Q4_0").read_bytes()) < len(weights) / 4


def test_an_embedding_model_brings_its_modules_and_may_not_lose_them(
    convert_with, fetch, folder, tmp_path, weights
):
    (folder / "config.json").write_text('{"architectures": ["BertModel"], "model_type": "bert"}')
    (tmp_path / "result").write_bytes(weights)
    script = f"""
seen = [path.relative_to(folder) for path in folder.glob("*/*")]
print(*sorted(seen), *sys.argv[3:], file=open("{tmp_path}/seen", "w"))
shutil.copy("{tmp_path}/result", sys.argv[sys.argv.index("--outfile") + 1])
"""
    for file in ("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"):
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text("{}")
    (folder / "2_Dense/own.py").touch()
    with pytest.raises(SetupError, match="leaves out the dense layers"):
        convert_with(script)
    with pytest.raises(SetupError):
        fetch(str(folder))
    assert (tmp_path / "seen").read_text().split() == [
        *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
        *("--outtype", "f16", "--outfile", "model.gguf", "--sentence-transformers-dense-modules"),
    ]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("transformers.AutoTokenizer.from_pretrained(MARK, trust_remote_code=True)", "needs code"),
        ("runpy.run_path(str(folder / 'code.txt'))", "needs code"),
        ("pickle.loads((folder / 'pickle.model').read_bytes())", "needs a pickle"),
        ("torch.load(folder / 'pickle.model')", "needs a pickle"),
        ("socket.create_connection(('127.0.0.1', PORT))", "another repository"),
        ("import logging; logging.error('Model X is unknown'); sys.exit(1)", "Model X is unknown"),
        ("{}['rope']", "KeyError: 'rope'"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
    ],
)
def test_code_and_pickles_are_refused_and_a_failure_names_its_cause(
    convert_with, tmp_path, host, script, reason
):
    names = f"MARK, PORT = '{tmp_path}/mark', {host.url.rpartition(':')[2]}\n"
    with pytest.raises(SetupError, match=f"cannot convert model, so a GGUF is needed: .*{reason}"):
        convert_with(names + script)
    assert not (tmp_path / "mark").exists()
    assert [path.suffix for path in (tmp_path / "cache/models").iterdir()] in ([], [".lock"])


@pytest.mark.parametrize("file", ["pytorch_model.bin", "../model.safetensors", "/x.safetensors"])
def test_an_index_may_name_only_the_checkpoints_own_safetensors(convert_with, folder, file):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file}}))
    with pytest.raises(SetupError, match="not safetensors files in its own folder"):
        convert_with("")


def test_weights_of_four_bits_are_not_quantized_again(convert_with, folder):
    write_checkpoint(folder, quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(SetupError, match="to Q4_K_M: its weights have 4 bits already"):
        convert_with("", "Q4_K_M")


def test_the_pinned_converter_trusts_remote_code_only_where_that_is_turned_off():
    modules = Path(sys.prefix, "share/llama.cpp/conversion").glob("*.py")
    lines = (line.partition("#")[0] for path in modules for line in path.read_text().splitlines())
    trusting = [line for line in lines if re.search("trust_remote_code(?!=False)", line)]
    assert trusting
    assert all("AutoTokenizer.from_pretrained(" in line for line in trusting)
