"""Downloads from a Hugging Face repository, into the hub's own cache."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from common.errors import SetupError

# With no quant named, the first of these that the repository has.
_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_REFUSED = (401, 403, 404)


class HubRepository:
    """One revision of a repository, so that its files belong together."""

    def __init__(self, repository: str) -> None:
        self._id = repository
        with self._explained():
            info = HfApi().model_info(repository, timeout=30)
        self._revision = info.sha
        self.files = sorted(sibling.rfilename for sibling in info.siblings or [])

    def download(self, files: Sequence[str]) -> Path:
        """Returns the first file. The others lie beside it as they do in the repository."""
        with self._explained():
            paths = [hf_hub_download(self._id, file, revision=self._revision) for file in files]
        return Path(paths[0])

    def gguf_files(self, quant: str | None) -> list[str]:
        """The file of one quant, or all of its shards. Empty if the repository has no such GGUF."""
        models: dict[str, list[str]] = {}
        for file in self.files:
            if file.endswith(".gguf") and "mmproj" not in file.lower():
                models.setdefault(_SHARD.sub("", file), []).append(file)
        for wanted in [quant] if quant else _PREFERRED_QUANTS:
            pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}([-./])", re.IGNORECASE)
            if matches := [name for name in models if pattern.search(name)]:
                return models[min(matches, key=len)]
        return [] if quant else next(iter(models.values()), [])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except HfHubHTTPError as error:
            status = error.response.status_code
            hint = "; check the name, or set HF_TOKEN if it is gated" if status in _REFUSED else ""
            raise SetupError(
                f"cannot fetch {self._id}: it is no local path, and Hugging Face answered "
                f"{status}{hint}"
            ) from None
        except (httpx2.HTTPError, OSError, ValueError) as error:
            raise SetupError(f"cannot fetch {self._id} from Hugging Face: {error}") from None
