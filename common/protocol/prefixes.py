"""Names for the beginnings of a text, by which a job finds the worker that has already read it."""

import hashlib
from array import array
from collections.abc import Sequence

_LEAST_STEP = 16
_STEPS_A_LENGTH = 32  # so a match is known to within 3%, and the longest text has a few hundred


def prefix_hashes(scope: str, tokens: Sequence[int]) -> list[str]:
    """LENGTH:HASH for prefixes of set lengths, shortest first. They guide routing alone: a worker
    compares the tokens themselves."""
    digest = hashlib.blake2b(f"{len(scope)}:{scope}".encode(), digest_size=6)
    marks, start = [], 0
    while (end := start + max(_LEAST_STEP, start // _STEPS_A_LENGTH)) <= len(tokens):
        digest.update(array("i", tokens[start:end]))
        marks.append(f"{end}:{digest.hexdigest()}")
        start = end
    return marks


def length_of(mark: str) -> int:
    return int(mark.partition(":")[0])
