"""Parsers for the sampling settings that are lists. Each raises a `ValueError`, as in `values`."""

import re

from common.protocol.defaults import MAX_DRY_BREAKERS
from common.protocol.messages import SamplerName
from common.protocol.samplers import USUAL_ORDER, sampler_named, split_samplers

_ESCAPE = re.compile(r"""\\(?:[nrt\\'"]|x[0-7][0-9a-fA-F])""")


def breakers(text: str) -> tuple[str, ...]:
    """Splits at commas, of which one may stand for itself. `none` drops those before it."""
    found: list[str] = []
    for part in re.findall(r"(,|[^,]+)(?:,|\Z)", text):
        unescaped = _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), part)
        found = [] if part == "none" else [*found, unescaped]
    if len(set(found)) > MAX_DRY_BREAKERS:
        raise ValueError(f"at most {MAX_DRY_BREAKERS} texts")
    return tuple(dict.fromkeys(found))


def samplers(text: str) -> list[SamplerName]:
    spellings = split_samplers(text)
    names = [name for name in map(sampler_named, spellings) if name]
    if not 0 < len(names) == len(spellings):
        raise ValueError(f"some of {';'.join(USUAL_ORDER)}")
    return names
