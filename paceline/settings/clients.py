"""Declares the settings of `status`, `bench` and `pair`."""

from dataclasses import dataclass
from pathlib import Path

from paceline.settings import values
from paceline.settings.flags import setting, switch
from paceline.settings.values import not_empty, number, size


@dataclass(frozen=True)
class StatusSettings:
    """`status`."""

    port: int = setting(
        "--port", "PORT", values.port, "the port of a gateway on this machine", default="8080"
    )
    api_keys: tuple[str, ...] | None = setting(
        "--api-key", "KEY", values.secrets, "the key to send to the gateway", is_secret=True
    )
    metrics_key: str | None = setting(
        "--metrics-key",
        "KEY",
        values.secret,
        "the key to send instead, if the gateway has one for its metrics",
        is_secret=True,
    )
    watch: bool = switch("--watch", "keep the table up to date")
    require_local: bool = switch(
        "--require-local",
        "fail unless a worker or an `up` of several models serves on this host, as a health check",
    )
    require_local_drafter: bool = switch(
        "--require-local-drafter", "fail unless a drafter of this host is running"
    )


@dataclass(frozen=True)
class WorkloadSettings:
    """The workload."""

    workload: Path | None = setting(
        "--workload",
        "FILE",
        values.path,
        "JSON Lines, each with `messages` or `prompt`; by default a small built-in workload",
    )
    max_tokens: int = setting(
        "--max-tokens", "N", size, "the most tokens in a reply", default="128"
    )
    # --bench-temp comes first to name the variable, since PACELINE_TEMP is the gateway's.
    temperature: float = setting(
        "--bench-temp --temp",
        "T",
        number(float, 0, 100),
        "the temperature; 0 is greedy",
        default="0",
    )
    json: bool = switch("--json", "print JSON instead of a table")


@dataclass(frozen=True)
class BenchSettings(WorkloadSettings):
    """`bench`."""

    requests: int | None = setting("--requests", "N", size, "prompts to use; by default all")
    clients: int = setting("--clients", "N", number(int, 1, 1024), "requests at once", default="1")
    warm: bool = switch(
        "--warm", "let a run's different prompts share the prompt cache, and earlier replies"
    )
    model_name: str | None = setting(
        "--model-name", "NAME", not_empty, "the model to request; by default each server's first"
    )
    api_keys: tuple[str, ...] | None = setting(
        "--api-key", "KEY", values.secrets, "the key to send to every server", is_secret=True
    )


@dataclass(frozen=True)
class PairSettings(WorkloadSettings):
    """`pair`."""

    requests: int = setting("--requests", "N", size, "use the first N prompts", default="8")
