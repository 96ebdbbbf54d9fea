"""Finds the models in `--models-dir`, and in the folders directly inside it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from common.errors import SetupError
from common.model_file.shards import shard_names
from paceline.models.listing import is_named_as_companion


def gguf_files(folder: Path) -> list[Path]:
    try:
        entries = _visible(folder)
    except OSError as error:
        raise SetupError(f"cannot list the models in {folder}: {error.strerror}") from None
    for entry in list(entries):
        with suppress(OSError):  # it is a file, or a folder that may not be read
            entries += _visible(entry)
    return [path for path in entries if path.suffix == ".gguf" and not os.path.isdir(path)]  # noqa: PTH112


def models_among(files: Iterable[Path], folder: Path) -> dict[str, Path]:
    """Names each model after its file. As in llama-server, one that has a folder to itself is named
    after that. Of a split model, the first shard stands for all, even if it is missing."""
    firsts = (path.with_name(shard_names(path.name)[0]) for path in files)
    paths = [path for path in dict.fromkeys(firsts) if not is_named_as_companion(path.name)]
    models: dict[str, Path] = {}
    for path in paths:
        name = path.stem.rsplit("-00001-of-", 1)[0]
        if path.parent != folder:
            is_alone = sum(other.parent == path.parent for other in paths) == 1
            name = path.parent.name if is_alone else f"{path.parent.name}/{name}"
        name = os.fsencode(name).decode(errors="replace").replace(",", "-").strip()
        models.setdefault(name, path)
    return dict(sorted(models.items()))


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
