"""Lists the draft models and trained heads to try for a target."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import msgspec

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.heads import HeadKind, head_kind
from common.model_file.kinds import pooling_of
from common.model_file.shards import size_of
from paceline.models.cache import ModelCache
from paceline.models.head_search import FoundHead, HeadSearch
from paceline.models.ollama import all_stored
from paceline.models.pull import pull
from paceline.models.reference import parse_reference
from paceline.settings.drafter_choice import fetch_named
from paceline.settings.model import FetchSettings
from paceline.settings.spec_types import SpecTypes
from worker.speculation.pairing import vocabulary_difference

_LARGEST_SHARE = 0.4  # of the target's size; a larger model costs about what it saves
_MAX_FOUND = 4


class Candidate(NamedTuple):
    reference: str
    path: Path | None = None
    problem: str | None = None  # why it cannot draft
    kind: HeadKind | None = None  # of a trained head


class _KnownDraft(msgspec.Struct):
    reference: str
    mib: int
    families: list[str]
    name: str = ""


def given(references: Sequence[str], search: HeadSearch, types: SpecTypes) -> list[Candidate]:
    """Fetches the candidates that the user named. Each is what it would be for -md."""
    candidates = []
    for reference in dict.fromkeys(references):
        named = fetch_named(reference, types, search)
        if isinstance(named, FoundHead):
            candidates.append(Candidate(reference, named.path, named.problem, named.kind))
        else:
            candidates.append(_checked(reference, named, search.header))
    return candidates


def heads(search: HeadSearch, types: SpecTypes) -> list[Candidate]:
    """Fetches the target's own head, and those of its repository or folder."""
    each = search.each(types.head_kinds, looks_beside=True)
    return [Candidate(head.name, head.path, head.problem, head.kind) for head in each]


def found(target: Path, cache: Path, fetching: FetchSettings) -> list[Candidate]:
    """Fetches the known drafts of the target's family, and adds compatible local models."""
    header, largest = GgufHeader.read(target), _LARGEST_SHARE * size_of(target)
    candidates = []
    for reference in known_for(header, largest):
        try:
            path = pull(parse_reference(reference), cache, fetching)
            candidates.append(_checked(reference, path, header))
        except SetupError as error:
            candidates.append(Candidate(reference, None, str(error)))
    for reference, path in sorted(_local_models(cache), key=lambda each: size_of(each[1])):
        is_new = path not in (each.path for each in candidates)
        if is_new and size_of(path) <= largest and len(candidates) < _MAX_FOUND:
            checked = _checked(reference, path, header)
            candidates += [] if checked.problem else [checked]
    return candidates


def _local_models(cache: Path) -> Iterator[tuple[str, Path]]:
    yield from all_stored()
    for entry in ModelCache(cache).entries():
        if entry.path:
            # The source of a converted folder, or of a signed URL, is not a reference.
            yield str(entry.path) if re.search(r"^/|\?", entry.source) else entry.source, entry.path


def known_for(target: GgufHeader, largest_bytes: float) -> list[str]:
    table = tomllib.loads((resources.files(__package__) / "families.toml").read_text())
    families = {target.get("tokenizer.ggml.pre"), target.architecture}
    return [
        known.reference
        for known in msgspec.convert(table["draft"], list[_KnownDraft])
        if families.intersection(known.families)
        and re.search(known.name, target.get("general.name", ""), re.IGNORECASE)
        and known.mib * 2**20 <= largest_bytes
    ]


def _checked(reference: str, path: Path, target: GgufHeader) -> Candidate:
    try:
        header = GgufHeader.read_shards(path)
    except SetupError as error:
        return Candidate(reference, path, str(error))
    if head_kind(header):  # one in the cache may be any model's
        return Candidate(reference, path, "it is a trained head")
    if pooling_of(header):
        return Candidate(reference, path, "it generates no text")
    difference = vocabulary_difference(target, header)
    return Candidate(reference, path, difference and f"its vocabulary differs: {difference}")
