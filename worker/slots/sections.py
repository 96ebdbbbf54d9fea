"""Follows a reply through its job's sections, with the same result however its text is split."""

from collections.abc import Sequence
from typing import NamedTuple

from common.protocol.sections import Section
from common.protocol.stop_strings import open_stop_length

# Space that may belong to a marker waits for what follows. A longer run is taken as content, so
# that a stop string can end a reply that repeats line breaks.
_LONGEST_SPACE = 8


class Run(NamedTuple):
    text: str
    is_content: bool


class Place(NamedTuple):
    """Where a reply has got to."""

    section: int = 0  # its index
    undecided: str = ""  # the end of its text, which may yet become a marker


def scan(
    sections: Sequence[Section], place: Place, new: str, *, has_ended: bool = False
) -> tuple[list[Run], Place]:
    """Returns the runs of text that are now certain, and the place after them."""
    runs: list[Run] = []
    index: int | None = place.section
    text = place.undecided + new
    while index is not None:
        section, current = sections[index], index
        read = _read_body if section.otherwise is None else _read_gap
        body, markup, index = read(section, text, has_ended)
        runs += [Run(text[:body], section.kind == "content"), Run(text[body:markup], False)]
        text = text[markup:]
    return [run for run in runs if run.text], Place(current, text)


# Where a section's own text ends, where the markup after it ends, and the next section if it ended.
_Reading = tuple[int, int, int | None]


def _read_body(section: Section, text: str, has_ended: bool) -> _Reading:
    begun = len(text) - (0 if has_ended else open_stop_length(text, list(section.exits)))
    start = min([begun, *(at for marker in section.exits if (at := text.find(marker)) >= 0)])
    if has_ended and start == len(text):
        return start, start, None
    end = max(len(text[:start].rstrip()), start - _LONGEST_SPACE) if section.trims else start
    if marker := _exit_at(section, text[start:], has_ended):
        return end, start + len(marker), section.exits[marker]
    return end, end, None


def _read_gap(section: Section, text: str, has_ended: bool) -> _Reading:
    start = len(text) - len(text.lstrip())
    if start > _LONGEST_SPACE and not section.trims:
        return 0, 0, section.otherwise
    if marker := _exit_at(section, text[start:], has_ended):
        return 0, start + len(marker), section.exits[marker]
    return 0, start if section.trims else 0, None if marker is None else section.otherwise


def _exit_at(section: Section, text: str, has_ended: bool) -> str | None:
    """Returns the longest exit that a text begins with, or "". Returns None if it is too soon."""
    may_grow = not text or any(each != text and each.startswith(text) for each in section.exits)
    if may_grow and not has_ended:
        return None
    return max(filter(text.startswith, section.exits), key=len, default="")
