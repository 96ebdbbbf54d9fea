"""Every setting of every command. Where llama-server has the same one, the spelling is its own."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from paceline import values
from paceline.flags import choice, not_empty, number, setting, switch, word_or
from worker.config import KV_TYPES, FlashAttention, Speculate

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
LOCAL_REDIS = "redis://127.0.0.1:6379"

_LONGEST_DRAFT = 64
_kv_type = choice(*KV_TYPES)
_layers = word_or({"all": -1, "auto": -1}, number(int, -1, 2**31 - 1))
_size = number(int, 1, 2**31 - 1)
_fraction = number(float, 0, 1)
_port = number(int, 0, 65535)
_seconds = number(float, 0, 10**7)


@dataclass(frozen=True)
class LogSettings:
    verbose: bool = setting("-v --verbose", None, switch, "false", "also print llama.cpp's log")
    log_format: str = setting(
        "--log-format", "text|json", choice("text", "json"), "text", "the form of log lines"
    )


@dataclass(frozen=True)
class RedisSettings:
    redis_url: str | None = setting(
        "--redis-url",
        "URL",
        not_empty,
        None,
        "the fleet's Redis, as redis://, rediss://, unix:// or redis+sentinel://; without it `up` "
        f"starts a private one, and others use {LOCAL_REDIS}",
    )
    redis_password: str | None = setting(
        "--redis-password", "TEXT", str, None, "its password, which needs no escaping here"
    )

    @property
    def url(self) -> str:
        """With the password in it."""
        url = self.redis_url or LOCAL_REDIS
        if not self.redis_password:
            return url
        password = quote(os.fsencode(self.redis_password), safe="")
        return re.sub(r"(?<=://)(?:([^:/@]*)[^/]*@)?", rf"\g<1>:{password}@", url, count=1)


@dataclass(frozen=True)
class CacheSettings:
    cache_dir: Path | None = setting(
        "--cache-dir", "DIR", values.path, None, "for models and timings; else ~/.cache/paceline"
    )

    @property
    def cache(self) -> Path:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return self.cache_dir or Path(base) / "paceline"


@dataclass(frozen=True)
class GatewaySettings:
    host: str = setting("--host", "HOST", not_empty, "127.0.0.1", "the address to listen on")
    port: int = setting("--port", "PORT", _port, "8080", "0 takes a free port")
    log_prompts: bool = setting(
        "--log-prompts", None, switch, "false", "put each request's prompt in its log line"
    )
    keep_alive: float = setting(
        "--sse-keep-alive",
        "SECONDS",
        number(float, 0),
        "10",
        "time between a stream's keep-alive comments; 0 sends none",
    )
    temperature: float | None = setting(
        "--temp --temperature",
        "T",
        number(float, 0, 100),
        None,
        "temperature for requests that give none; else the model's own, else 0.8",
    )
    top_k: int | None = setting("--top-k", "N", number(int, 0, 2**31 - 1), None, "likewise; 40")
    top_p: float | None = setting("--top-p", "P", _fraction, None, "likewise; 0.95")
    min_p: float | None = setting("--min-p", "P", _fraction, None, "likewise; 0.05")
    # How `up` hands its socket to the gateway, so that the port stays taken across a restart.
    listen_fd: int | None = setting("--listen-fd", "FD", number(int, 0), None, "")


@dataclass(frozen=True)
class AccessSettings:
    api_keys: tuple[str, ...] | None = setting(
        "--api-key", "KEY,KEY", values.secrets, None, "keys that clients must send", is_secret=True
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
    max_queue: int = setting(
        "--max-queue", "N", _size, "1024", "a request that would have N ahead of it gets a 429"
    )
    max_wait: float = setting(
        "--max-wait", "SECONDS", _seconds, "600", "for a slot, or a loading model; 0 for no limit"
    )
    worker_patience: float = setting(
        "--worker-patience",
        "SECONDS",
        _seconds,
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
        _seconds,
        "3600",
        "how long /v1/responses keeps a conversation, unless it has `store: false`; 0 keeps none",
    )
    retention: float = setting(
        "--retention",
        "SECONDS",
        number(float, 1, 10**7),
        "300",
        "how long an ended reply stays in Redis",
    )


@dataclass(frozen=True)
class DrainSettings:
    drain_timeout: float = setting(
        "--drain-timeout", "SECONDS", _seconds, "30", "the time to finish requests after SIGTERM"
    )


@dataclass(frozen=True)
class DeviceSettings:
    """How a worker's target, or a drafter's model, is run."""

    threads: int | None = setting(
        "-t --threads",
        "N",
        word_or({"-1": None}, number(int, 1, 512)),
        None,
        "CPU threads; else the physical cores, which `up` divides among its workers",
    )
    batch_size: int = setting("-b --batch-size", "N", _size, "2048", "a cap on the rows of a pass")
    micro_batch_size: int = setting(
        "-ub --ubatch-size", "N", _size, "512", "the same; the smaller of the two counts"
    )
    flash_attention: FlashAttention = setting(
        "-fa --flash-attn",
        "on|off|auto",
        choice("on", "off", "auto"),
        "auto",
        "auto uses it where the device supports it",
        bare="on",
    )
    key_type: str = setting(
        "-ctk --cache-type-k", "TYPE", _kv_type, "f16", f"the K cache: {', '.join(KV_TYPES)}"
    )
    value_type: str = setting("-ctv --cache-type-v", "TYPE", _kv_type, "f16", "the V cache")
    gpu_layers: int = setting(
        "-ngl --n-gpu-layers --gpu-layers", "N", _layers, "all", "the model's layers on the GPU"
    )
    devices: tuple[str, ...] | None = setting(
        "-dev --device", "A,B", values.devices, None, "the model's GPUs, or none; else all"
    )
    tensor_split: tuple[float, ...] | None = setting(
        "-ts --tensor-split", "3,1", values.proportions, None, "each GPU's share of the layers"
    )


@dataclass(frozen=True)
class WorkerSettings(DeviceSettings):
    model: str | None = setting(
        "-m --model",
        "REF",
        not_empty,
        None,
        "the target: a GGUF file, a safetensors folder, or OWNER/REPO[:QUANT] on Hugging Face; "
        "without it, SmolLM2-1.7B-Instruct with the 135M as draft",
    )
    draft_model: str | None = setting(
        "-md --model-draft", "REF", not_empty, None, "the draft model, in the same forms"
    )
    alias: str | None = setting(
        "-a --alias", "NAME", not_empty, None, "the model's name in the API"
    )
    chat_template_file: Path | None = setting(
        "--chat-template-file",
        "FILE",
        values.path,
        None,
        "a Jinja template, in place of the model's",
    )
    cells: int = setting(
        "-c --ctx-size",
        "N",
        number(int, 0, 2**31 - 1),
        "8192",
        "KV cells that all slots share; 0 for the model's trained length",
    )
    draft_cells: int = setting(
        "-cd --ctx-size-draft",
        "N",
        number(int, 0, 2**31 - 1),
        "0",
        "the draft's KV cells, which longer requests go without; 0 for as many as -c",
    )
    no_cache: bool = setting(
        "--no-cache-prompt", None, switch, "false", "keep no prompt after its request"
    )
    cache_ram: int | None = setting(
        "-cram --cache-ram",
        "MIB",
        word_or({"auto": None}, number(int, -1, 2**31 - 1)),
        "auto",
        "host memory for prompts that the pool has no room for; -1 for no limit; auto is a quarter "
        "of what is free, up to 8192",
    )
    cache_reuse: int = setting(
        "--cache-reuse",
        "N",
        number(int, 0, 2**31 - 1),
        "0",
        "after a deletion or an edit, move cached chunks of N tokens or more, which is approximate",
    )
    slots: int = setting("-np --parallel", "N", number(int, 1, 256), "4", "slots per worker")
    speculate: Speculate = setting(
        "--speculate",
        "auto|off|N",
        word_or({"auto": "auto", "off": "off", "0": "off"}, number(int, 1, _LONGEST_DRAFT)),
        "auto",
        "draft as much as pays, not at all, or N tokens a step",
    )
    draft_max: int = setting(
        "--draft-max", "N", number(int, 0, _LONGEST_DRAFT), "16", "the longest draft under auto"
    )
    draft_min: int = setting(
        "--draft-min",
        "N",
        number(int, 0, _LONGEST_DRAFT),
        "0",
        "a shorter draft is not verified",
    )
    draft_p_min: float = setting(
        "--draft-p-min",
        "P",
        _fraction,
        "0",
        "a draft ends before a token that its drafter is less sure of",
    )
    draft_key_type: str | None = setting(
        "-ctkd --cache-type-k-draft", "TYPE", _kv_type, None, "the draft's K cache; else as -ctk"
    )
    draft_value_type: str | None = setting(
        "-ctvd --cache-type-v-draft", "TYPE", _kv_type, None, "the draft's V cache; else as -ctv"
    )
    draft_gpu_layers: int = setting(
        "-ngld --n-gpu-layers-draft --gpu-layers-draft",
        "N",
        _layers,
        "all",
        "the draft's layers on the GPU",
    )
    draft_devices: tuple[str, ...] | None = setting(
        "-devd --device-draft",
        "A,B",
        values.devices,
        None,
        "the draft's GPUs, or none; else as -dev",
    )
    lease: float = setting(
        "--lease",
        "SECONDS",
        number(float, 0.2, 60),
        "1.6",
        "a worker that Redis has not heard from for this long loses its requests",
    )
    stall_timeout: float = setting(
        "--stall-timeout",
        "SECONDS",
        number(float, 0.1),
        "60",
        "a worker gives up and exits if a step takes this long, and 10 times its longest so far",
    )


@dataclass(frozen=True)
class DrafterSettings(DeviceSettings):
    model: str = setting(
        "-m --model",
        "REF",
        not_empty,
        DEFAULT_DRAFT,
        "the draft model: a GGUF file, a safetensors folder, or OWNER/REPO[:QUANT] on Hugging Face",
    )
    cells: int = setting(
        "-c --ctx-size",
        "N",
        number(int, 0, 2**31 - 1),
        "8192",
        "KV cells that all its requests share; 0 for the model's trained length",
    )
    slots: int = setting(
        "-np --parallel", "N", number(int, 1, 128), "8", "requests that it drafts for at once"
    )


@dataclass(frozen=True)
class UpSettings:
    workers: int = setting("--workers", "N", number(int, 1, 256), "1", "workers to start")
    share_redis: tuple[str | None, int] | None = setting(
        "--share-redis",
        "HOST:PORT",
        values.shared_address,
        None,
        "let other machines join, under a generated password; with no value, at this machine's "
        "address on the local network and port 6379",
        bare="auto",
    )


@dataclass(frozen=True)
class StatusSettings:
    port: int = setting("--port", "PORT", _port, "8080", "of a gateway on this machine")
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
class BenchSettings:
    workload: Path | None = setting(
        "--workload",
        "FILE",
        values.path,
        None,
        "JSON Lines, each with `messages` or `prompt`; else a small built-in workload",
    )
    requests: int | None = setting("--requests", "N", _size, None, "prompts to use; else all")
    clients: int = setting("--clients", "N", number(int, 1, 1024), "1", "requests at once")
    max_tokens: int = setting("--max-tokens", "N", _size, "128", "the longest reply")
    temperature: float = setting(
        "--bench-temp --temp", "T", number(float, 0, 100), "0", "0 is greedy"
    )
    model_name: str | None = setting(
        "--model-name", "NAME", not_empty, None, "the model to ask for; else each server's first"
    )
    api_keys: tuple[str, ...] | None = setting(
        "--api-key", "KEY", values.secrets, None, "to send to every server", is_secret=True
    )
    json: bool = setting("--json", None, switch, "false", "print JSON, and not a table")
