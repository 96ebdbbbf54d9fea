"""Works with the markers of a chat format: text with holes, as `formats` describes."""

import functools
import re
from typing import NamedTuple

HOLE = re.compile(r"\{(name|key|id|type)\}")
# Patterns that both Python and llguidance read.
ID = "[A-Za-z0-9_-]{1,64}"
TYPE = "(?:number|integer|boolean|object|array|null)"

_NAME_ENDS = r'\s"\\<>\[\]{}'  # characters that no tool's name has
_HOLES = {
    "name": f"[^{_NAME_ENDS}]{{1,128}}?",
    "key": r'[^\s/,})<"][^\n<"]{0,255}?',
    "id": ID,
    "type": "[a-z]{1,8}",
}


class Patterns(NamedTuple):
    whole: re.Pattern[str]
    begun: re.Pattern[str]  # also matches a marker that the end of the text cuts short


def fill(marker: str, **values: str) -> str:
    return HOLE.sub(lambda hole: values.get(hole[1], hole[0]), marker)


def split_at_hole(marker: str) -> tuple[str, str]:
    """Returns the literal text that a marker begins with, and the rest."""
    literal = HOLE.split(marker)[0]
    return literal, marker[len(literal) :]


@functools.lru_cache(maxsize=1024)
def patterns(marker: str) -> Patterns:
    """Compiles a marker. The first hole of each kind is a named group."""
    parts: list[str] = []
    named = set()
    for index, piece in enumerate(HOLE.split(marker)):
        if index % 2 == 0:
            parts += map(re.escape, piece)
        else:
            parts.append(_HOLES[piece] if piece in named else f"(?P<{piece}>{_HOLES[piece]})")
            named.add(piece)
    if marker.endswith("{name}"):
        parts.append(f"(?=[{_NAME_ENDS}])")
    begun = parts[0] + "".join(rf"(?:{part}|\Z)" for part in parts[1:])
    return Patterns(re.compile("".join(parts)), re.compile(begun))
