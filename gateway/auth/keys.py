"""API keys: those from the command line, and a file of named ones that is reloaded on change."""

import asyncio
import hashlib
import hmac
import json
import logging
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from common.errors import SetupError
from gateway.config import SECRET

_NAME = re.compile(r"[\w.@-]{1,64}", re.ASCII)
_UNNAMED = "default"
_RELOAD_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    """Whom a request belongs to. With no keys, everyone is the same caller."""

    name: str | None = None  # for logs and token counts
    scope: str | None = None  # separates its ids and cached prompts from other keys'
    limit: int | None = None  # of open requests

    def stored_id(self, request_id: str) -> str:
        """Returns a request's id in Redis. Its prefix keeps a key from another key's requests."""
        return f"{self.scope}-{request_id}" if self.scope else request_id


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    max_concurrent: Annotated[int, msgspec.Meta(ge=1, le=2**31)] | None = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1] = 1
    keys: dict[str, Any] = {}


def digest_of(secret: bytes) -> bytes:
    """Hashes a key. Comparing hashes takes a time that reveals nothing, not even its length."""
    return hashlib.sha256(secret).digest()


class KeyRing:
    def __init__(self, secrets: Sequence[str], path: Path | None) -> None:
        self.is_required = bool(secrets or path)
        self._path = path
        self._given = {digest_of(secret.encode()): _unnamed(secret) for secret in secrets}
        self._callers = self._given
        self._content: bytes | None = None
        if path:
            self._load(path)

    def find(self, secret: bytes) -> Caller | None:
        offered, found = digest_of(secret), None
        for digest, caller in self._callers.items():
            if hmac.compare_digest(digest, offered):
                found = caller
        return found

    async def watch(self) -> None:
        """Reloads the file when it changes. An invalid one is ignored: it may be half written."""
        problem = None
        while self._path:
            await asyncio.sleep(_RELOAD_SECONDS)
            try:
                if await asyncio.to_thread(self._load, self._path):
                    log.info("reloaded %s: %d keys in all", self._path, len(self._callers))
                problem = None
            except SetupError as error:
                if str(error) != problem:
                    log.warning("%s; the keys stay as they were", error)
                problem = str(error)

    def _load(self, path: Path) -> bool:
        try:
            content = path.read_bytes()
            if content == self._content:
                return False
            self._callers = self._given | _parse(content)
        except OSError as error:
            raise SetupError(f"cannot read the keys in {path}: {error.strerror}") from None
        except ValueError as error:
            raise SetupError(f"cannot use the keys in {path}: {error}") from None
        self._content = content
        return True


def _unnamed(secret: str) -> Caller:
    # The scope shows in Redis and in workers' logs, so it comes from a slow hash.
    scope = hashlib.pbkdf2_hmac("sha256", secret.encode(), b"paceline", 50_000, dklen=8)
    return Caller(_UNNAMED, scope.hex())


def _parse(content: bytes) -> dict[bytes, Caller]:
    """Returns a keys file's callers by digest. Its ValueError never quotes a key."""
    try:
        table = tomllib.loads(content.decode(json.detect_encoding(content)))
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not valid text") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"\(at [^()]*\)$", str(error))
        raise ValueError(f"it is not TOML {place[0] if place else ''}") from None
    if table.keys() - {"version", "keys"} or "keys" not in table:
        raise ValueError("it must hold [keys.NAME] tables, or an empty [keys], and a `version`")
    callers: dict[bytes, Caller] = {}
    for number, (name, fields) in enumerate(msgspec.convert(table, _File).keys.items(), 1):
        entry = _entry(number, name, fields)
        digest = digest_of(entry.key.encode())
        if digest in callers:
            raise ValueError(f"{callers[digest].name} and {name} have the same key")
        # The scope comes from the name, so that a new secret keeps the requests of the old one.
        callers[digest] = Caller(name, digest_of(name.encode()).hex()[:16], entry.max_concurrent)
    return callers


def _entry(number: int, name: str, fields: Any) -> _Entry:
    if not _NAME.fullmatch(name):
        raise ValueError(f"the name of entry {number} must be 1 to 64 letters, digits or . _ - @")
    try:
        entry = _Entry(fields) if isinstance(fields, str) else msgspec.convert(fields, _Entry)
    except msgspec.ValidationError:
        raise ValueError(
            f"entry {number} takes a `key` string, and perhaps a `max_concurrent` of at least 1"
        ) from None
    if not SECRET.fullmatch(entry.key):
        raise ValueError(f"the key of entry {number} must be ASCII with no spaces, and not empty")
    return entry
