"""Reads a GGUF file's header, and writes it again without tensors.

`gguf.GGUFReader` builds an array per string, which takes seconds for a vocabulary, and it cannot
say where the metadata ends. This reader only finds each value's bytes, and decodes on demand.
"""

import hashlib
import math
import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFReader, GGUFValueType

from common.errors import DamagedModelError, SetupError
from common.model_file.shards import shards_of

# "first" if a tokenizer puts its leading space only before a whole text, not after control tokens.
PREPEND_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_SCALAR_TYPES: Mapping[Any, type[np.generic]] = GGUFReader.gguf_scalar_to_np


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data = data
        self.offset = 0

    def take(self, size: int) -> bytes:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self.data):
            raise EOFError
        return self.data[start : self.offset]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.number(8)).decode(errors="replace")

    def typed_value(self) -> Any:
        kind = self.number(4)
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(kind=self.number(4), count=self.number(8))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind not in _SCALAR_TYPES:
            raise ValueError(f"it has a value of unknown type {kind}")
        dtype = np.dtype(_SCALAR_TYPES[kind]).newbyteorder("<")
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: int  # a `GGMLQuantizationType`
    start: int  # in the file
    size: int  # in bytes; 0 for a type that the gguf package does not know


@dataclass(frozen=True)
class GgufHeader:
    """A model's metadata. `entries` holds each value as it is stored, its type included."""

    entries: Mapping[str, bytes]
    tensors: tuple[TensorInfo, ...] = field(default=(), compare=False)

    @classmethod
    def read(cls, path: Path) -> "GgufHeader":
        """Reads the header of a file, and checks that the file holds all of its tensors."""
        try:
            with path.open("rb") as file:
                if file.read(len(_MAGIC)) != _MAGIC:
                    raise SetupError(f"{path} is not a GGUF file", path)
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    header, needed = cls._parse(data)
                    size = len(data)
        except EOFError:
            raise DamagedModelError(
                f"{path} is truncated: it ends inside its header", path
            ) from None
        except ValueError as error:
            raise SetupError(f"{path} is not a usable GGUF file: {error}", path) from None
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}", path) from None
        if size < needed:
            raise DamagedModelError(
                f"{path} is truncated: it has {size:,} of {needed:,} bytes", path
            )
        return header

    @classmethod
    def read_shards(cls, path: Path) -> "GgufHeader":
        """Reads a model's metadata, with the tensors of all of its files."""
        headers = list(map(cls.read, shards_of(path)))
        return cls(headers[0].entries, tuple(each for h in headers for each in h.tensors))

    @classmethod
    def from_bytes(cls, data: bytes) -> "GgufHeader":
        return cls._parse(data)[0]

    @classmethod
    def _parse(cls, data: bytes | mmap.mmap) -> tuple["GgufHeader", int]:
        cursor = _Cursor(data)
        cursor.take(len(_MAGIC))
        if (version := cursor.number(4)) not in _VERSIONS:
            raise ValueError(f"its format version is {version}, and only 2 and 3 are supported")
        tensor_count, entry_count = cursor.number(8), cursor.number(8)
        entries = {}
        for _ in range(entry_count):
            key = cursor.string()
            start = cursor.offset
            cursor.typed_value()
            entries[key] = data[start : cursor.offset]
        tensors = [_read_tensor(cursor) for _ in range(tensor_count)]
        alignment = cls(entries).get("general.alignment") or GGUF_DEFAULT_ALIGNMENT
        data_start = cursor.offset + -cursor.offset % alignment
        tensors = [each._replace(start=data_start + each.start) for each in tensors]
        end = max((each.start + each.size for each in tensors), default=cursor.offset)
        return cls(entries, tuple(tensors)), end

    def get(self, key: str, default: Any = None) -> Any:
        return _Cursor(self.entries[key]).typed_value() if key in self.entries else default

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture", ""))

    def parameter(self, name: str, default: Any = None) -> Any:
        """Returns a value whose key begins with the architecture's name, such as `block_count`."""
        return self.get(f"{self.architecture}.{name}", default)

    def with_value(self, key: str, value: bool | str | list[int]) -> "GgufHeader":
        match value:
            case bool():
                stored = struct.pack("<I?", GGUFValueType.BOOL, value)
            case str():
                stored = struct.pack("<IQ", GGUFValueType.STRING, len(value.encode()))
                stored += value.encode()
            case list():
                kinds = GGUFValueType.ARRAY, GGUFValueType.INT32
                stored = struct.pack(f"<IIQ{len(value)}i", *kinds, len(value), *value)
        return GgufHeader({**self.entries, key: stored})

    def without_leading_space(self) -> "GgufHeader":
        """A copy whose SentencePiece tokenizer adds no space before a text."""
        header = self.with_value("tokenizer.ggml.add_space_prefix", False)
        return header.with_value(PREPEND_SCHEME_KEY, "never")

    def to_bytes(self) -> bytes:
        """A GGUF file with no tensors, which llama.cpp loads as a vocabulary."""
        # With the `split.*` keys, llama.cpp would look for the model's other files.
        kept = {k.encode(): v for k, v in self.entries.items() if not k.startswith("split.")}
        data = _MAGIC + struct.pack("<IQQ", _VERSIONS[-1], 0, len(kept))
        data += b"".join(struct.pack("<Q", len(key)) + key + value for key, value in kept.items())
        return data + bytes(-len(data) % GGUF_DEFAULT_ALIGNMENT)

    def vocabulary_hash(self) -> str:
        """A hash that two models share exactly when their token ids mean the same."""
        values = [self.entries.get(f"tokenizer.ggml.{key}", b"") for key in ("model", "tokens")]
        return hashlib.sha256(b"".join(values)).hexdigest()[:12]


def _read_tensor(cursor: _Cursor) -> TensorInfo:
    """Reads one tensor's description, whose start counts from that of the data section."""
    name = cursor.string()
    shape = tuple(cursor.number(8) for _ in range(cursor.number(4)))
    kind, offset = cursor.number(4), cursor.number(8)
    # llama.cpp may know types that the gguf package does not, and checks those itself.
    sizes: Mapping[Any, tuple[int, int]] = GGML_QUANT_SIZES
    block_elements, block_bytes = sizes.get(kind, (1, 0))
    return TensorInfo(name, shape, kind, offset, math.prod(shape) // block_elements * block_bytes)
