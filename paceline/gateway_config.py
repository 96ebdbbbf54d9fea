"""From a gateway's settings to its configuration."""

from gateway.config import Access, GatewayConfig, Limits
from gateway.request import FALLBACK_SAMPLING
from paceline.settings import AccessSettings, AdmissionSettings, GatewaySettings


def gateway_config(
    settings: GatewaySettings,
    access: AccessSettings,
    admission: AdmissionSettings,
    redis_url: str,
    drain_seconds: float,
) -> GatewayConfig:
    given = {name: getattr(settings, name) for name in FALLBACK_SAMPLING}
    return GatewayConfig(
        redis_url=redis_url,
        keep_alive_seconds=settings.keep_alive,
        sampling_defaults={name: value for name, value in given.items() if value is not None},
        log_prompts=settings.log_prompts,
        access=Access(
            api_keys=access.api_keys or (),
            keys_file=access.keys_file,
            metrics_key=access.metrics_key,
            shares_cache=access.share_cache,
            cors_origins=access.cors_origins or (),
            allowed_hosts=access.allowed_hosts or (),
        ),
        limits=Limits(
            queue_length=admission.max_queue,
            longest_wait=admission.max_wait or None,
            worker_patience=admission.worker_patience,
            redis_patience=admission.redis_patience,
            drain=drain_seconds,
            retention=admission.retention,
            storing=admission.store_seconds,
        ),
    )
