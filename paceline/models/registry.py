"""Pulls a model from an OCI registry. Ollama's registry speaks the same protocol."""

import base64
import hashlib
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated
from urllib.parse import urlsplit
from urllib.request import parse_http_list, parse_keqv_list

import httpx2
import msgspec

from common.errors import SetupError
from common.model_file.shards import shard_names
from paceline.models.client import Client, Unauthorized, host_of, is_loopback, refusal
from paceline.models.download import download
from paceline.models.reference import DOCKER_HUB, Image

_ACCEPT = ", ".join(
    [
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.docker.distribution.manifest.v2+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
    ]
)
_OLLAMA_MODEL = "application/vnd.ollama.image.model"
_ADAPTERS = ("application/vnd.ollama.image.adapter", "application/vnd.docker.ai.gguf.v3.lora")
_TITLES = ("org.opencontainers.image.title", "org.cncf.model.filepath")
_LARGEST_DOCUMENT = 4 * 2**20


class Layer(msgspec.Struct, rename="camel"):
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
    media_type: str = ""
    size: int = 0
    annotations: dict[str, str] | None = None

    @property
    def title(self) -> str:
        """The layer's file name, without any folders that the registry put in it."""
        titles = ((self.annotations or {}).get(key, "") for key in _TITLES)
        return PurePosixPath(next(filter(None, titles), "")).name


class Manifest(msgspec.Struct):
    layers: list[Layer] = []
    manifests: list[Layer] = []  # of an index


class _Token(msgspec.Struct):
    token: str = ""
    access_token: str = ""


def model_layers(manifest: Manifest, name: str) -> dict[str, Layer]:
    """The GGUF's layer, or those of its shards, by file name."""
    if any(layer.media_type in _ADAPTERS for layer in manifest.layers):
        raise SetupError(
            f"{name} has an adapter: give its base model to -m, and the adapter to --lora"
        )
    layers = list(filter(_is_model, manifest.layers))
    titles = sorted(layer.title for layer in layers)
    if not layers:
        kinds = ", ".join(sorted({layer.media_type for layer in manifest.layers})) or "none"
        raise SetupError(f"{name} has no layer that is a plain GGUF file; its layers are: {kinds}")
    if len(layers) == 1:
        return {"model.gguf": layers[0]}
    if titles == shard_names(titles[0]):
        return {layer.title: layer for layer in layers}
    if any(titles):
        raise SetupError(
            f"{name} has several GGUF files that are not one model: {', '.join(titles)}"
        )
    return dict(zip(shard_names(f"model-00001-of-{len(layers):05}.gguf"), layers, strict=True))


def _is_model(layer: Layer) -> bool:
    # ORAS gives every file a tar media type by default, so the file name is checked too.
    is_packed = "cncf.model" in layer.media_type and ".tar" in layer.media_type
    is_named = layer.title.lower().endswith(".gguf") and not is_packed
    is_gguf = is_named or layer.media_type == _OLLAMA_MODEL or "gguf" in layer.media_type
    return is_gguf and "mmproj" not in f"{layer.media_type} {layer.title.lower()}"


class Registry:
    def __init__(self, client: Client, image: Image) -> None:
        self._client, self._image = client, image
        self._host = "registry-1.docker.io" if image.host == DOCKER_HUB else image.host
        scheme = "http" if is_loopback(self._host) else "https"
        self._url = f"{scheme}://{self._host}/v2/{image.repository}"
        self._credentials = client.authorizations.pop(image.host, None) or _docker_login(image.host)

    def pull(self, folder: Path) -> Path:
        manifest = self._manifest(self._image.version)
        if manifest.manifests:  # weights are the same on every platform
            manifest = self._manifest(manifest.manifests[0].digest)
        layers = model_layers(manifest, self._image.source)
        for name, layer in layers.items():
            url, digest = f"{self._url}/blobs/{layer.digest}", layer.digest.removeprefix("sha256:")
            try:
                download(self._client, url, folder / name, digest)
            except Unauthorized as error:  # a token lasts only minutes
                self._log_in(error.response)
                download(self._client, url, folder / name, digest)
        return folder / min(layers)

    def _manifest(self, version: str) -> Manifest:
        url, source = f"{self._url}/manifests/{version}", self._image.source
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

    def _document(self, url: str, headers: dict[str, str]) -> tuple[httpx2.Response, bytes]:
        data = b""
        try:
            with self._client.get(url, headers) as response:
                for chunk in response.iter_bytes():
                    if len(data := data + chunk) > _LARGEST_DOCUMENT:
                        break
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise SetupError(f"cannot reach {urlsplit(url).netloc}: {error}") from None
        return response, data


def _docker_login(host: str) -> str | None:
    """The credentials that `docker login` or `oras login` stored, unless a helper holds them."""
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    key = "https://index.docker.io/v1/" if host == DOCKER_HUB else host
    with suppress(OSError, ValueError, LookupError, TypeError):
        encoded = msgspec.json.decode(path.read_bytes())["auths"][key]["auth"]
        return f"Basic {encoded}" if b":" in base64.b64decode(encoded, validate=True) else None
    return None
