"""Decides from -md and --spec-type whether a worker has a draft model, a trained head or neither.

It never has both. What -md names comes first, then the target's own head, then its repository's.
"""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.heads import HeadKind
from paceline.models.cache import ModelCache
from paceline.models.head_search import FoundHead, HeadSearch
from paceline.models.pull import pull
from paceline.models.reference import Folder, Reference, Repository, parse_reference
from paceline.settings.spec_types import SpecTypes
from paceline.settings.worker import WorkerSettings
from worker.speculation.pairing import check_pair

log = logging.getLogger(__name__)


class Chosen(NamedTuple):
    path: Path
    kind: HeadKind | None = None  # None for a draft model
    is_optional: bool = False  # no flag asked for this head, so it must cost the target nothing


def choose_drafter(settings: WorkerSettings, search: HeadSearch) -> Chosen | None:
    """Fetches and checks it. Under `-md auto` this is only a head: `with_best_draft` looks for a
    draft model if there is none."""
    text, types = settings.draft_reference, settings.spec_type
    if text is None and settings.draft_model:  # -md none
        return None
    if text in (None, "auto"):
        head = search.first(types.head_kinds, looks_beside=bool(text or types.asked_heads))
        chosen = head and Chosen(head.path, head.kind, is_optional=not types.asked_heads)
    else:
        chosen = _checked(fetch_named(text, types, search), search)
    if types.wants_only_a_head and not (chosen and chosen.kind in types.head_kinds):
        instead = f"{chosen.path} is none, but is used" if chosen else "none was found; see -md"
        log.warning("--spec-type asks for a %s head: %s", " or ".join(types.asked_heads), instead)
    return chosen


def _checked(named: FoundHead | Path, search: HeadSearch) -> Chosen:
    if isinstance(named, Path):
        check_pair(search.header, GgufHeader.read(named))
        return Chosen(named)
    if named.problem:
        raise SetupError(f"{named} does not fit the target: {named.problem}", named.name)
    return Chosen(named.path, named.kind)


def fetch_named(text: str, types: SpecTypes, search: HeadSearch) -> FoundHead | Path:
    """Returns the head that a value of -md stands for, or else the path of the draft model."""
    reference, rejected = parse_reference(text), None
    for head in _offers(reference, types, search):
        if not head.problem:
            return head
        rejected = head
    try:
        path = pull(reference, search.cache, search.fetching)
    except SetupError:
        if rejected:  # there are only heads, and why they do not fit is of more use
            return rejected
        raise
    takes_layers = types.wants_only_a_head and "mtp" in types.head_kinds
    return search.examine(str(path), path, takes_layers=takes_layers) or path


def _offers(reference: Reference, types: SpecTypes, search: HeadSearch) -> Iterable[FoundHead]:
    """The heads in a folder or a repository that -md names. As in llama-server, they come before
    its model. A repository is not asked again once it has given a draft model."""
    if isinstance(reference, Folder):
        return search.in_folder(reference.path, types.head_kinds)
    if not isinstance(reference, Repository) or reference.file:
        return ()
    cached = {each.source: each.path for each in ModelCache(search.cache).entries()}
    is_a_draft_model = cached.get(reference.source) not in (None, search.target)
    if is_a_draft_model and not types.asked_heads:
        return ()
    return search.in_repository(reference, types.head_kinds)
