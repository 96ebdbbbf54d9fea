"""Declares the gateway's settings. `build_gateway_config` turns them into a `GatewayConfig`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from common.protocol.defaults import FALLBACK_SAMPLING, RETENTION_SECONDS
from common.protocol.messages import SamplerName
from gateway.reasoning import ReasoningFormat
from paceline.settings import sampling_values, values
from paceline.settings.flags import setting, switch
from paceline.settings.values import count, fraction, not_empty, number, seconds, size, word_or

_penalty = number(float, -2, 2)


def _sampling_help(name: str) -> str:
    fallback = FALLBACK_SAMPLING[name]
    return f"the default {name.replace('_', '-')}; if unset, the model's, or {fallback}"


@dataclass(frozen=True)
class GatewaySettings:
    """The gateway."""

    host: str = setting(
        "--host", "HOST", not_empty, "the address to listen on", default="127.0.0.1"
    )
    port: int = setting(
        "--port", "PORT", values.port, "the port; 0 picks a free one", default="8080"
    )
    default_model: str | None = setting(
        "--default-model",
        "NAME",
        not_empty,
        "the model for requests that name none, or an unknown one",
    )
    log_prompts: bool = switch("--log-prompts", "put each request's prompt in its log line")
    keep_alive: float = setting(
        "--sse-keep-alive --sse-ping-interval",
        "SECONDS",
        word_or({"-1": 0.0}, number(float, 0)),
        "time between a stream's keep-alives; 0 sends none",
        default="10",
    )
    temperature: float | None = setting(
        "--temp --temperature", "T", number(float, 0, 100), _sampling_help("temperature")
    )
    top_k: int | None = setting("--top-k", "N", count, _sampling_help("top_k"))
    top_p: float | None = setting("--top-p", "P", fraction, _sampling_help("top_p"))
    min_p: float | None = setting("--min-p", "P", fraction, _sampling_help("min_p"))
    repeat_penalty: float | None = setting(
        "--repeat-penalty",
        "X",
        number(float, 0.01, 100),
        "the default repeat penalty; if unset, the model's, or 1",
    )
    repeat_last_n: int | None = setting(
        "--repeat-last-n",
        "N",
        number(int, -1, 2**31 - 1),
        "how many tokens the repeat penalty looks back; if unset, the model's, or 64",
    )
    presence_penalty: float | None = setting(
        "--presence-penalty", "X", _penalty, "the default presence penalty; if unset, 0"
    )
    frequency_penalty: float | None = setting(
        "--frequency-penalty", "X", _penalty, "the default frequency penalty; if unset, 0"
    )
    top_n_sigma: float | None = setting(
        "--top-nsigma --top-n-sigma",
        "N",
        number(float, -100, 100),
        "the default top-n-sigma; if unset, -1, which is off",
    )
    typical_p: float | None = setting(
        "--typical --typical-p", "P", fraction, "the default typical-p; if unset, 1, which is off"
    )
    xtc_probability: float | None = setting(
        "--xtc-probability",
        "P",
        fraction,
        "how often XTC drops the likeliest tokens; if unset, the model's, or 0",
    )
    xtc_threshold: float | None = setting(
        "--xtc-threshold",
        "P",
        fraction,
        "the probability from which XTC drops a token; if unset, the model's, or 0.1",
    )
    dry_multiplier: float | None = setting(
        "--dry-multiplier",
        "X",
        number(float, 0, 100),
        "DRY's penalty for extending a repetition; if unset, 0, which is off",
    )
    dry_base: float | None = setting(
        "--dry-base",
        "X",
        number(float, 1, 100),
        "what each further repeated token multiplies that penalty by; if unset, 1.75",
    )
    dry_allowed_length: int | None = setting(
        "--dry-allowed-length", "N", count, "the longest repetition that DRY allows; if unset, 2"
    )
    dry_penalty_last_n: int | None = setting(
        "--dry-penalty-last-n",
        "N",
        number(int, -1, 2**31 - 1),
        "how many tokens DRY looks back, or -1 for all; if unset, 64",
    )
    breakers: tuple[str, ...] | None = setting(
        "--dry-sequence-breaker",
        "TEXT,TEXT",
        sampling_values.breakers,
        "texts that end a repetition, or none; if unset, a line break, colon, quote and asterisk",
        is_repeatable=True,
    )
    samplers: list[SamplerName] | None = setting(
        "--samplers --sampler-seq --sampling-seq",
        "NAMES",
        sampling_values.samplers,
        "the samplers to apply, in order, as top_k;temperature or as kt; if unset, all of them",
    )
    seed: int | None = setting(
        "-s --seed",
        "N",
        word_or({"-1": None}, number(int, 0, 2**63 - 1)),
        "the default seed; if unset, a random one",
    )
    max_tokens: int | None = setting(
        "-n --predict --n-predict",
        "N",
        word_or({"-1": None}, size),
        "the default limit on a reply's tokens; if unset, the context",
    )
    template_variables: dict[str, Any] | None = setting(
        "--chat-template-kwargs",
        "JSON",
        values.json_object,
        "variables for the chat template, unless a request has its own",
    )
    reasoning: bool | None = setting(
        "-rea --reasoning",
        "on|off|auto",
        word_or({"auto": None}, values.boolean),
        "whether a model reasons, unless a request says; auto leaves it to the template",
        default="auto",
    )
    reasoning_format: ReasoningFormat = setting(
        "--reasoning-format",
        "FORMAT",
        values.choice(*get_args(ReasoningFormat)),
        "where reasoning goes: apart (auto or deepseek), into the content (none), or both "
        "(deepseek-legacy)",
        default="auto",
    )
    reasoning_effort: str | None = setting(
        "--reasoning-effort",
        "LEVEL",
        word_or({"default": None}, not_empty),
        "the default reasoning_effort, such as low or high; if unset, the template's",
    )
    reasoning_budget: int | None = setting(
        "--reasoning-budget",
        "N",
        word_or({"-1": None}, count),
        "the default limit on a reply's reasoning tokens; if unset, none",
    )
    reasoning_budget_message: str | None = setting(
        "--reasoning-budget-message", "TEXT", str, "what a reasoning that is cut short ends with"
    )
    preserves_reasoning: bool = setting(
        "--reasoning-preserve",
        None,
        values.boolean,
        "keep earlier turns' reasoning, where the template has a switch for that; on by default",
        "true",
        negations=("--no-reasoning-preserve",),
    )
    # How `up` hands its socket to the gateway, so that the port stays taken across a restart.
    listen_fd: int | None = setting("--listen-fd", "FD", number(int, 0), "")


@dataclass(frozen=True)
class AccessSettings:
    """Access."""

    api_keys: tuple[str, ...] | None = setting(
        "--api-key",
        "KEY,KEY",
        values.secrets,
        "keys that clients must send",
        is_secret=True,
        is_repeatable=True,
    )
    api_key_file: Path | None = setting(
        "--api-key-file", "FILE", values.path, "a file of API keys, one on each line"
    )
    keys_file: Path | None = setting(
        "--keys", "FILE", values.path, "a TOML file of named keys, reloaded when it changes"
    )
    metrics_key: str | None = setting(
        "--metrics-key",
        "KEY",
        values.secret,
        "the only key that may read the metrics",
        is_secret=True,
    )
    share_cache: bool = switch("--share-cache", "let keys reuse each other's cached prompts")
    cors_origins: tuple[str, ...] | None = setting(
        "--cors-origins", "A,B", values.origins, "other sites whose pages may call the API, or *"
    )
    allowed_hosts: tuple[str, ...] | None = setting(
        "--allowed-hosts",
        "A,B",
        values.hosts,
        "with no key, the host names to accept besides localhost and IP addresses, or *",
    )


@dataclass(frozen=True)
class AdmissionSettings:
    """Admission and timeouts."""

    max_queue: int = setting(
        "--max-queue",
        "N",
        size,
        "a request that would have N choices ahead of it gets a 429",
        default="1024",
    )
    max_wait: float = setting(
        "--max-wait",
        "SECONDS",
        seconds,
        "how long a request may wait for a slot or a loading model; 0 for no limit",
        default="600",
    )
    max_held: int = setting(
        "--max-held",
        "MIB",
        size,
        "the memory that one key's requests and retained replies may take, in Redis or a gateway",
        default="512",
    )
    max_stored: int = setting(
        "--max-stored",
        "MIB",
        size,
        "the memory that one key's stored responses may take in Redis",
        default="1024",
    )
    max_body: int = setting(
        "--max-body",
        "MIB",
        size,
        "the largest body, with its images; all else in it may take 8 MiB",
        default="64",
    )
    max_images: int = setting(
        "--max-images",
        "N",
        size,
        "the most images in a prompt; a chat's older ones become notes",
        default="32",
    )
    max_image_size: int = setting(
        "--max-image-size", "MIB", size, "the largest image file", default="24"
    )
    max_image_pixels: int = setting(
        "--max-image-pixels",
        "N",
        size,
        "the most pixels that the gateway decodes for one image",
        default=str(2**26),
    )
    scale_images_to: int = setting(
        "--scale-images-to",
        "N",
        size,
        "an image with more pixels is scaled down to this many",
        default=str(2**22),
    )
    read_timeout: float = setting(
        "--read-timeout",
        "SECONDS",
        number(float, 0.1, 10**7),
        "how long a client may take over a request's headers, or pause in its body",
        default="30",
    )
    worker_patience: float = setting(
        "--worker-patience",
        "SECONDS",
        seconds,
        "how long requests wait after their model's last worker has gone, if none is loading",
        default="20",
    )
    redis_patience: float = setting(
        "--redis-patience",
        "SECONDS",
        number(float, 0, 100),
        "how long requests wait while Redis is unreachable",
        default="45",
    )
    store_seconds: float = setting(
        "--store-seconds",
        "SECONDS",
        seconds,
        "how long /v1/responses keeps a conversation, unless it has `store: false`; 0 keeps none",
        default="3600",
    )
    retention: float = setting(
        "--retention",
        "SECONDS",
        number(float, 1, 10**7),
        "how long a finished reply stays in Redis",
        default=str(RETENTION_SECONDS),
    )
