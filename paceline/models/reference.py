"""Parses what `-m` and `-md` take: a file, a folder, a repository, a URL, or a registry's image."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit, urlunsplit

from common.errors import SetupError
from paceline.settings.values import expand

DOCKER_HUB = "docker.io"
OLLAMA_HOST, _OLLAMA_NAMESPACE = "registry.ollama.ai", "library"

_REPOSITORY = re.compile(
    r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w-]+)|/(?P<file>.+\.gguf))?", re.ASCII
)
_PART = r"\w[\w.-]*"
_IMAGE = re.compile(
    rf"(?P<path>(?:(?:{_PART}|\[[0-9a-f:]+])(?::\d{{1,5}})?/)?{_PART}(?:/{_PART})*)"
    rf"(?::(?P<tag>{_PART}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)
_FORMS = "a GGUF file, a folder, OWNER/REPO[:QUANT], https://, ollama:// or oci://"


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
    file: str | None = None

    @property
    def name(self) -> str:
        return self.id

    @property
    def source(self) -> str:
        """The model's name in the cache, and in messages."""
        return (
            f"hf://{self.id}/{self.file}" if self.file else f"{self.id}:{self.quant or 'default'}"
        )


@dataclass(frozen=True)
class Url:
    address: str = field(repr=False)  # its query may hold a signature
    sha256: str | None
    secret: str | None = field(repr=False)

    @property
    def file(self) -> str:
        name = PurePosixPath(unquote(urlsplit(self.address).path)).name
        return name if name.endswith(".gguf") and name.isprintable() else "model.gguf"

    @property
    def name(self) -> str:
        return self.file.removesuffix(".gguf")

    @property
    def source(self) -> str:
        address, _, query = self.address.partition("?")
        query = query and f"?{hashlib.sha256(query.encode(errors='replace')).hexdigest()[:8]}"
        return address + query + (f"#sha256={self.sha256}" if self.sha256 else "")


@dataclass(frozen=True)
class Image:
    scheme: str
    host: str
    repository: str
    version: str  # a tag or a digest

    @property
    def name(self) -> str:
        name = self.repository.removeprefix(f"{_OLLAMA_NAMESPACE}/")
        return name if ":" in self.version else f"{name}:{self.version}"

    @property
    def source(self) -> str:
        mark = "@" if ":" in self.version else ":"
        return f"{self.scheme}://{self.host}/{self.repository}{mark}{self.version}"


Reference = GgufFile | Folder | Repository | Url | Image


def parse_reference(text: str) -> Reference:
    """Parses a reference. A path that exists wins, even if it looks like a repository or quant."""
    if match := re.match(r"\s*([a-zA-Z][a-zA-Z0-9+]*)://", text):
        return _with_scheme(match[1].lower(), text[match.end() :].strip())
    try:
        if local := _on_disk(expand(text).absolute()):
            return local
    except OSError as error:
        raise SetupError(f"cannot look for a model at {text}: {error.strerror}", text) from None
    if not text.lower().endswith(".gguf") and (repository := _repository(text)):
        return repository
    raise SetupError(f"no model at {text}: give {_FORMS}", text)


def _with_scheme(scheme: str, rest: str) -> Reference:
    if scheme in ("http", "https"):
        return _url(f"{scheme}://{rest}")
    if scheme in ("oci", "ollama"):
        return _image(scheme, rest)
    if scheme != "hf":
        raise SetupError(f"cannot fetch a model by {scheme}://: give {_FORMS}")
    if repository := _repository(rest):
        return repository
    raise SetupError(f"{rest} is not OWNER/REPO[:QUANT] or OWNER/REPO/FILE.gguf on Hugging Face")


def _on_disk(path: Path) -> GgufFile | Folder | None:
    if path.is_dir():
        return Folder(path.resolve(), None)
    if path.exists():
        return GgufFile(path)
    before, _, quant = str(path).rpartition(":")
    return (
        Folder(Path(before).resolve(), quant.upper()) if before and Path(before).is_dir() else None
    )


def _repository(text: str) -> Repository | None:
    if not (match := _REPOSITORY.fullmatch(text)):
        return None
    quant = (match["quant"] or "default").upper()
    return Repository(match["id"], None if quant in ("DEFAULT", "LATEST") else quant, match["file"])


def _url(text: str) -> Url:
    try:
        url = urlsplit(text)
        if not (url.hostname and url.port != 0):
            raise ValueError
    except ValueError:  # the message might quote a password
        raise SetupError("a model's URL needs a valid host and port") from None
    digest = re.fullmatch(r"sha256[=:]([0-9a-f]{64})", url.fragment.lower())
    if url.fragment and not digest:
        raise SetupError("a model's URL may end in #sha256= and 64 hexadecimal digits")
    secret, _, host = url.netloc.rpartition("@")
    # A /blob/ URL, as copied from a browser, is the file's web page and not its content.
    path = url.path.replace("/blob/", "/resolve/", 1) if host == "huggingface.co" else url.path
    address = urlunsplit((url.scheme, host.lower(), path, url.query, ""))
    return Url(address, digest[1] if digest else None, unquote(secret) or None)


def _image(scheme: str, text: str) -> Image:
    if not (match := _IMAGE.fullmatch(text)):
        form = "[HOST/][OWNER/]NAME[:TAG]" if scheme == "ollama" else "HOST/NAME[:TAG|@DIGEST]"
        raise SetupError(f"a model at {scheme}:// is written {scheme}://{form}")
    parts = match["path"].split("/")
    has_host = len(parts) > 1 and (re.search("[.:]", parts[0]) or parts[0] == "localhost")
    host = parts.pop(0).lower() if has_host else OLLAMA_HOST if scheme == "ollama" else DOCKER_HUB
    if len(parts) == 1 and (scheme == "ollama" or host == DOCKER_HUB):
        parts.insert(0, _OLLAMA_NAMESPACE if scheme == "ollama" else "ai")
    return Image(scheme, host, "/".join(parts), match["digest"] or match["tag"] or "latest")
