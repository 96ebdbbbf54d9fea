"""The settings of commands that look at servers, or measure."""

from dataclasses import dataclass
from pathlib import Path

from paceline.settings import values
from paceline.settings.flags import setting
from paceline.settings.values import not_empty, number, size, switch


@dataclass(frozen=True)
class StatusSettings:
    """`status`."""

    port: int = setting("--port", "PORT", values.port, "8080", "of a gateway on this machine")
    api_keys: tuple[str, ...] | None = setting(
        "--api-key", "KEY", values.secrets, None, "to send to the gateway", is_secret=True
    )
    metrics_key: str | None = setting(
        "--metrics-key",
        "KEY",
        values.secret,
        None,
        "to send instead, if it has one",
        is_secret=True,
    )
    watch: bool = setting("--watch", None, switch, "false", "keep the table up to date")
    require_local: bool = setting(
        "--require-local",
        None,
        switch,
        "false",
        "fail unless a worker of this host is serving, as a health check",
    )
    require_local_drafter: bool = setting(
        "--require-local-drafter", None, switch, "false", "the same for a drafter"
    )


@dataclass(frozen=True)
class WorkloadSettings:
    """What is measured."""

    workload: Path | None = setting(
        "--workload",
        "FILE",
        values.path,
        None,
        "JSON Lines, each with `messages` or `prompt`; else a small built-in workload",
    )
    max_tokens: int = setting("--max-tokens", "N", size, "128", "the longest reply")
    # The first spelling keeps its variable apart from the gateway's.
    temperature: float = setting(
        "--bench-temp --temp", "T", number(float, 0, 100), "0", "0 is greedy"
    )
    json: bool = setting("--json", None, switch, "false", "print JSON, and not a table")


@dataclass(frozen=True)
class BenchSettings(WorkloadSettings):
    """`bench`."""

    requests: int | None = setting("--requests", "N", size, None, "prompts to use; else all")
    clients: int = setting("--clients", "N", number(int, 1, 1024), "1", "requests at once")
    model_name: str | None = setting(
        "--model-name", "NAME", not_empty, None, "the model to ask for; else each server's first"
    )
    api_keys: tuple[str, ...] | None = setting(
        "--api-key", "KEY", values.secrets, None, "to send to every server", is_secret=True
    )


@dataclass(frozen=True)
class PairSettings(WorkloadSettings):
    """`pair`."""

    requests: int = setting("--requests", "N", size, "8", "prompts to use, from the first on")
