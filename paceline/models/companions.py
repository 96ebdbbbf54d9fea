"""Finds the files that a repository offers beside a model: trained heads, and image projectors.

    listings/HASH.json   {"format": 1, "sizes": {FILE: BYTES}}   a repository's GGUFs

A listing is fetched once for each downloaded model, so later starts need no network, even to learn
that there is no companion. A companion is an entry of the model cache like any other.
"""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

import msgspec
from huggingface_hub import get_token

from common.errors import SetupError
from common.model_file.shards import shard_names, size_of
from paceline.models.hub import HubRepository
from paceline.models.listing import pick_gguf
from paceline.models.pull import pull
from paceline.models.reference import Reference, Repository
from paceline.settings.model import FetchSettings
from worker.costs import store

_FORMAT = 1
PROJECTOR = "mmproj"
# Some repositories mark whole models as they would a head. A file is taken for one of those if it
# has this share of the model's size, and this many bytes.
_WHOLE_SHARE, _WHOLE_BYTES = 0.8, 2**30

log = logging.getLogger(__name__)


class _Listing(msgspec.Struct):
    format: int
    sizes: dict[str, int]


def pull_companion(
    reference: Reference,
    model: Path,
    kinds: Sequence[str],
    cache_dir: Path,
    fetching: FetchSettings,
) -> Path | None:
    """Fetches the companion of the first of these kinds that the model's repository has. `model` is
    the pulled file. Raises only if there is a companion, and it cannot be fetched."""
    if isinstance(reference, Repository) and is_from_hub(model):
        for each in offered(reference, model, kinds, cache_dir, fetching):
            return pull(each, cache_dir, fetching)
    return None


def offered(
    repository: Repository,
    model: Path,
    kinds: Sequence[str],
    cache_dir: Path,
    fetching: FetchSettings,
) -> list[Repository]:
    """Returns the repository's best file of each kind for a model, which may be from elsewhere."""
    sizes = _listing(repository.id, model, cache_dir, fetching)
    own = [file for file in sizes if model.as_posix().endswith(f"/{file}")]
    name = max(own, key=len) if own else model.name
    largest = head_size_limit(model)
    others = [file for file in sizes if file != name or not own]
    small = [f for f in others if sum(sizes.get(each, 0) for each in shard_names(f)) < largest]
    picks = (
        pick_companion(others, name, kind)
        if kind == PROJECTOR
        else pick_companion(small, name, kind, repository.quant)
        for kind in kinds
    )
    return [Repository(repository.id, None, file) for file in dict.fromkeys(picks) if file]


def pick_companion(
    files: Iterable[str], model: str, kind: str, quant: str | None = None
) -> str | None:
    """Picks as llama.cpp does: from the model's folder or the nearest above it, the file with this
    quant, or else with the nearest number of bits. Failing those, it looks in folders that hold no
    model, such as MTP/."""
    files = [file for file in files if file.endswith(".gguf") and file == shard_names(file)[0]]
    mark = "(?i:mmproj)" if kind == PROJECTOR else f"{kind}-|(?i:(^|/){kind}/)"
    above, bits = PurePosixPath(model).parents, _bits(quant or _quant_of(model))

    def is_within_reach(file: str) -> bool:
        folder = PurePosixPath(file).parent
        beside = (f for f in files if PurePosixPath(f).parent == folder and not re.search(mark, f))
        return folder in above or not pick_gguf(beside, None)

    def distance(file: str) -> tuple[int, bool, int]:
        folder = PurePosixPath(file).parent
        has_quant = bool(quant) and f"-{quant}.".upper() in file.upper()
        steps = above.index(folder) if folder in above else len(above)
        return steps, not has_quant, abs(_bits(_quant_of(file)) - bits)

    marked = (file for file in files if re.search(mark, file) and is_within_reach(file))
    return min(marked, key=distance, default=None)


def head_size_limit(model: Path) -> float:
    return max(_WHOLE_SHARE * size_of(model), _WHOLE_BYTES)


def _quant_of(file: str) -> str:
    match = re.search(r"[-.](\w+?)(-\d{5}-of-\d{5})?\.gguf$", file)
    return match[1] if match else ""


def _bits(quant: str) -> int:
    return int(match[0]) if (match := re.search(r"\d{1,9}", quant)) else 0


def is_from_hub(model: Path) -> bool:
    """Whether a GGUF was downloaded as it is. A converted one lies in Paceline's own cache."""
    return any(folder.name == "snapshots" for folder in model.parents)


def _listing(
    repository: str, model: Path, cache_dir: Path, fetching: FetchSettings
) -> dict[str, int]:
    # A downloaded model's path holds its revision, so a newer one gets a new listing.
    path = store.file_for(cache_dir / "listings", ascii((repository, os.fspath(model))))
    if (stored := store.read(path, _Listing)) and stored.format == _FORMAT:
        return stored.sizes
    if fetching.offline:
        return {}
    try:
        sizes = HubRepository(repository, fetching.hf_token or get_token(), cache_dir).sizes
    except SetupError as error:
        log.info("not looking for companion files: %s", error)
        return {}
    sizes = {file: size for file, size in sizes.items() if file.endswith(".gguf")}
    store.write(path, _Listing(_FORMAT, sizes))
    return sizes
