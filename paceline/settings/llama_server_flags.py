"""llama-server's flags that are no setting here: needless ones, and those that Paceline lacks."""

import re
import tomllib
from importlib import resources

# What these ask for is always so.
NEEDLESS = (
    *("--jinja", "--metrics", "--slots", "--swa-full", "--no-context-shift", "--spec-default"),
    *("-cb", "--cont-batching", "-kvu", "--kv-unified", "--no-mmproj", "--no-mmproj-auto"),
    *("--warmup", "--prefill-assistant", "--ui", "--webui"),
)


def normalize_spellings(words: list[str]) -> list[str]:
    """llama-server also takes `--top_k`, and its older releases `--lora-scaled FILE SCALE`."""
    result: list[str] = []
    for word in words:
        name, equals, value = word.partition("=")
        if result[-2:-1] == ["--lora-scaled"] and re.fullmatch(r"-?[\d.]+", word):
            result[-1] += f":{word}"
        else:
            result.append(name.replace("_", "-") + equals + value if name[:2] == "--" else word)
    return result


def lacking() -> dict[str, str]:
    """The nearest alternative, by flag."""
    groups = tomllib.loads((resources.files(__package__) / "unsupported_flags.toml").read_text())
    return {flag: each["instead"] for each in groups["lacking"] for flag in each["flags"].split()}
