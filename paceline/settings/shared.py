"""Declares the settings that several commands share: logs, Redis, the cache folder, draining."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from paceline.settings import values
from paceline.settings.flags import setting, switch
from paceline.settings.values import choice, not_empty, seconds

LOCAL_REDIS = "redis://127.0.0.1:6379"


@dataclass(frozen=True)
class LogSettings:
    """Every command."""

    config: Path | None = setting("--config", "FILE", values.path, "a TOML file of settings")
    verbose: bool = switch("-v --verbose --log-verbose", "also print llama.cpp's log")
    log_file: Path | None = setting(
        "--log-file", "FILE", values.path, "append log lines to this file too"
    )
    log_format: str = setting(
        "--log-format",
        "text|json",
        choice("text", "json"),
        "the format of log lines",
        default="text",
    )


@dataclass(frozen=True)
class RedisSettings:
    """Redis."""

    redis_url: str | None = setting(
        "--redis-url",
        "URL",
        not_empty,
        "the fleet's Redis, as redis://, rediss://, unix:// or redis+sentinel://; without it `up` "
        f"starts a private one, and others use {LOCAL_REDIS}",
        is_secret=True,
    )
    redis_password: str | None = setting(
        "--redis-password",
        "TEXT",
        str,
        "Redis's password, which needs no escaping here",
        is_secret=True,
    )

    @property
    def url(self) -> str:
        """The Redis URL to connect to, with --redis-password put into it."""
        url = self.redis_url or LOCAL_REDIS
        if not self.redis_password:
            return url
        password = quote(os.fsencode(self.redis_password), safe="")
        return re.sub(r"(?<=://)(?:([^:/@]*)[^/]*@)?", rf"\g<1>:{password}@", url, count=1)


@dataclass(frozen=True)
class CacheSettings:
    """The cache folder."""

    cache_dir: Path | None = setting(
        "--cache-dir",
        "DIR",
        values.path,
        "the folder for models and timings; by default ~/.cache/paceline",
    )

    @property
    def cache(self) -> Path:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return self.cache_dir or Path(base) / "paceline"


@dataclass(frozen=True)
class DrainSettings:
    """Shutting down."""

    drain_timeout: float = setting(
        "--drain-timeout",
        "SECONDS",
        seconds,
        "the time to finish requests after SIGTERM",
        default="30",
    )
