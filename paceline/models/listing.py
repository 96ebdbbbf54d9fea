"""Picks the model's GGUF from a repository's list of files."""

import re
from collections.abc import Iterable

from common.model_file.shards import shard_names

# With no quant named, the first of these that the repository has.
_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
# Draft heads, projectors and importance matrices, by llama.cpp's marks. Case matters: a file
# with "MTP" in its name is usually a whole model that includes its head.
_COMPANION = re.compile(r"(mtp|eagle3|dflash|dspark)-|imatrix|(?i:mmproj)")
# Files that are probably not the model either. One is taken only if there is nothing else.
_LIKELY_COMPANION = re.compile(
    r"(^|/)(mtp/|mmproj|speculative/|vocoder-|tokenizer-|ple-)"
    r"|(^|[-_./])(draft|eagle3|dflash\d*|dspark)[-_./]",
    re.IGNORECASE,
)


def is_named_as_companion(file: str) -> bool:
    """Whether a GGUF's name marks it as a companion of a model, which cannot be served alone."""
    return bool(_COMPANION.search(file.rpartition("/")[2]))


def pick_gguf(files: Iterable[str], quant: str | None) -> list[str]:
    """Returns the file of one quant, or all of its shards. Empty if there is no such GGUF."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and not is_named_as_companion(file):
            models.setdefault(shard_names(file)[0], []).append(file)
    names = [name for name in models if not _LIKELY_COMPANION.search(name)] or list(models)
    for wanted in [quant] if quant else _PREFERRED_QUANTS:
        pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}([-./])", re.IGNORECASE)
        if matches := list(filter(pattern.search, names)):
            return models[min(matches, key=lambda name: len(name.partition("-00001-of-")[0]))]
    return models[names[0]] if names and not quant else []
