"""Hashes of a prompt's prefixes, by which a job finds the worker that has them cached."""

import hashlib
from array import array
from collections.abc import Sequence

_MIN_BLOCK = 16
_GROWTH_DIVISOR = 32  # a match is known to within 3%, and a long prompt has a few hundred hashes


def prefix_hashes(scope: str, tokens: Sequence[int]) -> list[str]:
    """Returns LENGTH:HASH for prefixes of fixed lengths, shortest first. They only guide routing:
    a worker compares the tokens themselves."""
    digest = hashlib.blake2b(f"{len(scope)}:{scope}".encode(), digest_size=6)
    hashes, start = [], 0
    while (end := start + max(_MIN_BLOCK, start // _GROWTH_DIVISOR)) <= len(tokens):
        digest.update(array("i", tokens[start:end]))
        hashes.append(f"{end}:{digest.hexdigest()}")
        start = end
    return hashes


def length_of(prefix_hash: str) -> int:
    return int(prefix_hash.partition(":")[0])
