"""Downloads a file over HTTP, with a progress bar, retries, resuming and a digest check.

An unfinished file is NAME.part, and NAME.version holds the ETag or date that it was fetched under.
"""

import hashlib
import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from tqdm import tqdm

from common.errors import SetupError
from paceline.models.client import Client, refusal

SHA256 = re.compile("[0-9a-f]{64}")

_MAX_TRIES_WITHOUT_PROGRESS = 4
_FIRST_PAUSE_SECONDS = 0.1
_LOG_SECONDS = 10  # between lines of progress, where there is no terminal for a bar
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

log = logging.getLogger(__name__)


def download(client: Client, url: str, path: Path, sha256: str | None = None) -> None:
    """Downloads to `path`, which appears only once it is complete and matches any known digest."""
    if path.exists() and (sha256 is None or sha256 == _digest(path)):
        return  # an earlier attempt finished this file
    transfer, stalls, furthest = _Transfer(client, url, path, sha256), 0, 0
    while problem := transfer.attempt():
        stalls = 0 if transfer.size > furthest else stalls + 1
        furthest = max(furthest, transfer.size)
        if stalls >= _MAX_TRIES_WITHOUT_PROGRESS:
            raise SetupError(f"cannot fetch {path.name} from {urlsplit(url).hostname}: {problem}")
        log.info("%s; trying again", problem)
        time.sleep(_FIRST_PAUSE_SECONDS * 3**stalls)
    transfer.finish()


class _Transfer:
    def __init__(self, client: Client, url: str, path: Path, sha256: str | None) -> None:
        self._client, self._url, self._path, self._sha256 = client, url, path, sha256
        self._part, self._version = (Path(f"{path}.{kind}") for kind in ("part", "version"))
        self._was_resumed = False

    @property
    def size(self) -> int:
        return self._part.stat().st_size if self._part.exists() else 0

    def attempt(self) -> str | None:
        """Downloads the rest. Returns None on success, or the problem if a retry may help."""
        version = self._version.read_text() if self._version.exists() else ""
        # Without a version or a digest, a resume could join parts of different files unnoticed.
        start = self.size if version or self._sha256 else 0
        headers = {"Range": f"bytes={start}-"} if start else {}
        headers |= {"If-Range": version} if start and version else {}
        try:
            with self._client.get(self._url, headers) as response:
                problem = self._receive(response, start, version)
        except httpx2.TransportError as error:
            return str(error) or type(error).__name__
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise SetupError(f"cannot fetch {self._path.name}: {error}") from None
        return problem or self._check()

    def finish(self) -> None:
        self._part.replace(self._path)
        self._version.unlink(missing_ok=True)

    def _receive(self, response: httpx2.Response, start: int, version: str) -> str | None:
        status, headers = response.status_code, response.headers
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("content-range", ""))
        is_same = not (start and version) or _version_of(response) in ("", version)
        if status == 416 and headers.get("content-range") == f"bytes */{start}" and is_same:
            self._was_resumed = True  # an earlier process had downloaded all of it
            self._sha256 = self._sha256 or _announced_digest(response)
            return None
        if status == 416 or (status == 206 and not (span and int(span[1]) == start and is_same)):
            self._discard()
            return "the server cannot go on from where the download broke off"
        if status in _TRANSIENT_STATUSES:
            return f"the server answered {status}"
        if status not in (200, 206):
            raise refusal(response, self._path.name)
        self._was_resumed = status == 206
        start *= self._was_resumed
        self._sha256 = self._sha256 or _announced_digest(response)
        length = span[2] if span else headers.get("content-length", "")
        total = int(length) if length.isdecimal() and "content-encoding" not in headers else None
        with self._part.open("ab" if start else "wb") as file:
            self._version.write_text(_version_of(response), errors="replace")
            for data in _with_progress(response.iter_bytes(), self._path.name, start, total):
                file.write(data)
        return "the download ended early" if total and self.size < total else None

    def _discard(self) -> None:
        self._part.unlink(missing_ok=True)
        self._version.unlink(missing_ok=True)

    def _check(self) -> str | None:
        if self._sha256 is None or (found := _digest(self._part)) == self._sha256:
            return None
        self._discard()
        problem = f"{self._path.name} has SHA-256 {found}, and not {self._sha256}"
        if not self._was_resumed:
            raise SetupError(f"the download is damaged: {problem}")
        return problem


def _version_of(response: httpx2.Response) -> str:
    """The validator for `If-Range`: a strong ETag, or else the date."""
    tag, date = (response.headers.get(name, "") for name in ("etag", "last-modified"))
    version: str = tag if tag.startswith('"') else date
    return version if version.isascii() else ""


def _announced_digest(response: httpx2.Response) -> str | None:
    """The SHA-256 that Hugging Face gives for a large file, in its redirect."""
    tags = (
        each.headers.get("x-linked-etag", "").strip('"') for each in (*response.history, response)
    )
    return next((tag for tag in tags if SHA256.fullmatch(tag)), None)


def _digest(path: Path) -> str:
    log.info("checking the digest of %s", path.name.removesuffix(".part"))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _with_progress(
    chunks: Iterator[bytes], name: str, done: int, total: int | None
) -> Iterator[bytes]:
    next_line = 0.0
    with tqdm(desc=name, total=total, initial=done, unit="B", unit_scale=True, disable=None) as bar:
        for data in chunks:
            if bar.disable and time.monotonic() >= next_line:
                whole = f" of {total / 2**20:,.0f}" if total else ""
                log.info("downloading %s: %s%s MiB", name, f"{done / 2**20:,.0f}", whole)
                next_line = time.monotonic() + _LOG_SECONDS
            done += len(data)
            bar.update(len(data))
            yield data
