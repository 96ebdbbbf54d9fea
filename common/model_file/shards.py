"""A split GGUF, whose files llama.cpp finds by their names."""

import re
from pathlib import Path

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


def shard_names(name: str) -> list[str]:
    """The names of all of a model's files, in order, given the name of any one."""
    if not (match := _SHARD.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{n:05}-of-{match[2]}.gguf" for n in range(1, int(match[2]) + 1)]


def shards_of(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


def size_of(path: Path) -> int:
    return sum(shard.stat().st_size for shard in shards_of(path))
