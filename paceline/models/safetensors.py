"""Memory-maps a safetensors file, since the `safetensors` package needs PyTorch for bfloat16."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from common.errors import SetupError

_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # as NumPy's types


@dataclass(frozen=True)
class Tensor:
    kind: GGMLQuantizationType
    stored: NDArray[Any]  # bfloat16 comes as its bits

    def as_float32(self) -> NDArray[np.float32]:
        if self.kind == GGMLQuantizationType.BF16:
            return (self.stored.astype(np.uint32) << 16).view(np.float32)
        return self.stored.astype(np.float32)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        data = np.memmap(path, mode="r")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        if start > len(data):
            raise ValueError("it ends inside its header")
        entries = json.loads(data[8:start].tobytes())
        entries.pop("__metadata__", None)
        return {name: _tensor(name, entry, data[start:]) for name, entry in entries.items()}
    except FileNotFoundError:
        raise SetupError(f"{path} is missing") from None
    except (ValueError, KeyError) as error:
        raise SetupError(f"cannot convert {path}: {error}") from None


def _tensor(name: str, entry: dict[str, Any], data: NDArray[np.uint8]) -> Tensor:
    if entry["dtype"] not in _STORAGE:
        raise ValueError(f"{name} has type {entry['dtype']}, so a GGUF is needed")
    storage = np.dtype(_STORAGE[entry["dtype"]])
    stored = data[slice(*entry["data_offsets"])]
    if len(stored) != math.prod(entry["shape"]) * storage.itemsize:
        raise ValueError(f"it is truncated at {name}")
    return Tensor(
        GGMLQuantizationType[entry["dtype"]], stored.view(storage).reshape(entry["shape"])
    )
