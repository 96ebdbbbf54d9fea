"""Finds a model in the store of an Ollama on this machine."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from common.errors import SetupError
from paceline.models.reference import Image
from paceline.models.registry import Manifest, model_layers
from paceline.settings.values import expand

# A user's store, and the Linux service's.
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")


def find_stored(image: Image) -> Path | None:
    for store in _stores():
        with suppress(OSError, ValueError, StopIteration):
            path = store / "manifests"
            for part in (image.host, *image.repository.split("/"), image.version):
                # Ollama takes names in any case.
                path = next(each for each in path.iterdir() if each.name.lower() == part.lower())
            manifest = msgspec.json.decode(path.read_bytes(), type=Manifest)
            (layer,) = model_layers(manifest, image.source).values()
            blob = store / "blobs" / layer.digest.replace(":", "-")
            if blob.stat().st_size == layer.size and os.access(blob, os.R_OK):
                return blob.absolute()
    return None


def all_stored() -> Iterator[tuple[str, Path]]:
    """Yields the reference and the file of each model in the stores."""
    for store in _stores():
        with suppress(OSError):
            for manifest in (store / "manifests").glob("*/*/*/*"):
                host, owner, name, tag = manifest.parts[-4:]
                image = Image("ollama", host, f"{owner}/{name}", tag)
                with suppress(SetupError):
                    if path := find_stored(image):
                        yield image.source, path


def _stores() -> list[Path]:
    return [expand(each) for each in (os.environ.get("OLLAMA_MODELS"), *_STORES) if each]
