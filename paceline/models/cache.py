"""The model cache. An entry is a folder, and is complete once its manifest has been written.

models/NAME-HASH/manifest.json   {"format": 1, "source": ..., "file": ...}
models/NAME-HASH/model.gguf      or its shards; one from Hugging Face stays in the hub's cache
models/NAME-HASH/template.jinja  a chat template, if an image has one beside its GGUF
models/NAME-HASH/mmproj.gguf     a projector, likewise
models/NAME-HASH.partial/        work in progress
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock, Timeout

from common.errors import SetupError
from common.model_file.shards import shards_of, size_of

FORMAT = 1
TEMPLATE_FILE, PROJECTOR_FILE = "template.jinja", "mmproj.gguf"
_SOURCE = "source"  # the file in which a scratch folder records its source

log = logging.getLogger(__name__)


class Manifest(msgspec.Struct, frozen=True):
    format: int
    source: str
    file: str  # absolute, or relative to the entry's folder


class Entry(NamedTuple):
    source: str
    folder: Path
    path: Path | None  # None while it is unfinished
    size: int


class ModelCache:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute() / "models"

    def get(self, source: str, make: Callable[[Path], Path], *, resumes: bool = False) -> Path:
        """Returns the GGUF of `source`. On a miss, `make` gets a scratch folder and returns a
        finished file, in that folder or elsewhere. One process makes it while others wait. With
        `resumes`, the folder keeps what an interrupted attempt left."""
        entry = self._folder(source)
        try:
            return _finished(entry) or _make_once(entry, source, make, resumes)
        except OSError as error:
            raise SetupError(f"cannot put {source} into {self._root}: {error}") from None

    def find(self, source: str) -> Path | None:
        with suppress(OSError):
            return _finished(self._folder(source))
        return None

    def entries(self) -> list[Entry]:
        entries = []
        for folder in sorted(self._root.glob("*")):
            with suppress(OSError, ValueError, SetupError):
                if folder.suffix == ".partial":
                    size = sum(file.stat().st_size for file in folder.iterdir())
                    source = os.fsdecode((folder / _SOURCE).read_bytes())
                    entries.append(Entry(source, folder, None, size))
                elif path := _finished(folder):
                    manifest = (folder / "manifest.json").read_bytes()
                    source = msgspec.json.decode(manifest, type=Manifest).source
                    entries.append(Entry(source, folder, path, size_of(path)))
        return entries

    def remove(self, entry: Entry) -> list[Path]:
        """Removes an entry. Returns its files in the hub's cache that no other entry uses."""
        others = {each.path for each in self.entries() if each != entry}
        name = entry.folder.name.removesuffix(".partial")
        try:
            with FileLock(entry.folder.with_name(f"{name}.lock"), blocking=False):
                shutil.rmtree(entry.folder)
        except Timeout:
            raise SetupError(f"another process is fetching {entry.source}") from None
        except OSError as error:
            raise SetupError(f"cannot remove {entry.source}: {error}") from None
        if not entry.path or entry.path in others or entry.path.parent == entry.folder:
            return []
        return shards_of(entry.path)

    def _folder(self, source: str) -> Path:
        slug = re.sub(r"[^\w.]+", "-", source, flags=re.ASCII).strip("-")[-80:]
        return self._root / f"{slug}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:8]}"


def _finished(entry: Path) -> Path | None:
    try:
        fields = msgspec.json.decode((entry / "manifest.json").read_bytes(), type=dict)
        if fields.get("format", FORMAT) != FORMAT:
            raise SetupError(f"{entry} has cache format {fields['format']}: upgrade Paceline")
        path = entry / msgspec.convert(fields, Manifest).file
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None
    return path if all(map(Path.exists, shards_of(path))) else None


def _make_once(entry: Path, source: str, make: Callable[[Path], Path], resumes: bool) -> Path:
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_name(f"{entry.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another process that is fetching %s", source)
        lock.acquire()
    scratch = entry.with_name(f"{entry.name}.partial")
    try:
        if path := _finished(entry):
            return path
        if not resumes:
            shutil.rmtree(scratch, ignore_errors=True)  # what a killed process left
        scratch.mkdir(exist_ok=True)
        (scratch / _SOURCE).write_bytes(os.fsencode(source))
        made = make(scratch)
        entry.mkdir(exist_ok=True)
        if made.is_relative_to(scratch):
            shards = shards_of(made)
            names = [shard.name for shard in shards] if shards[1:] else ["model.gguf"]
            for shard, name in zip(shards, names, strict=True):
                _move_durably(shard, entry / name)
            made = Path(names[0])
        for name in (TEMPLATE_FILE, PROJECTOR_FILE):
            if (scratch / name).exists():
                _move_durably(scratch / name, entry / name)
        manifest = scratch / "manifest.json"
        manifest.write_bytes(msgspec.json.encode(Manifest(FORMAT, source, str(made))))
        _move_durably(manifest, entry / manifest.name)
        shutil.rmtree(scratch)
        return entry / made
    finally:
        if not (resumes and any(file.name != _SOURCE for file in scratch.glob("*"))):
            shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


def _move_durably(source: Path, destination: Path) -> None:
    with source.open("rb") as file:
        os.fsync(file.fileno())
    source.replace(destination)
