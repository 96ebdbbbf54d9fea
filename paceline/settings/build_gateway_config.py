"""Builds the `GatewayConfig` that a gateway runs with, from its settings."""

from argparse import Namespace
from typing import Any

from common.errors import SetupError
from common.protocol.defaults import DRY_BREAKERS
from common.protocol.messages import Sampling
from gateway.config import Access, GatewayConfig, ImageLimits, Limits
from gateway.reasoning import ReasoningDefaults
from paceline.settings import values
from paceline.settings.flags import flags_of, resolve
from paceline.settings.gateway import AccessSettings, AdmissionSettings, GatewaySettings
from paceline.settings.shared import DrainSettings, RedisSettings

_SAMPLING = [name for name in Sampling.__struct_fields__ if name in flags_of(GatewaySettings)]


def gateway_config(arguments: Namespace) -> GatewayConfig:
    settings = resolve(GatewaySettings, arguments)
    access, admission = resolve(AccessSettings, arguments), resolve(AdmissionSettings, arguments)
    given = {name: getattr(settings, name) for name in _SAMPLING}
    return GatewayConfig(
        redis_url=resolve(RedisSettings, arguments).url,
        default_model=settings.default_model,
        keep_alive_seconds=settings.keep_alive,
        sampling_defaults={name: value for name, value in given.items() if value is not None},
        dry_breakers=DRY_BREAKERS if settings.breakers is None else settings.breakers,
        max_tokens=settings.max_tokens,
        template_variables=_template_variables(settings),
        reasoning=ReasoningDefaults(
            is_on=settings.reasoning,
            effort=settings.reasoning_effort,
            format=settings.reasoning_format,
            budget=settings.reasoning_budget,
            budget_message=settings.reasoning_budget_message or "",
        ),
        log_prompts=settings.log_prompts,
        access=Access(
            api_keys=_api_keys(access),
            keys_file=access.keys_file,
            metrics_key=access.metrics_key,
            shares_cache=access.share_cache,
            cors_origins=access.cors_origins or (),
            allowed_hosts=access.allowed_hosts or (),
        ),
        limits=Limits(
            queue_length=admission.max_queue,
            body_bytes=admission.max_body * 2**20,
            held_bytes=admission.max_held * 2**20,
            stored_bytes=admission.max_stored * 2**20,
            read_timeout=admission.read_timeout,
            longest_wait=admission.max_wait or None,
            worker_patience=admission.worker_patience,
            redis_patience=admission.redis_patience,
            drain=resolve(DrainSettings, arguments).drain_timeout,
            retention=admission.retention,
            storing=admission.store_seconds,
        ),
        images=ImageLimits(
            count=admission.max_images,
            file_bytes=admission.max_image_size * 2**20,
            pixels=admission.max_image_pixels,
            kept_pixels=admission.scale_images_to,
        ),
    )


def _template_variables(settings: GatewaySettings) -> dict[str, Any]:
    variables = dict(settings.template_variables or {})
    if not settings.preserves_reasoning:
        variables["preserve_reasoning"] = False
    return variables


def _api_keys(access: AccessSettings) -> tuple[str, ...]:
    """The keys of --api-key and --api-key-file together."""
    if not (path := access.api_key_file):
        return access.api_keys or ()
    try:
        lines = map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
        keys = [values.secret(line) for line in lines if line and not line.startswith("#")]
    except OSError as error:
        raise SetupError(f"cannot read the keys in {path}: {error.strerror}") from None
    except ValueError:
        raise SetupError(f"each key in {path} must be ASCII with no spaces") from None
    if not keys:  # an empty file must not leave the gateway open
        raise SetupError(f"{path} holds no key")
    return (*(access.api_keys or ()), *keys)
