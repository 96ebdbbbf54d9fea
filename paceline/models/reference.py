"""Parses what `-m` and `-md` take: a GGUF file, a safetensors folder, or a repository."""

import re
from dataclasses import dataclass
from pathlib import Path

from common.errors import SetupError
from paceline.flags import expand

_REPOSITORY = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w-]+))?", re.ASCII)


@dataclass(frozen=True)
class GgufFile:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name.removesuffix(".gguf")


@dataclass(frozen=True)
class Folder:
    path: Path
    quant: str | None

    @property
    def name(self) -> str:
        return self.path.name


@dataclass(frozen=True)
class Repository:
    id: str
    quant: str | None

    @property
    def name(self) -> str:
        return self.id


Reference = GgufFile | Folder | Repository


def parse_reference(text: str) -> Reference:
    """What exists on disk comes first, so a path may hold a colon or look like a repository."""
    try:
        if local := _on_disk(expand(text).absolute()):
            return local
    except OSError as error:
        raise SetupError(f"cannot look for a model at {text}: {error.strerror}") from None
    match = _REPOSITORY.fullmatch(text)
    if match and not text.lower().endswith(".gguf"):
        return Repository(match["id"], match["quant"] and match["quant"].upper())
    raise SetupError(f"no model at {text}: give a GGUF file, a folder, or OWNER/REPO[:QUANT]")


def _on_disk(path: Path) -> GgufFile | Folder | None:
    if path.is_dir():
        return Folder(path.resolve(), None)
    if path.exists():
        return GgufFile(path)
    before, _, quant = str(path).rpartition(":")
    return (
        Folder(Path(before).resolve(), quant.upper()) if before and Path(before).is_dir() else None
    )
