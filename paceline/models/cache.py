"""The model cache. An entry is a folder that counts only once its manifest is there.

models/NAME-HASH/manifest.json   {"format": 1, "source": ..., "file": ...}
models/NAME-HASH/model.gguf      a converted model; a downloaded one stays in the hub's cache
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from common.errors import SetupError

FORMAT = 1

log = logging.getLogger(__name__)


class Manifest(msgspec.Struct, frozen=True):
    format: int
    source: str
    file: str  # absolute, or relative to the entry's folder


class ModelCache:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute() / "models"

    def get(self, source: str, make: Callable[[Path], Path]) -> Path:
        """The GGUF of `source`. If it is not cached, `make` gets an empty scratch folder and
        returns a finished file, in that folder or elsewhere. One process makes it; others wait."""
        slug = re.sub(r"[^\w.]+", "-", source, flags=re.ASCII).strip("-")[-80:]
        entry = self._root / f"{slug}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:8]}"
        try:
            return _finished(entry) or _make_once(entry, source, make)
        except OSError as error:
            raise SetupError(f"cannot put {source} into {self._root}: {error}") from None


def _finished(entry: Path) -> Path | None:
    try:
        fields = msgspec.json.decode((entry / "manifest.json").read_bytes(), type=dict)
        if fields.get("format", FORMAT) != FORMAT:
            raise SetupError(f"{entry} has cache format {fields['format']}: upgrade Paceline")
        path = entry / msgspec.convert(fields, Manifest).file
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return path if path.exists() else None


def _make_once(entry: Path, source: str, make: Callable[[Path], Path]) -> Path:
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
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed process left
        scratch.mkdir()
        made = make(scratch)
        entry.mkdir(exist_ok=True)
        if made.is_relative_to(scratch):
            made = _move_durably(made, entry / "model.gguf").relative_to(entry)
        manifest = scratch / "manifest.json"
        manifest.write_bytes(msgspec.json.encode(Manifest(FORMAT, source, str(made))))
        _move_durably(manifest, entry / manifest.name)
        return entry / made
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


def _move_durably(source: Path, destination: Path) -> Path:
    with source.open("rb") as file:
        os.fsync(file.fileno())
    return source.replace(destination)
