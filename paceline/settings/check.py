"""Declares the settings of `check`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.settings import values
from paceline.settings.flags import flags_of, setting, switch
from paceline.settings.values import choice, fraction, number
from paceline.settings.worker import WorkerSettings


@dataclass(frozen=True)
class CheckSettings:
    """`check`."""

    size: str = setting(
        "--size",
        "8b|tiny",
        choice("8b", "tiny"),
        "8B with a 1B draft model, in 6 GB of files; or tiny ones, which say nothing of speed",
        default="8b",
    )
    draft_accuracy: float = setting(
        "--draft-accuracy",
        "P",
        fraction,
        "the probability that a token of the draft model is right",
        default="0.7",
    )
    max_tokens: int = setting(
        "--max-tokens", "N", number(int, 8, 4096), "the tokens in each reply", default="128"
    )
    seconds: float = setting(
        "--seconds",
        "S",
        number(float, 0, 3600),
        "the least time to measure each speed",
        default="3",
    )
    llama_server: Path | None = setting(
        "--llama-server",
        "FILE",
        values.path,
        "the llama-server to compare with; by default the one beside `paceline`, or on the PATH",
    )
    json: bool = switch("--json", "print JSON instead of tables")


def _as_for_a_worker(name: str) -> Any:
    return dataclasses.field(metadata={"flag": flags_of(WorkerSettings)[name]})


@dataclass(frozen=True)
class CheckedDeviceSettings:
    """The flags that `check` gives to both servers."""

    threads: int | None = _as_for_a_worker("threads")
    flash_attention: str = _as_for_a_worker("flash_attention")
    key_type: str = _as_for_a_worker("key_type")
    value_type: str = _as_for_a_worker("value_type")
    gpu_layers: int = _as_for_a_worker("gpu_layers")
    # llama-server knows a remote device's name only after this flag.
    rpc_servers: tuple[str, ...] | None = _as_for_a_worker("rpc_servers")
    devices: tuple[str, ...] | None = _as_for_a_worker("devices")
    draft_devices: tuple[str, ...] | None = _as_for_a_worker("draft_devices")
    tensor_split: tuple[float, ...] | None = _as_for_a_worker("tensor_split")
    split_mode: str = _as_for_a_worker("split_mode")
