"""Finds a model in a local Ollama's store, and recognizes the files that only Ollama loads."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, product
from pathlib import Path
from urllib.parse import unquote

import msgspec

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import Vocabulary
from paceline.models.image_manifest import Layer, Manifest, model_layers
from paceline.models.reference import OLLAMA_HOST, Image
from paceline.settings.values import expand

# A user's store, and the Linux service's.
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
# Each folder of manifests, the newer first, and its name for Ollama's own registry.
_TREES = {"manifests-v2": "ollama.com", "manifests": OLLAMA_HOST}
# Vision and audio encoders, and their projector. llama.cpp keeps these in a second file.
_ENCODER_TENSORS = ("v.", "a.", "mm.")


def find_stored(image: Image) -> Path | None:
    def model(manifest: Manifest) -> Layer:
        (layer,) = model_layers(manifest, image.source).values()
        return layer

    return _find_layer(image, model)


def find_stored_projector(image: Image) -> Path | None:
    return _find_layer(image, lambda manifest: manifest.projector)


def _find_layer(image: Image, pick: Callable[[Manifest], Layer | None]) -> Path | None:
    for store, (tree, own_host) in product(_stores(), _TREES.items()):
        with suppress(OSError, ValueError, StopIteration):
            path, host = store / tree, own_host if image.host == OLLAMA_HOST else image.host
            for part in (host, *image.repository.split("/"), image.version):
                # Ollama takes names in any case, and may escape the colon before a port.
                path = next(p for p in path.iterdir() if unquote(p.name).lower() == part.lower())
            if not (layer := pick(_model_manifest(store, path))):
                return None
            blob = _blob(store, layer)
            if blob.stat().st_size == layer.size and os.access(blob, os.R_OK):
                return blob.absolute()
    return None


def all_stored() -> Iterator[tuple[str, Path]]:
    """Yields the reference and the file of each model in the stores."""
    images = []
    for store, (tree, own_host) in product(_stores(), _TREES.items()):
        with suppress(OSError):
            for manifest in (store / tree).glob("*/*/*/*"):
                host, owner, name, tag = map(unquote, manifest.parts[-4:])
                host = OLLAMA_HOST if host == own_host else host
                images.append(Image("ollama", host, f"{owner}/{name}", tag))
    for image in dict.fromkeys(images):
        with suppress(SetupError):
            if path := find_stored(image):
                yield image.source, path


def refuse_own_engines_file(header: GgufHeader, name: str) -> None:
    """Raises `SetupError` for a GGUF that is written for Ollama's own engine."""
    problem = None
    if any(tensor.name.startswith(_ENCODER_TENSORS) for tensor in header.tensors):
        problem = "has its vision or audio encoder in the same file"
    try:
        Vocabulary(header)
    except SetupError as error:
        if "unknown model architecture" in str(error):
            problem = f"has the architecture {header.architecture}"
    if problem:
        raise SetupError(
            f"{name} {problem}, which llama.cpp cannot load: "
            "take a GGUF of this model from Hugging Face, with -hf"
        )


def _model_manifest(store: Path, path: Path) -> Manifest:
    """Reads a manifest, or that child of a list which has a GGUF. Ollama pulls only the child that
    it runs, so this raises `StopIteration` for a model that is stored for MLX alone."""
    manifest = msgspec.json.decode(path.read_bytes(), type=Manifest)
    blobs = filter(Path.exists, (_blob(store, child) for child in manifest.children))
    children = (msgspec.json.decode(blob.read_bytes(), type=Manifest) for blob in blobs)
    return next(each for each in chain([manifest], children) if each.has_gguf)


def _blob(store: Path, layer: Layer) -> Path:
    return store / "blobs" / layer.digest.replace(":", "-")


def _stores() -> list[Path]:
    return [expand(each) for each in (os.environ.get("OLLAMA_MODELS"), *_STORES) if each]
