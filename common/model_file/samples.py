"""Learns about a model's weights from a few of their bytes: which they are, and if damaged."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType, dequantize
from numpy.typing import NDArray

from common.errors import DamagedModelError
from common.model_file.gguf_header import GgufHeader, TensorInfo
from common.model_file.shards import shards_of

_HASHED_BYTES = 4096  # of each tensor
_NAME_KEYS = ("general.architecture", "general.name", "general.finetune", "adapter.lora.alpha")
_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
_STRIDE_BYTES = 32 * 1024  # between the blocks that are checked for damage
_SCAN_SECONDS = 3.0  # reached only by a huge file, or one that is no longer in the page cache
_ROWS_AT_ONCE = 256


class SampledModel:
    def __init__(self, path: Path, header: GgufHeader | None = None) -> None:
        """`header` is that of `path`, if the caller has read it already."""
        self._headers = {
            shard: header if header and shard == path else GgufHeader.read(shard)
            for shard in shards_of(path)
        }

    @property
    def label(self) -> str:
        """The file's name, with the model's and its quantization, since many are model.gguf."""
        path, header = next(iter(self._headers.items()))
        quant = _FILE_TYPES.get(header.get("general.file_type"), "")
        about = f"{header.get('general.name', '')} {quant}".strip()
        return f"{path.name} ({about})" if about else path.name

    def hashes(self) -> tuple[str, str]:
        """Returns a hash that all quantizations of this model share, and one that only copies do.

        The first covers the names in the header, the tensors' shapes, and the norms' weights. Those
        are never quantized, and a full fine-tune changes them."""
        first = next(iter(self._headers.values()))
        model = hashlib.sha256(repr([first.get(key) for key in _NAME_KEYS]).encode())
        exact = hashlib.sha256()
        for tensor, data in sorted(self._tensors(), key=lambda each: each[0].name):
            # Tools differ in whether they write trailing dimensions of 1.
            shape = [length for length in tensor.shape if length > 1]
            model.update(repr((tensor.name, shape)).encode())
            sample = data[max(tensor.size - _HASHED_BYTES, 0) // 2 :][:_HASHED_BYTES].tobytes()
            if "norm" in tensor.name and len(shape) == 1:
                model.update(sample)
            exact.update(repr(tensor.kind).encode() + sample)
        exact.update(model.digest())
        return model.hexdigest(), exact.hexdigest()

    def damaged_tensor(self) -> str | None:
        """Names a tensor with a sampled block that is not numbers. A test pass would miss one in
        the embeddings or an expert, which only some tokens meet."""
        deadline = time.monotonic() + _SCAN_SECONDS
        for tensor, data in sorted(self._tensors(), key=lambda each: "embd" not in each[0].name):
            if time.monotonic() > deadline:
                break
            if tensor.size and _is_damaged(GGMLQuantizationType(tensor.kind), data):
                return tensor.name
        return None

    def _tensors(self) -> Iterator[tuple[TensorInfo, NDArray[np.uint8]]]:
        for shard, header in self._headers.items():
            data = np.asarray(np.memmap(shard, np.uint8, "r"))
            for tensor in header.tensors:
                yield tensor, data[tensor.start : tensor.start + tensor.size]


def check_weights(path: Path, header: GgufHeader | None = None) -> None:
    """Raises if a sample of a file's weights is not numbers."""
    if tensor := SampledModel(path, header).damaged_tensor():
        raise damage_error(path, tensor)


def damage_error(path: Path, tensor: str) -> DamagedModelError:
    problem = f"{tensor} has values that are not numbers"
    return DamagedModelError(f"{path} is damaged: {problem}; fetch it again", path)


def has_damaged_row(file: int, table: TensorInfo, rows: Sequence[int]) -> bool:
    """Whether any of these rows of a table, in an open file, has a value that is not finite."""
    size = table.size // table.shape[-1]
    for at in range(0, len(rows), _ROWS_AT_ONCE):
        starts = [table.start + row * size for row in rows[at : at + _ROWS_AT_ONCE]]
        data = b"".join(os.pread(file, size, start).ljust(size, b"\0") for start in starts)
        blocks = np.frombuffer(data, np.uint8).reshape(-1, size)
        with suppress(NotImplementedError), np.errstate(all="ignore"):
            if not np.isfinite(dequantize(blocks, GGMLQuantizationType(table.kind))).all():
                return True
    return False


def _is_damaged(kind: GGMLQuantizationType, data: NDArray[np.uint8]) -> bool:
    block_elements, block_bytes = GGML_QUANT_SIZES[kind]
    blocks = data.reshape(-1, block_bytes)[:: _STRIDE_BYTES // block_bytes].copy()
    with suppress(NotImplementedError), np.errstate(all="ignore"):  # such as for integers
        values = dequantize(blocks, kind)
        # A tensor of plain floats may be a mask, with infinities.
        return bool(np.isnan(values).any() or (block_elements > 1 and np.isinf(values).any()))
    return False
