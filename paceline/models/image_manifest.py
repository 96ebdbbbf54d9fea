"""Reads the manifest of an OCI artifact or an Ollama model: which child and layers to take."""

from pathlib import PurePosixPath
from typing import Annotated

import msgspec

from common.errors import SetupError
from common.model_file.shards import shard_names
from paceline.models.listing import is_named_as_companion

OLLAMA_LIST = "application/vnd.ollama.manifest.list.v2+json"
OLLAMA_MODEL = "application/vnd.ollama.image.model"
_ADAPTERS = ("application/vnd.ollama.image.adapter", "application/vnd.docker.ai.gguf.v3.lora")
_PROJECTOR = "application/vnd.ollama.image.projector"
_TITLES = ("org.opencontainers.image.title", "org.cncf.model.filepath")
_TEMPLATE = "application/vnd.docker.ai.chat.template.jinja"


class Layer(msgspec.Struct, rename="camel"):
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
    media_type: str = ""
    size: int = 0
    annotations: dict[str, str] | None = None
    runner: str = ""  # of a child in Ollama's list, such as "llamacpp", "ggml" or "mlx"

    @property
    def title(self) -> str:
        """The layer's file name, without any folders that the registry put in it."""
        titles = ((self.annotations or {}).get(key, "") for key in _TITLES)
        return PurePosixPath(next(filter(None, titles), "")).name


class Manifest(msgspec.Struct, rename="camel"):
    media_type: str = ""
    layers: list[Layer] = []
    manifests: list[Layer] = []  # of an index

    @property
    def children(self) -> list[Layer]:
        """The manifests of an index, with llama.cpp's first. Ollama's own GGUFs may not load."""
        return sorted(self.manifests, key=lambda child: child.runner.lower() != "llamacpp")

    @property
    def has_gguf(self) -> bool:
        return any(map(_is_model, self.layers))

    @property
    def template(self) -> Layer | None:
        """Docker Model Runner's layer with a Jinja chat template. Ollama's templates are Go's."""
        return next((layer for layer in self.layers if layer.media_type == _TEMPLATE), None)

    @property
    def projector(self) -> Layer | None:
        return next(filter(_is_projector, self.layers), None)


def model_layers(manifest: Manifest, name: str) -> dict[str, Layer]:
    """The GGUF's layer, or those of its shards, by file name."""
    if any(layer.media_type in _ADAPTERS for layer in manifest.layers):
        raise SetupError(
            f"{name} has an adapter: give its base model to -m, and the adapter to --lora"
        )
    layers = list(filter(_is_model, manifest.layers))
    layers = [layer for layer in layers if not is_named_as_companion(layer.title)] or layers
    titles = sorted(layer.title for layer in layers)
    if not layers:
        kinds = ", ".join(sorted({layer.media_type for layer in manifest.layers})) or "none"
        raise SetupError(f"{name} has no layer that is a plain GGUF file; its layers are: {kinds}")
    if len(layers) == 1:
        return {"model.gguf": layers[0]}
    if titles == shard_names(titles[0]):
        return {layer.title: layer for layer in layers}
    if any(titles):
        raise SetupError(
            f"{name} has several GGUF files that are not one model: {', '.join(titles)}"
        )
    return dict(zip(shard_names(f"model-00001-of-{len(layers):05}.gguf"), layers, strict=True))


def _is_model(layer: Layer) -> bool:
    # ORAS gives every file a tar media type by default, so the file name is checked too.
    is_named = layer.title.lower().endswith(".gguf") and not _is_packed(layer)
    is_gguf = is_named or layer.media_type == OLLAMA_MODEL or "gguf" in layer.media_type
    return is_gguf and not _is_projector(layer)


def _is_projector(layer: Layer) -> bool:
    marks = f"{layer.media_type} {layer.title.lower()}"
    return not _is_packed(layer) and (layer.media_type == _PROJECTOR or "mmproj" in marks)


def _is_packed(layer: Layer) -> bool:
    return "cncf.model" in layer.media_type and ".tar" in layer.media_type
