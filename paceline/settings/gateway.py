"""A gateway's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.protocol.defaults import FALLBACK_SAMPLING, RETENTION_SECONDS
from paceline.settings import values
from paceline.settings.flags import setting
from paceline.settings.values import (
    count,
    fraction,
    not_empty,
    number,
    seconds,
    size,
    switch,
    word_or,
)

_penalty = number(float, -2, 2)


@dataclass(frozen=True)
class GatewaySettings:
    """The gateway."""

    host: str = setting("--host", "HOST", not_empty, "127.0.0.1", "the address to listen on")
    port: int = setting("--port", "PORT", values.port, "8080", "0 takes a free port")
    log_prompts: bool = setting(
        "--log-prompts", None, switch, "false", "put each request's prompt in its log line"
    )
    keep_alive: float = setting(
        "--sse-keep-alive --sse-ping-interval",
        "SECONDS",
        word_or({"-1": 0.0}, number(float, 0)),
        "10",
        "time between a stream's keep-alive comments; 0 sends none",
    )
    temperature: float | None = setting(
        "--temp --temperature",
        "T",
        number(float, 0, 100),
        None,
        f"unless a request has its own; else the model's, else {FALLBACK_SAMPLING['temperature']}",
    )
    top_k: int | None = setting(
        "--top-k", "N", count, None, f"the same; else {FALLBACK_SAMPLING['top_k']}"
    )
    top_p: float | None = setting(
        "--top-p", "P", fraction, None, f"the same; else {FALLBACK_SAMPLING['top_p']}"
    )
    min_p: float | None = setting(
        "--min-p", "P", fraction, None, f"the same; else {FALLBACK_SAMPLING['min_p']}"
    )
    repeat_penalty: float | None = setting(
        "--repeat-penalty", "X", number(float, 0.01, 100), None, "the same for that penalty; else 1"
    )
    repeat_last_n: int | None = setting(
        "--repeat-last-n",
        "N",
        number(int, -1, 2**31 - 1),
        None,
        "the tokens that it looks at; else 64",
    )
    presence_penalty: float | None = setting(
        "--presence-penalty", "X", _penalty, None, "the same for that penalty; else 0"
    )
    frequency_penalty: float | None = setting(
        "--frequency-penalty", "X", _penalty, None, "the same for that penalty; else 0"
    )
    seed: int | None = setting(
        "-s --seed",
        "N",
        word_or({"-1": None}, number(int, 0, 2**63 - 1)),
        None,
        "the same for the seed; else a random one",
    )
    max_tokens: int | None = setting(
        "-n --predict --n-predict",
        "N",
        word_or({"-1": None}, size),
        None,
        "the same for the longest reply; else the context",
    )
    template_variables: dict[str, Any] | None = setting(
        "--chat-template-kwargs",
        "JSON",
        values.json_object,
        None,
        "variables for the chat template, unless a request has its own",
    )
    # How `up` hands its socket to the gateway, so that the port stays taken across a restart.
    listen_fd: int | None = setting("--listen-fd", "FD", number(int, 0), None, "")


@dataclass(frozen=True)
class AccessSettings:
    """Who may call."""

    api_keys: tuple[str, ...] | None = setting(
        "--api-key",
        "KEY,KEY",
        values.secrets,
        None,
        "keys that clients must send",
        is_secret=True,
        is_repeatable=True,
    )
    api_key_file: Path | None = setting(
        "--api-key-file", "FILE", values.path, None, "more of them, one on each line"
    )
    keys_file: Path | None = setting(
        "--keys", "FILE", values.path, None, "a TOML file of named keys, reloaded when it changes"
    )
    metrics_key: str | None = setting(
        "--metrics-key", "KEY", values.secret, None, "the only key for the metrics", is_secret=True
    )
    share_cache: bool = setting(
        "--share-cache", None, switch, "false", "let keys reuse each other's cached prompts"
    )
    cors_origins: tuple[str, ...] | None = setting(
        "--cors-origins",
        "A,B",
        values.origins,
        None,
        "other sites whose pages may call the API, or *",
    )
    allowed_hosts: tuple[str, ...] | None = setting(
        "--allowed-hosts",
        "A,B",
        values.hosts,
        None,
        "with no key, the names by which it may be reached besides localhost and addresses, or *",
    )


@dataclass(frozen=True)
class AdmissionSettings:
    """Admission and patience."""

    max_queue: int = setting(
        "--max-queue", "N", size, "1024", "a request that would have N ahead of it gets a 429"
    )
    max_wait: float = setting(
        "--max-wait", "SECONDS", seconds, "600", "for a slot, or a loading model; 0 for no limit"
    )
    worker_patience: float = setting(
        "--worker-patience",
        "SECONDS",
        seconds,
        "20",
        "how long requests wait after their model's last worker has gone, if none is loading",
    )
    redis_patience: float = setting(
        "--redis-patience",
        "SECONDS",
        number(float, 0, 100),
        "45",
        "how long requests wait for a Redis that is away",
    )
    store_seconds: float = setting(
        "--store-seconds",
        "SECONDS",
        seconds,
        "3600",
        "how long /v1/responses keeps a conversation, unless it has `store: false`; 0 keeps none",
    )
    retention: float = setting(
        "--retention",
        "SECONDS",
        number(float, 1, 10**7),
        str(RETENTION_SECONDS),
        "how long an ended reply stays in Redis",
    )
