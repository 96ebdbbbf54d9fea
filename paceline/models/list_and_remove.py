"""`paceline models` and `paceline rm`: list and remove cached models."""

from pathlib import Path

from common.errors import SetupError
from paceline.models.cache import ModelCache
from paceline.models.hub import remove_from_hub
from paceline.models.pull import source_of
from paceline.models.reference import parse_reference


def show_models(cache_dir: Path) -> None:
    entries = ModelCache(cache_dir).entries()
    if not entries:
        return print(f"No model is cached in {cache_dir}.")
    width = max(len(entry.source) for entry in entries)  # names are not wrapped, so they paste
    print(f"{'model':{width}} {'MiB':>8}  file")
    for entry in entries:
        file = entry.path or "(unfinished)"
        print(_printable(f"{entry.source:{width}} {entry.size / 2**20:8,.0f}  {file}"))
    return None


def remove_models(texts: list[str], cache_dir: Path) -> None:
    """Removes models by reference or by listed name. None is removed unless all are found."""
    cache = ModelCache(cache_dir)
    entries = {entry.source: entry for entry in cache.entries()}
    sources = [text if text in entries else source_of(parse_reference(text)) for text in texts]
    for text, source in zip(texts, sources, strict=True):
        if source not in entries:
            raise SetupError(
                f"{source or text} is not in the cache; `paceline models` lists what is"
            )
    for source in dict.fromkeys(filter(None, sources)):
        remove_from_hub(cache.remove(entries[source]))
        print(f"Removed {_printable(source)}")


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
