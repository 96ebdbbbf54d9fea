"""The names by which clients know a worker's model."""

import os

from paceline.models.reference import parse_reference
from paceline.settings.worker import DEFAULT_TARGET, WorkerSettings


def model_name(settings: WorkerSettings) -> str:
    return model_names(settings)[0]


def model_names(settings: WorkerSettings) -> list[str]:
    """Returns the model's name and then its aliases. The whole of -a is one of them, since clients
    of release 0.2 know the model by that, commas and all."""
    if not settings.alias:
        return [name_of(settings.reference or DEFAULT_TARGET)]
    whole = _as_text(settings.alias)
    return list(dict.fromkeys(filter(None, [*map(str.strip, whole.split(",")), whole])))


def name_of(reference: str) -> str:
    return _as_text(parse_reference(reference).name)


def _as_text(name: str) -> str:
    """Replaces invalid bytes, since a file name need not be UTF-8 and JSON must be."""
    return os.fsencode(name).decode(errors="replace")
