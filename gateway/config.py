"""A gateway's configuration. The flags and defaults behind it are in `paceline.settings`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.reasoning import ReasoningDefaults

SECRET = re.compile(r"[!-~]{1,1024}")  # what a client can send in a header


@dataclass(frozen=True, kw_only=True)
class Access:
    api_keys: tuple[str, ...] = field(repr=False)
    keys_file: Path | None
    metrics_key: str | None = field(repr=False)
    shares_cache: bool  # between keys
    cors_origins: tuple[str, ...]
    allowed_hosts: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ImageLimits:
    count: int  # in one prompt
    file_bytes: int
    pixels: int
    kept_pixels: int  # a larger image is scaled down to this


@dataclass(frozen=True, kw_only=True)
class Limits:
    queue_length: int
    body_bytes: int  # with images
    held_bytes: int  # by one key's requests, in Redis and in each gateway
    stored_bytes: int  # by one key's stored responses
    # The rest are seconds.
    read_timeout: float
    longest_wait: float | None  # in the queue
    worker_patience: float
    redis_patience: float
    drain: float
    retention: float  # of a reply, after its end
    storing: float  # --store-seconds


@dataclass(frozen=True, kw_only=True)
class GatewayConfig:
    redis_url: str = field(repr=False)
    default_model: str | None
    keep_alive_seconds: float
    sampling_defaults: dict[str, Any]  # only those that the operator set
    dry_breakers: tuple[str, ...]  # for a request that names none
    max_tokens: int | None
    template_variables: dict[str, Any]
    reasoning: ReasoningDefaults
    log_prompts: bool
    access: Access
    limits: Limits
    images: ImageLimits
