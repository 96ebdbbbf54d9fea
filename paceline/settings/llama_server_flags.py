"""Handles llama-server's flags that are not settings here, and its other spellings of flags."""

import re
import tomllib
from importlib import resources

# These are accepted and ignored, since Paceline always does what they ask for.
ALWAYS_ON = (
    *("--jinja", "--metrics", "--slots", "--no-context-shift", "--spec-default"),
    *("-cb", "--cont-batching", "-kvu", "--kv-unified", "--no-mmproj", "--no-mmproj-auto"),
    *("--warmup", "--prefill-assistant", "--ui", "--webui"),
)
# A gateway accepts and ignores these settings of a worker, as earlier releases did.
IGNORED_BY_GATEWAYS = ("--swa-full",)


def normalize_spellings(words: list[str]) -> list[str]:
    """Rewrites `--top_k` as `--top-k`, and the older `--lora-scaled FILE SCALE` as FILE:SCALE."""
    result: list[str] = []
    for word in words:
        name, equals, value = word.partition("=")
        if result[-2:-1] == ["--lora-scaled"] and re.fullmatch(r"-?[\d.]+", word):
            result[-1] += f":{word}"
        else:
            result.append(name.replace("_", "-") + equals + value if name[:2] == "--" else word)
    return result


def alternatives() -> dict[str, str]:
    """Maps each flag that Paceline lacks to its nearest alternative."""
    groups = tomllib.loads((resources.files(__package__) / "unsupported_flags.toml").read_text())
    return {flag: each["instead"] for each in groups["group"] for flag in each["flags"].split()}
