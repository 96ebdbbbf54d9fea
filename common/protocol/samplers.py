"""llama-server's samplers by name: their usual order, and which of them a request has turned on."""

import re
from collections.abc import Callable, Iterable

from common.protocol.messages import SamplerName, Sampling

# In the usual order.
_IS_ON: dict[SamplerName, Callable[[Sampling], bool]] = {
    "penalties": lambda s: bool(
        s.presence_penalty or s.frequency_penalty or (s.repeat_penalty != 1 and s.repeat_last_n)
    ),
    "dry": lambda s: s.dry_multiplier > 0 and s.dry_penalty_last_n > 0,
    "top_n_sigma": lambda s: s.top_n_sigma > 0,
    "top_k": lambda s: s.top_k > 0,
    "typ_p": lambda s: s.typical_p < 1,
    "top_p": lambda s: s.top_p < 1,
    "min_p": lambda s: s.min_p > 0,
    "xtc": lambda s: s.xtc_probability > 0 and s.xtc_threshold <= 0.5,
    "temperature": lambda s: s.temperature != 1,
}
USUAL_ORDER = list(_IS_ON)
_BY_LETTER = dict(zip("edskypmxt", USUAL_ORDER, strict=True))
_BY_SPELLING: dict[str, SamplerName] = {name.replace("_", ""): name for name in USUAL_ORDER}
_BY_SPELLING |= {"nucleus": "top_p", "temp": "temperature"}
_BY_SPELLING |= dict.fromkeys(["typ", "typical", "typicalp"], "typ_p")


def sampler_named(spelling: str) -> SamplerName | None:
    """Finds a sampler by any of llama-server's spellings, or by its letter."""
    name = spelling.strip().lower().replace("_", "").replace("-", "")
    return _BY_SPELLING.get(name) or _BY_LETTER.get(name)


def split_samplers(text: str) -> list[str]:
    """Splits names between semicolons or commas, or else a word of the samplers' letters."""
    words = re.findall(r"[^;,\s]+", text)
    return list(words[0]) if len(words) == 1 and not sampler_named(words[0]) else words


def active_samplers(sampling: Sampling) -> list[SamplerName]:
    """Returns the samplers that have an effect, in the order in which they apply."""
    return _active(USUAL_ORDER if sampling.samplers is None else sampling.samplers, sampling)


def needs_chain(sampling: Sampling) -> bool:
    """Whether it asks for more than penalties, DRY, top-k, top-p, min-p and temperature, in that
    order. Those have shortcuts, and anything else runs sampler by sampler."""
    active = active_samplers(sampling)
    is_reordered = active != _active(USUAL_ORDER, sampling)
    return (
        is_reordered or sampling.min_keep > 1 or bool({"top_n_sigma", "typ_p", "xtc"} & {*active})
    )


def _active(order: Iterable[SamplerName], sampling: Sampling) -> list[SamplerName]:
    return [name for name in order if _IS_ON[name](sampling)]
