"""Downloads from a Hugging Face repository, into the hub's own cache."""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    scan_cache_dir,
)
from huggingface_hub.errors import HfHubHTTPError

from common.errors import SetupError
from paceline.models.client import Client, host_of
from paceline.models.download import SHA256, download

_REFUSED = (401, 403, 404)
_ADVICE = "; check the name, or if it is gated, accept its terms and give -hft or HF_TOKEN"


def remove_from_hub(paths: Sequence[Path]) -> None:
    """Deletes files through the hub's library, which keeps blobs that other revisions share."""
    for repository in {p for path in paths for p in path.parents if p.name.startswith("models--")}:
        cache = scan_cache_dir(repository.parent)
        files = (
            file for each in cache.repos for version in each.revisions for file in version.files
        )
        real_paths = {path.parent.resolve() / path.name for path in paths}
        cache.delete_files(*(file for file in files if file.file_path in real_paths)).execute()


def downloaded_checkpoint(repository: str) -> Path | None:
    """The folder of a repository's newest revision whose weights are in the hub's cache."""
    weights = _folder_of(repository).glob("snapshots/*/*.safetensors")
    newest = max(weights, key=lambda path: path.lstat().st_mtime_ns, default=None)
    return newest and newest.parent


def _folder_of(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


class HubRepository:
    """One revision of a repository, so that its files belong together."""

    def __init__(self, repository: str, token: str | None, scratch: Path) -> None:
        self._id, self._token, self._scratch = repository, token, scratch
        with self._as_setup_errors():
            info = HfApi(token=token).model_info(repository, timeout=30, files_metadata=True)
        self._revision = info.sha
        self.sizes = {each.rfilename: each.size or 0 for each in info.siblings or []}
        self.files = sorted(self.sizes)

    def download(self, files: Sequence[str]) -> Path:
        """Downloads files, and returns the first one's path. They keep the repository's layout."""
        paths = []
        with self._as_setup_errors():
            for file in files:
                if file.endswith((".gguf", ".safetensors")):
                    self._fetch_blob(file)
                paths.append(
                    hf_hub_download(self._id, file, revision=self._revision, token=self._token)
                )
        return Path(paths[0])

    def _fetch_blob(self, file: str) -> None:
        """Downloads weights to where the hub's library will find them. Its own download neither
        checks their digest nor resumes after an interrupted process."""
        url = hf_hub_url(self._id, file, revision=self._revision)
        metadata = get_hf_file_metadata(url, token=self._token, timeout=30)
        digest = metadata.etag or ""
        blob = _folder_of(self._id) / "blobs" / digest
        needs_xet = (metadata.size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE
        if needs_xet or not SHA256.fullmatch(digest) or blob.exists():
            return
        path = self._scratch / Path(file).name
        tokens = {host_of(httpx2.URL(url)): self._token} if self._token else {}
        with closing(Client(tokens)) as client:
            download(client, url, path, digest)
        blob.parent.mkdir(parents=True, exist_ok=True)
        # A move to another disk is a copy, which must not be seen half done.
        shutil.move(path, moved := blob.with_suffix(f".{secrets.token_hex(4)}.incomplete"))
        moved.replace(blob)

    @contextmanager
    def _as_setup_errors(self) -> Iterator[None]:
        try:
            yield
        except HfHubHTTPError as error:
            status = error.response.status_code
            raise SetupError(
                f"cannot fetch {self._id}: it is no local path, and Hugging Face answered "
                f"{status}{_ADVICE if status in _REFUSED else ''}"
            ) from None
        except (httpx2.HTTPError, OSError, ValueError) as error:
            raise SetupError(f"cannot fetch {self._id} from Hugging Face: {error}") from None
