"""Declares the settings with which `up` serves several models, each loaded on demand."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from paceline.settings import values
from paceline.settings.flags import setting, switch
from paceline.settings.values import count, number, size, word_or

ALL_DEVICES = "*"


def _budget(text: str) -> dict[str, int]:
    with suppress(ValueError):
        parts = (part.rpartition("=") for part in text.upper().split(","))
        return {name.strip() or ALL_DEVICES: size(mib) * 2**20 for name, _, mib in parts}
    raise ValueError("MiB for every device or by device, such as 16000 or CPU=8000,CUDA0=20000")


@dataclass(frozen=True)
class SeveralModelsSettings:
    """Several models."""

    folder: Path | None = setting(
        "--models-dir", "DIR", values.path, "serve every GGUF in this folder, each loaded on demand"
    )
    most_models: int = setting(
        "--models-max", "N", count, "the most models loaded at once; 0 for no limit", default="4"
    )
    memory: dict[str, int] | None = setting(
        "--models-memory",
        "MIB",
        _budget,
        "the memory that loaded models may take together on each device, or as DEVICE=MIB,...; by "
        "default what is free at the start",
    )


@dataclass(frozen=True)
class ResidenceSettings:
    """When one of several models is loaded."""

    idle_seconds: float | None = setting(
        "--sleep-idle-seconds",
        "SECONDS",
        word_or({"-1": None, "0": None}, number(float, 0, 10**7)),
        "unload a model that has had no request for this long; -1 for never",
        default="900",
    )
    preloads: bool = switch("--load-on-startup", "load a model at once, if there is room")
    is_pinned: bool = switch("--pin", "load a model at once, and never unload it")
