"""Compares rendered chats by whole tags and words, so that `</a>` and `</b>` have nothing alike."""

import re
from itertools import takewhile

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_][A-Z_ ]+\]")

_UNIT = re.compile(rf"(?s){TAG.pattern}|\{{(?:name|key|id)\}}|\w+|>>+|.")


def units(text: str) -> list[str]:
    return _UNIT.findall(text)


def common_start(*texts: str) -> str:
    return "".join(_alike(list(map(units, texts))))


def common_end(*texts: str) -> str:
    return "".join(reversed(_alike([units(text)[::-1] for text in texts])))


def _alike(sequences: list[list[str]]) -> list[str]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
