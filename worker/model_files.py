"""The files of a worker's target: which weights they hold, and whether they stay as loaded."""

import hashlib
import os

from common.model_file.samples import SampledModel
from common.model_file.shards import shards_of
from common.protocol.messages import Weights
from worker.backend.llama import kernels
from worker.config import ModelConfig


class ModelFiles:
    """Open it before the model is loaded, so that no change in between is missed."""

    def __init__(self, config: ModelConfig) -> None:
        self.weights = _identify(config)
        # A mapped file stays in use even if most tensors are repacked or on a GPU. Descriptors
        # follow the file that was loaded, so it may be deleted, or have another renamed over it.
        mapped = shards_of(config.path) if kernels.is_mapped(config.placement) else []
        opened = {path.name: os.open(path, os.O_RDONLY) for path in mapped}
        self._watched = [(name, file, _version(file)) for name, file in opened.items()]

    def change(self) -> str | None:
        """Describes a write to a mapped file since it was opened, if there was one."""
        for name, file, version in self._watched:
            try:
                if _version(file) != version:
                    return f"{name} was overwritten or truncated while in use"
            except OSError as error:
                return f"{name} can no longer be read: {error.strerror}"
        return None


def _version(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_size, status.st_mtime_ns


def _identify(config: ModelConfig) -> Weights:
    model = SampledModel(config.path)
    adapters = [(path, scale) for path, scale in config.adapters if scale]
    applied = sorted(f"{SampledModel(path).hashes()[1]} {scale:g}" for path, scale in adapters)
    model_hash, exact_hash = (
        hashlib.sha256(repr((each, applied)).encode()).hexdigest()[:12] for each in model.hashes()
    )
    label = " + ".join([model.label, *(f"{path.name} at {s:g}" for path, s in adapters)])
    return Weights(label.encode(errors="replace").decode(), model_hash, exact_hash)
