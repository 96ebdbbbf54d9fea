"""The files of a worker's target: which weights they hold, and whether they stay as loaded."""

import hashlib
import math
import os
import socket
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path

from common.model_file.gguf_header import GgufHeader
from common.model_file.samples import SampledModel, damage_error, has_damaged_row
from common.model_file.shards import shards_of
from common.protocol.messages import Weights
from worker.backend.llama import kernels
from worker.config import ModelConfig

# A checksum reads this much at most, since the thread that keeps the lease computes it.
_SAMPLES, _SAMPLE_BYTES = 4096, 4096
# A write sets the modification time before its data lands, so a checksum that matches is repeated.
_RECHECK_SECONDS = 1.0


class ModelFiles:
    """Open it before the model is loaded, so that no change in between is missed."""

    def __init__(self, config: ModelConfig) -> None:
        self.weights = _identify(config)
        self._files = [_OpenFile(path) for path in shards_of(config.path)]
        # A mapped file stays in use even if most tensors are repacked or on a GPU.
        self._mapped = self._files if kernels.is_mapped(config.placement) else []

    def change(self) -> str | None:
        """Describes a write to a mapped file since it was opened, if there was one."""
        for file in self._mapped:
            try:
                if file.has_changed():
                    return f"{file.name} was overwritten or truncated while in use"
            except OSError as error:
                return f"{file.name} can no longer be read: {error.strerror}"
        return None

    def check_embeddings(self, tokens: set[int]) -> None:
        """Raises if the embedding of any of these tokens was loaded damaged."""
        for file in self._files:
            for table in file.embeddings:
                rows = sorted(token for token in tokens if token < table.shape[-1])
                # A file that has changed, or cannot be read, says nothing of what was loaded.
                with suppress(OSError):
                    if has_damaged_row(file.descriptor, table, rows) and not file.has_changed():
                        raise damage_error(Path(file.name), table.name)


class _OpenFile:
    """A file as it was loaded, even once it is deleted or has another renamed over it."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.descriptor = os.open(path, os.O_RDONLY)
        status = os.fstat(self.descriptor)
        self._size, self._modified_at = status.st_size, status.st_mtime_ns
        self._recheck_at = math.inf
        self._loaded_checksum = self._checksum()
        tensors = GgufHeader.read(path).tensors
        self.embeddings = [t for t in tensors if t.size and t.name.endswith("token_embd.weight")]

    def has_changed(self) -> bool:
        status = os.fstat(self.descriptor)
        if status.st_size != self._size:
            return True
        is_touched = status.st_mtime_ns != self._modified_at
        if is_touched or time.monotonic() >= self._recheck_at:
            if self._checksum() != self._loaded_checksum:
                return True
            self._modified_at = status.st_mtime_ns
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS if is_touched else math.inf
        return False

    def _checksum(self) -> int:
        checksum = 0
        for start in range(0, self._size, max(self._size // _SAMPLES, _SAMPLE_BYTES)):
            checksum = zlib.crc32(os.pread(self.descriptor, _SAMPLE_BYTES, start), checksum)
        return checksum


def describe_setup(reference: str | None) -> str:
    """Returns a text that a restart repeats, unless its host, command or model's file differs."""
    modified_at = None
    with suppress(OSError):  # the reference need not be a file
        modified_at = Path(reference).stat().st_mtime_ns if reference else None
    return repr((socket.gethostname(), sys.argv, reference, modified_at))


def _identify(config: ModelConfig) -> Weights:
    model = SampledModel(config.path)
    adapters = [(path, scale) for path, scale in config.adapters if scale]
    applied = sorted(f"{SampledModel(path).hashes()[1]} {scale:g}" for path, scale in adapters)
    model_hash, exact_hash = (
        hashlib.sha256(repr((each, applied)).encode()).hexdigest()[:12] for each in model.hashes()
    )
    label = " + ".join([model.label, *(f"{path.name} at {s:g}" for path, s in adapters)])
    return Weights(label.encode(errors="replace").decode(), model_hash, exact_hash)
