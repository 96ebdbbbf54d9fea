"""Lists the draft models to try for a target."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import msgspec

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.shards import size_of
from paceline.models.cache import ModelCache
from paceline.models.ollama import all_stored
from paceline.models.pull import pull
from paceline.models.reference import parse_reference
from paceline.settings.model import FetchSettings
from worker.speculation.pairing import vocabulary_difference

_LARGEST_SHARE = 0.4  # of the target's size; a larger model costs about what it saves
_MAX_FOUND = 4


class Candidate(NamedTuple):
    reference: str
    path: Path | None = None
    problem: str | None = None  # why it cannot draft


class _KnownDraft(msgspec.Struct):
    reference: str
    mib: int
    families: list[str]
    name: str = ""


def given(
    references: Sequence[str], target: Path, cache: Path, fetching: FetchSettings
) -> list[Candidate]:
    """Fetches the candidates that the user named."""
    header = GgufHeader.read(target)
    paths = {each: pull(parse_reference(each), cache, fetching) for each in references}
    return [_checked(reference, path, header) for reference, path in paths.items()]


def found(target: Path, cache: Path, fetching: FetchSettings) -> list[Candidate]:
    """Fetches the known drafts of the target's family, and adds compatible local models."""
    header, largest = GgufHeader.read(target), _LARGEST_SHARE * size_of(target)
    candidates = []
    for reference in known_for(header, largest):
        try:
            candidates += given([reference], target, cache, fetching)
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
    families = {target.get("tokenizer.ggml.pre"), target.get("general.architecture")}
    return [
        known.reference
        for known in msgspec.convert(table["draft"], list[_KnownDraft])
        if families.intersection(known.families)
        and re.search(known.name, target.get("general.name", ""), re.IGNORECASE)
        and known.mib * 2**20 <= largest_bytes
    ]


def _checked(reference: str, path: Path, target: GgufHeader) -> Candidate:
    try:
        difference = vocabulary_difference(target, GgufHeader.read(path))
    except SetupError as error:
        return Candidate(reference, path, str(error))
    return Candidate(reference, path, difference and f"its vocabulary differs: {difference}")
