"""Every setting of every command. Where llama-server has the same one, the spelling is its own."""

from paceline.settings.clients import BenchSettings, PairSettings, StatusSettings
from paceline.settings.gateway import AccessSettings, AdmissionSettings, GatewaySettings
from paceline.settings.model import DeviceSettings, FetchSettings, TuningSettings
from paceline.settings.shared import CacheSettings, DrainSettings, LogSettings, RedisSettings
from paceline.settings.worker import (
    DEFAULT_DRAFT,
    DEFAULT_TARGET,
    DrafterSettings,
    UpSettings,
    WorkerSettings,
)

__all__ = [
    "DEFAULT_DRAFT",
    "DEFAULT_TARGET",
    "AccessSettings",
    "AdmissionSettings",
    "BenchSettings",
    "CacheSettings",
    "DeviceSettings",
    "DrafterSettings",
    "DrainSettings",
    "FetchSettings",
    "GatewaySettings",
    "LogSettings",
    "PairSettings",
    "RedisSettings",
    "StatusSettings",
    "TuningSettings",
    "UpSettings",
    "WorkerSettings",
]
