"""Finds the projector with which a model sees images, wherever the model came from."""

import logging
import re
from functools import partial
from pathlib import Path

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from paceline.models.cache import PROJECTOR_FILE, ModelCache
from paceline.models.companions import PROJECTOR, pick_companion, pull_companion
from paceline.models.convert_tokenizer import read_json
from paceline.models.hub import downloaded_checkpoint
from paceline.models.listing import is_named_as_companion
from paceline.models.llama_cpp_converter import LlamaCppCheckpoint, require_extra
from paceline.models.llama_cpp_source import find_converter
from paceline.models.ollama import find_stored_projector
from paceline.models.pull import files_in, pull, source_of
from paceline.models.reference import Folder, GgufFile, Image, Reference, Repository
from paceline.settings.model import FetchSettings

# The parts of a file's name that do not tell one model from another.
_INCIDENTAL = re.compile(r"mmproj|model|gguf|ud|i1|b?fp?\d\d|(mxfp|[it]?q)\d\w*|\d{5}|of")

log = logging.getLogger(__name__)


def pull_projector(reference: Reference, cache_dir: Path, fetching: FetchSettings) -> Path:
    """Fetches the file that --mmproj names."""
    path = pull(reference, cache_dir, fetching)
    if not _encodes_images(path):
        raise SetupError(f"{path} is not a projector for images, which --mmproj takes", path)
    return path


def own_projector(
    reference: Reference, model: Path, cache_dir: Path, fetching: FetchSettings
) -> Path | None:
    """Finds, fetches or converts a pulled model's projector. The model serves text without one,
    so a failure is only logged."""
    try:
        path = _find(reference, model, cache_dir, fetching)
        return path if path and _encodes_images(path) else None
    except SetupError as error:
        message = "%s will take no images (a worker's --no-mmproj skips this): %s"
        log.warning(message, reference.name, error)
        return None


def _find(
    reference: Reference, model: Path, cache_dir: Path, fetching: FetchSettings
) -> Path | None:
    match reference:
        case GgufFile():
            return projector_beside(model)
        case Folder(folder):
            return _converted(reference, folder, cache_dir, fetching)
        case Repository() if model.is_relative_to(cache_dir.absolute() / "models"):
            return _converted(reference, downloaded_checkpoint(reference.id), cache_dir, fetching)
        case Image() if (packaged := model.with_name(PROJECTOR_FILE)).exists():
            return packaged
        case Image("ollama"):
            return find_stored_projector(reference)
    return pull_companion(reference, model, [PROJECTOR], cache_dir, fetching)


def projector_beside(model: Path) -> Path | None:
    """Picks a projector in the model's folder that is named after it, or else any, if the folder
    has no other model. Another model's could fit by chance, and would show it nonsense."""
    files = sorted(path.name for path in model.parent.glob("*.gguf"))
    own = _stem(model.name)
    is_alone = all(_stem(file) == own for file in files if not is_named_as_companion(file))
    named = pick_companion([file for file in files if _stem(file) == own], model.name, PROJECTOR)
    picked = named or (is_alone and pick_companion(files, model.name, PROJECTOR))
    return model.with_name(picked) if picked else None


def _stem(file: str) -> list[str]:
    words = re.split(r"[-.]|(?<=mmproj)_|_(?=mmproj)", file.lower())
    return [word for word in words if not _INCIDENTAL.fullmatch(word)]


def _converted(
    reference: Folder | Repository, folder: Path | None, cache_dir: Path, fetching: FetchSettings
) -> Path | None:
    """Converts a checkpoint's vision encoder, once for all of the model's quants."""
    cache, source = ModelCache(cache_dir), source_of(reference) or ""
    source = f"{source.rpartition(':')[0]}:{PROJECTOR}"
    if folder and "vision_config" in read_json(folder / "config.json"):
        return cache.get(source, partial(_convert, reference.name, folder, cache_dir, fetching))
    return cache.find(source)  # the hub's cache may have been emptied since


def _convert(
    name: str, folder: Path, cache_dir: Path, fetching: FetchSettings, scratch: Path
) -> Path:
    require_extra(name, "it has a vision encoder")
    log.info("converting the projector of %s to GGUF, once", name)
    converter = find_converter(cache_dir, is_offline=fetching.offline)
    path = scratch / PROJECTOR_FILE
    LlamaCppCheckpoint(folder, name, files_in(folder), converter).write_projector(path)
    return path


def _encodes_images(path: Path) -> bool:
    return bool(GgufHeader.read(path).get("clip.has_vision_encoder"))
