"""What a gateway is told to do. The flags and defaults behind this are in `paceline.settings`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GatewayConfig:
    redis_url: str
    keep_alive_seconds: float
    sampling_defaults: dict[str, float]  # only those that the operator set
    cors_origins: tuple[str, ...]
    log_prompts: bool
