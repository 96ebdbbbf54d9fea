"""Settings that several commands have."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from paceline.settings import values
from paceline.settings.flags import setting
from paceline.settings.values import choice, not_empty, seconds, switch

LOCAL_REDIS = "redis://127.0.0.1:6379"


@dataclass(frozen=True)
class LogSettings:
    """Every command."""

    config: Path | None = setting("--config", "FILE", values.path, None, "a TOML file of settings")
    verbose: bool = setting(
        "-v --verbose --log-verbose", None, switch, "false", "also print llama.cpp's log"
    )
    log_format: str = setting(
        "--log-format", "text|json", choice("text", "json"), "text", "the form of log lines"
    )


@dataclass(frozen=True)
class RedisSettings:
    """Redis."""

    redis_url: str | None = setting(
        "--redis-url",
        "URL",
        not_empty,
        None,
        "the fleet's Redis, as redis://, rediss://, unix:// or redis+sentinel://; without it `up` "
        f"starts a private one, and others use {LOCAL_REDIS}",
        is_secret=True,
    )
    redis_password: str | None = setting(
        "--redis-password",
        "TEXT",
        str,
        None,
        "its password, which needs no escaping here",
        is_secret=True,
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
    """The cache folder."""

    cache_dir: Path | None = setting(
        "--cache-dir", "DIR", values.path, None, "for models and timings; else ~/.cache/paceline"
    )

    @property
    def cache(self) -> Path:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return self.cache_dir or Path(base) / "paceline"


@dataclass(frozen=True)
class DrainSettings:
    """Shutting down."""

    drain_timeout: float = setting(
        "--drain-timeout", "SECONDS", seconds, "30", "the time to finish requests after SIGTERM"
    )
