"""Resolves a reference to a GGUF file: as it is, downloaded, or converted."""

import hashlib
import logging
from functools import partial
from pathlib import Path

from common.errors import SetupError
from common.gguf_header import GgufHeader
from paceline.models.cache import ModelCache
from paceline.models.convert import Checkpoint
from paceline.models.hub import HubRepository
from paceline.models.reference import Folder, GgufFile, Reference, Repository
from worker.llama.quantize import QUANTS, quantize

CONVERTED_QUANT = "Q8_0"
_DESCRIPTION_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "model.safetensors.index.json"),
)

log = logging.getLogger(__name__)


def pull(reference: Reference, cache_dir: Path) -> Path:
    """The path of a whole GGUF file. A cached model needs no network."""
    cache = ModelCache(cache_dir)
    match reference:
        case GgufFile(path):
            pass
        case Folder(folder, quant):
            quant = _convertible(quant)
            make = partial(_convert, folder, reference.name, quant)
            path = cache.get(f"{folder}@{_fingerprint(folder)}:{quant}", make)
        case Repository(repository, quant):
            path = cache.get(f"{repository}:{quant or 'default'}", partial(_fetch, reference))
    GgufHeader.read(path)
    return path


def _fetch(reference: Repository, scratch: Path) -> Path:
    repository = HubRepository(reference.id)
    if files := repository.gguf_files(reference.quant):
        log.info("downloading %s from %s", files[0], reference.id)
        return repository.download(files)
    if "config.json" not in repository.files or not any(
        file.endswith(".safetensors") for file in repository.files
    ):
        ggufs = ", ".join(file for file in repository.files if file.endswith(".gguf"))
        if ggufs:
            raise SetupError(f"{reference.id} has no {reference.quant} GGUF; it has: {ggufs}")
        raise SetupError(f"{reference.id} has neither a GGUF nor safetensors weights")
    quant = _convertible(reference.quant)
    # The small files tell whether the model can be converted, before gigabytes are fetched.
    described = [file for file in _DESCRIPTION_FILES if file in repository.files]
    folder = repository.download(described).parent
    checkpoint = Checkpoint(folder, reference.name)
    log.info("downloading the weights of %s", reference.id)
    repository.download(checkpoint.weight_files)
    return _write(checkpoint, quant, scratch)


def _convert(folder: Path, name: str, quant: str, scratch: Path) -> Path:
    return _write(Checkpoint(folder, name), quant, scratch)


def _write(checkpoint: Checkpoint, quant: str, scratch: Path) -> Path:
    exact, quantized = scratch / "exact.gguf", scratch / "quantized.gguf"
    log.info("converting %s to GGUF, once", checkpoint.name)
    checkpoint.write_gguf(exact)
    pace = "about 20 s" if quant == CONVERTED_QUANT else "up to 90 s"
    log.info("quantizing to %s: %s per billion parameters on two cores", quant, pace)
    quantize(exact, quantized, quant)
    return quantized


def _convertible(quant: str | None) -> str:
    if quant is not None and quant not in QUANTS:
        raise SetupError(f"cannot convert to {quant}; choose from {', '.join(QUANTS)}")
    return quant or CONVERTED_QUANT


def _fingerprint(folder: Path) -> str:
    """Changes when one of the folder's files does."""
    files = [*folder.glob("*.safetensors"), *(folder / name for name in _DESCRIPTION_FILES)]
    facts = sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.exists())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]
