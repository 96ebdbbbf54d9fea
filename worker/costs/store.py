"""Stores measurements for the next start. The files are only a cache, so no failure is fatal."""

import hashlib
import logging
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock

_Stored = TypeVar("_Stored", bound=msgspec.Struct)

log = logging.getLogger(__name__)


@contextmanager
def measuring_lock(folder: Path, setup: str, longest_wait: float) -> Iterator[Path]:
    """Yields the file for `setup`, a text of all that the result depends on. It holds a lock
    meanwhile, since workers that measure at the same time slow each other down."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(folder.with_suffix(".lock"), longest_wait))
        yield file_for(folder, setup)


def file_for(folder: Path, setup: str) -> Path:
    return folder / f"{hashlib.sha256(setup.encode()).hexdigest()[:16]}.json"


def read(path: Path, kind: type[_Stored]) -> _Stored | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError):
        return None


def write(path: Path, stored: msgspec.Struct) -> None:
    scratch = path.with_suffix(f".{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_bytes(msgspec.json.encode(stored))
        scratch.replace(path)
    except OSError as error:
        log.warning("cannot keep the measurement for the next start: %s", error)
