"""Pulls a model from an OCI registry. Ollama's registry speaks the same protocol."""

import base64
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import parse_http_list, parse_keqv_list

import httpx2
import msgspec

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from paceline.models.cache import PROJECTOR_FILE, TEMPLATE_FILE
from paceline.models.client import Client, Unauthorized, host_of, is_loopback, refusal
from paceline.models.download import download
from paceline.models.image_manifest import OLLAMA_LIST, OLLAMA_MODEL, Layer, Manifest, model_layers
from paceline.models.ollama import refuse_own_engines_file
from paceline.models.reference import DOCKER_HUB, Image

_ACCEPT = ", ".join(
    [
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.docker.distribution.manifest.v2+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
        OLLAMA_LIST,
    ]
)
_LARGEST_DOCUMENT = 4 * 2**20
_LARGEST_HEADER = 32 * 2**20  # of a GGUF; the largest vocabularies take half of this
_MOST_CHILDREN = 16


class _Token(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class Registry:
    def __init__(self, client: Client, image: Image) -> None:
        self._client, self._image = client, image
        self._host = "registry-1.docker.io" if image.host == DOCKER_HUB else image.host
        scheme = "http" if is_loopback(self._host) else "https"
        self._url = f"{scheme}://{self._host}/v2/{image.repository}"
        self._credentials = client.authorizations.pop(image.host, None) or _docker_login(image.host)

    def pull(self, folder: Path) -> Path:
        manifest = self._model_manifest()
        layers = model_layers(manifest, self._image.source)
        if (first := layers[min(layers)]).media_type == OLLAMA_MODEL:
            self._check_header(first)
        extras = {TEMPLATE_FILE: manifest.template, PROJECTOR_FILE: manifest.projector}
        for name in extras:
            (folder / name).unlink(missing_ok=True)  # an interrupted pull's
        present = {name: layer for name, layer in extras.items() if layer}
        for name, layer in (layers | present).items():
            url, digest = f"{self._url}/blobs/{layer.digest}", layer.digest.removeprefix("sha256:")
            try:
                download(self._client, url, folder / name, digest)
            except Unauthorized as error:  # a token lasts only minutes
                self._log_in(error.response)
                download(self._client, url, folder / name, digest)
        return folder / min(layers)

    def _model_manifest(self) -> Manifest:
        """The image's manifest, or the first child of its index that has a GGUF."""
        index = manifest = self._manifest(self._image.version)
        place = "blobs" if index.media_type == OLLAMA_LIST else "manifests"
        for child in index.children[:_MOST_CHILDREN]:
            if (manifest := self._manifest(child.digest, place)).has_gguf:
                break
        return manifest

    def _check_header(self, layer: Layer) -> None:
        """Refuses one of Ollama's files that llama.cpp cannot load, from its first megabytes."""
        _, data = self._document(f"{self._url}/blobs/{layer.digest}", {}, _LARGEST_HEADER)
        with suppress(EOFError, ValueError):  # the download then says what is wrong
            refuse_own_engines_file(GgufHeader.from_bytes(data), self._image.source)

    def _manifest(self, version: str, place: str = "manifests") -> Manifest:
        url, source = f"{self._url}/{place}/{version}", self._image.source
        response, data = self._document(url, {"Accept": _ACCEPT})
        if response.status_code == 401:
            self._log_in(response)
            response, data = self._document(url, {"Accept": _ACCEPT})
        if response.status_code != 200:
            raise refusal(response, source, self._image.host)
        if (
            version.startswith("sha256:")
            and version != f"sha256:{hashlib.sha256(data).hexdigest()}"
        ):
            raise SetupError(f"the manifest of {source} does not match its digest")
        try:
            return msgspec.json.decode(data, type=Manifest)
        except ValueError as error:
            raise SetupError(
                f"{self._host} sent no usable manifest for {source}: {error}"
            ) from None

    def _log_in(self, refused: httpx2.Response) -> None:
        """Answers a 401, with the credentials or with a token from the service that it names."""
        if host_of(refused.url) != self._host:
            return
        scheme, _, rest = refused.headers.get("www-authenticate", "").partition(" ")
        authorizations, credentials = self._client.authorizations, self._credentials or ""
        if scheme.lower() != "bearer" or credentials.startswith("Bearer "):
            authorizations |= {self._host: credentials} if credentials else {}
            return
        try:
            fields = parse_keqv_list(parse_http_list(rest))
            realm = httpx2.URL(fields["realm"])
        except (LookupError, ValueError, httpx2.InvalidURL):
            raise SetupError(
                f"{self._host} asks for a token, but does not say from where"
            ) from None
        if realm.scheme != "https" and not (
            is_loopback(host_of(realm)) and is_loopback(self._host)
        ):
            raise SetupError(f"{self._host} gives its tokens at {host_of(realm)}, without HTTPS")
        query = {"scope": f"repository:{self._image.repository}:pull"}
        query |= {name: fields[name] for name in ("service", "scope") if name in fields}
        authorizations.pop(self._host, None)
        self._client.authorizations = authorizations | (
            {host_of(realm): credentials} if credentials else {}
        )
        response, data = self._document(str(realm.copy_merge_params(query)), {})
        self._client.authorizations = authorizations
        if response.status_code != 200:
            raise refusal(response, self._image.source, self._image.host)
        with suppress(ValueError):
            grant = msgspec.json.decode(data, type=_Token)
            authorizations[self._host] = f"Bearer {grant.token or grant.access_token}"

    def _document(
        self, url: str, headers: dict[str, str], limit: int = _LARGEST_DOCUMENT
    ) -> tuple[httpx2.Response, bytes]:
        data = bytearray()
        try:
            with self._client.get(url, headers) as response:
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > limit:
                        break
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise SetupError(f"cannot reach {urlsplit(url).netloc}: {error}") from None
        return response, bytes(data)


def _docker_login(host: str) -> str | None:
    """The credentials that `docker login` or `oras login` stored, unless a helper holds them."""
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    key = "https://index.docker.io/v1/" if host == DOCKER_HUB else host
    with suppress(OSError, ValueError, LookupError, TypeError):
        encoded = msgspec.json.decode(path.read_bytes())["auths"][key]["auth"]
        return f"Basic {encoded}" if b":" in base64.b64decode(encoded, validate=True) else None
    return None
