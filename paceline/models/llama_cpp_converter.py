"""Converts a checkpoint of any architecture that llama.cpp knows, with llama.cpp's own converter.

It needs PyTorch and transformers, the `convert` extra, and runs in a child process.
"""

import json
import logging
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from paceline.models import llama_cpp_child
from paceline.models.convert_tokenizer import read_json

INDEX = "model.safetensors.index.json"

_DIRECT_QUANTS = ("F32", "F16", "BF16", "Q8_0")  # the converter writes these by itself
_DESCRIPTION_SUFFIXES = (".json", ".jsonl", ".jinja", ".txt", ".model", ".tiktoken", ".model.v3")
_TEMPLATE_FOLDER = "additional_chat_templates"
# sentence-transformers keeps each step after the transformer in a folder, such as 1_Pooling.
_MODULE_CONFIG = re.compile(r"\d+_\w+/config\.json")
_DENSE_WEIGHTS = re.compile(r"\d+_Dense/model\.safetensors")
_README = "README.md"

log = logging.getLogger(__name__)


def require_extra(name: str, reason: str) -> None:
    """Says how to install the extra if it is missing. `reason` is why the model needs it."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise SetupError(
            f"{name} needs llama.cpp's converter, since {reason}; use a GGUF of it, or run: "
            f"{shlex.quote(sys.executable)} -m pip install 'paceline[convert]'"
        )


def description_files(files: Iterable[str]) -> list[str]:
    """Picks the files that describe a model and its tokenizer. None is code or a pickle."""
    return [
        file
        for file in files
        if (file.endswith(_DESCRIPTION_SUFFIXES) and _folder_of(file) in ("", _TEMPLATE_FOLDER))
        or _MODULE_CONFIG.fullmatch(file)
        or file == _README
    ]


class LlamaCppCheckpoint:
    """A model's folder, of which the converter sees only descriptions and safetensors."""

    def __init__(self, folder: Path, name: str, files: list[str], converter: Path) -> None:
        """`files` are all the checkpoint's, of which the weights need not be in `folder` yet."""
        self.name = name
        self._folder, self._converter = folder, converter
        # Only its README tells Qwen3-Reranker from a chat model.
        is_qwen3 = str(self._config().get("model_type")).startswith("qwen3")
        self._descriptions = [f for f in description_files(files) if is_qwen3 or f != _README]
        index = read_json(folder / INDEX).get("weight_map")
        named = map(str, index.values()) if isinstance(index, dict) else ()
        found = (file for file in files if file.startswith("model") and "/" not in file)
        self.weight_files = sorted(set(named) or filter(_is_safetensors, found))
        if not self.weight_files or not all(map(_is_safetensors, self.weight_files)):
            raise SetupError(
                f"cannot convert {name}: its weights are not safetensors files in its own folder, "
                "and pickles are never loaded"
            )
        self._dense_files = sorted(filter(_DENSE_WEIGHTS.fullmatch, files))
        self.weight_files += self._dense_files

    def check(self, quant: str, scratch: Path) -> None:
        """Refuses what is sure to fail, before the weights are downloaded."""
        self._check_quant(quant)
        files = [file for file in self._descriptions if file != INDEX]
        with self._staged(files, scratch) as folder:
            status, reason = self._run(folder, "--vocab-only", "--outfile", "vocabulary.gguf")
        if status == llama_cpp_child.REFUSED_STATUS:  # any other failure may be for lack of weights
            raise self._failure(reason)

    def write_gguf(self, path: Path, quant: str) -> bool:
        """Writes the GGUF. Returns whether it has the type `quant`, or must still be quantized."""
        self._check_quant(quant)
        is_direct = quant in _DIRECT_QUANTS
        # With `auto`, FP8 weights would keep a type that cannot be quantized.
        is_half = self._config().get("dtype", self._config().get("torch_dtype")) == "float16"
        kind = quant.lower() if is_direct else "f16" if is_half else "bf16"
        with self._staged([*self._descriptions, *self.weight_files], path.parent) as folder:
            dense = ["--sentence-transformers-dense-modules"] if self._dense_files else []
            status, reason = self._run(folder, "--outtype", kind, "--outfile", "model.gguf", *dense)
            if status:
                raise self._failure(reason)
            self._check_dense_layers(folder / "model.gguf")
            (folder / "model.gguf").replace(path)
        return is_direct

    def write_projector(self, path: Path) -> None:
        """Writes the vision encoder and its projector, in F16."""
        with self._staged([*self._descriptions, *self.weight_files], path.parent) as folder:
            options = "--mmproj", "--outtype", "f16", "--outfile", "mmproj.gguf"
            status, reason = self._run(folder, *options)
            if status:
                raise self._failure(reason)
            (folder / "mmproj.gguf").replace(path)

    def _check_dense_layers(self, path: Path) -> None:
        """Refuses a GGUF whose vectors would not be the model's."""
        if not any(file.endswith("_Dense/config.json") for file in self._descriptions):
            return
        if not any(each.name.startswith("dense_") for each in GgufHeader.read(path).tensors):
            raise self._failure("it leaves out the dense layers that follow the pooling")

    def _config(self) -> dict[str, object]:
        return read_json(self._folder / "config.json")

    def _check_quant(self, quant: str) -> None:
        packing = json.dumps(self._config().get("quantization_config")).lower()
        if "fp4" in packing and quant not in _DIRECT_QUANTS:
            raise SetupError(
                f"cannot convert {self.name} to {quant}: its weights have 4 bits already, "
                "and are kept so if no quant is named"
            )

    @contextmanager
    def _staged(self, files: list[str], scratch: Path) -> Iterator[Path]:
        """Yields a new folder whose `checkpoint` has links to `files`, and nothing else."""
        with TemporaryDirectory(dir=scratch) as folder:
            for file in files:
                if not (self._folder / file).is_file():
                    raise SetupError(f"{self._folder / file} is missing")
                link = Path(folder, "checkpoint", file)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to((self._folder / file).absolute())
            yield Path(folder).resolve()

    def _run(self, folder: Path, *arguments: str) -> tuple[int, str]:
        """Runs the converter in a staged folder. Returns its status, and why it failed."""
        # With a hub cache of its own, it finds neither the user's token nor another repository.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(
                ("HF_", "HUGGING", "TRANSFORMERS_", "PACELINE_", "NO_LOCAL_GGUF")
            )
        }
        environment |= {"HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
        environment |= {"TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore"}
        command = [sys.executable, "-P", llama_cpp_child.__file__, str(self._converter)]
        command += [str(folder / "checkpoint"), f"--model-name={self.name}", *arguments]
        with subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,  # it stays open, and the child ends when it closes
            stdout=subprocess.PIPE,
            stderr=None if sys.stderr.isatty() else subprocess.DEVNULL,  # a progress bar
            errors="replace",
        ) as child:
            assert child.stdout
            output, status = child.stdout.read().strip(), child.wait()
        log.debug("llama.cpp's converter ended with status %d: %s", status, output)
        if status < 0:
            return status, f"it was ended by signal {-status}, perhaps for lack of memory"
        reason = output.rpartition("\n")[2].replace(str(folder / "checkpoint"), str(self._folder))
        return status, reason[:400]

    def _failure(self, reason: str) -> SetupError:
        return SetupError(
            f"llama.cpp's converter cannot convert {self.name}, so a GGUF is needed: {reason}"
        )


def _folder_of(file: str) -> str:
    return file.rpartition("/")[0]


def _is_safetensors(file: str) -> bool:
    path = PurePosixPath(file)
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts
