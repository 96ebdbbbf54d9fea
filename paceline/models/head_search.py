"""Finds the trained heads that fit a target: in its own file, in a repository, or beside it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.heads import TITLES, HeadKind, head_kind, mtp_layers
from common.model_file.shards import shards_of, size_of
from paceline.models.companions import head_size_limit, is_from_hub, offered
from paceline.models.pull import pull
from paceline.models.reference import Folder, GgufFile, Reference, Repository
from paceline.settings.model import FetchSettings
from paceline.settings.spec_types import SpecTypes
from worker.speculation.head_pairing import misfit, token_count

# The mark in a file's name, where that is not the kind itself.
_MARKS: dict[HeadKind, str] = {"gemma4": "mtp", "dflash2": "dflash", "lilicorr": "dflash"}

log = logging.getLogger(__name__)


class FoundHead(NamedTuple):
    name: str  # as -md would take it
    path: Path
    kind: HeadKind
    problem: str | None = None  # why it does not fit the target

    def __str__(self) -> str:
        return f"the {TITLES[self.kind]} head in {self.name}"


def refuse_as_model(path: Path) -> None:
    """Raises if a file cannot run by itself. llama.cpp would abort on some of those."""
    if kind := head_kind(GgufHeader.read_shards(path)):
        raise SetupError(
            f"{path} is a trained draft head ({TITLES[kind]}), which cannot run alone: "
            "give it to a worker as -md, with the model that it was trained for as -m",
            path,
        )


@dataclass(frozen=True)
class HeadSearch:
    reference: Reference  # the target's
    target: Path
    cache: Path
    fetching: FetchSettings

    @cached_property
    def header(self) -> GgufHeader:
        return GgufHeader.read_shards(self.target)

    def examine(self, name: str, path: Path, *, takes_layers: bool = False) -> FoundHead | None:
        """Returns the head that a file is, or None for a draft model. A whole model stands for its
        MTP layers if it is the target, or with `takes_layers`."""
        is_target = path.samefile(self.target)
        header = self.header if is_target else GgufHeader.read_shards(path)
        has_layers = (is_target or takes_layers) and mtp_layers(header)
        if not (kind := head_kind(header) or ("mtp" if has_layers else None)):
            return None
        path = self.target if is_target else path
        problem = misfit(self.header, header, kind) or _stray_token(path, header)
        return FoundHead(name, path, kind, problem)

    def first(self, kinds: Sequence[HeadKind], *, looks_beside: bool) -> FoundHead | None:
        """Returns the first head that fits. If none does, it says why."""
        rejected = []
        for head in self.each(kinds, looks_beside=looks_beside):
            if not head.problem:
                return head
            rejected.append(head)
        for head in rejected:
            log.warning("%s is not used: %s", head, head.problem)
        return None

    def each(self, kinds: Sequence[HeadKind], *, looks_beside: bool) -> Iterator[FoundHead]:
        """Yields the heads of these kinds, the best first. Each is fetched only when it is next."""
        if "mtp" in kinds and (own := self.examine(str(self.target), self.target)):
            yield own
        if isinstance(self.reference, Repository) and is_from_hub(self.target):
            yield from self.in_repository(self.reference, kinds)
        elif looks_beside and isinstance(self.reference, GgufFile):
            yield from self.in_folder(self.target.parent, kinds)
        elif looks_beside and isinstance(self.reference, Folder):
            yield from self.in_folder(self.reference.path, kinds)

    def in_repository(self, source: Repository, kinds: Sequence[HeadKind]) -> Iterator[FoundHead]:
        marks = list(dict.fromkeys(_MARKS.get(kind, kind) for kind in kinds))
        if not marks:
            return
        for file in offered(source, self.target, marks, self.cache, self.fetching):
            try:
                head = self.examine(file.source, pull(file, self.cache, self.fetching))
            except SetupError as error:
                log.warning("a head that %s offers is not used: %s", source.id, error)
                continue
            if head and head.kind in kinds:
                yield head

    def in_folder(self, folder: Path, kinds: Sequence[HeadKind]) -> list[FoundHead]:
        """Returns the heads that fit, by kind and then by how like the target's their names are.
        A folder may hold the heads of many models, so the others go unmentioned."""
        found, limit = [], head_size_limit(self.target)
        for path in sorted(folder.glob("*.gguf")):
            with suppress(SetupError, OSError):
                if path == shards_of(path)[0] and size_of(path) < limit:
                    head = self.examine(str(path), path)
                    found += [head] if head and head.kind in kinds and not head.problem else []

        def rank(head: FoundHead) -> tuple[int, float]:
            likeness = SequenceMatcher(None, head.path.stem.lower(), self.reference.name.lower())
            return kinds.index(head.kind), -likeness.ratio()

        return sorted(found, key=rank)


def _stray_token(path: Path, header: GgufHeader) -> str | None:
    """Checks the map from a reduced vocabulary to the target's ids, by which llama.cpp writes."""
    for tensor in header.tensors:
        if tensor.name == "d2t" and shards_of(path) == [path]:
            ids = np.fromfile(path, "<i8", tensor.shape[0], offset=tensor.start)
            if (strays := ids[(ids < 0) | (ids >= token_count(header))]).size:
                return f"it drafts token {strays[0]}, which is not in the vocabulary"
    return None


def pull_head(reference: Reference, model: Path, cache: Path, fetching: FetchSettings) -> None:
    """Fetches the head that a worker would take from a pulled model's repository."""
    if isinstance(reference, Repository):
        search = HeadSearch(reference, model, cache, fetching)
        search.first(SpecTypes.parse("auto").head_kinds, looks_beside=False)
