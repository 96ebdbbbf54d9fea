"""Reads settings from a TOML file, of version 1. Its keys are the flags' long names.

ctx-size = 16384      for every command that has the setting
[drafter]             for one command
model = "draft.gguf"
"""

import difflib
import json
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.errors import SetupError
from paceline.settings.flags import Flag
from paceline.settings.llama_server_flags import ALWAYS_ON, IGNORED_BY_GATEWAYS, alternatives
from paceline.settings.precedence import merged

VERSION = 1
# A command also reads the tables of the commands that it runs, or plans for.
_ALSO_READ = {
    "up": ("gateway", "worker"),
    "plan": ("gateway", "worker", "up"),
    "pair": ("worker", "up"),
}


def read_config(path: Path, command: str, known: Mapping[str, Sequence[Flag]]) -> dict[str, str]:
    """Returns the command's settings, as variables. `known` has every command's flags."""
    table = _table(path)
    if (version := _text(table.pop("version", VERSION))) != str(VERSION):
        raise SetupError(f"{path} has version {version}, and this release reads {VERSION}")
    all_flags = [*known[command], *(flag for flags in known.values() for flag in flags)]
    layers, shared = {}, {}
    for name, value in table.items():
        if isinstance(value, dict) and name in known:
            layers[name] = _variables(value, known[name], known[command], path)
        elif isinstance(value, dict) and not _find(name, all_flags):
            hint = _hint(name, known)
            raise SetupError(f"{path} has the table [{name}], which is no command{hint}")
        else:
            shared[name] = value
    own = (layers.get(name, {}) for name in (*_ALSO_READ.get(command, ()), command))
    # A `host` at the top is meant for the gateway, and must not open a server that has no keys.
    takes_shared = [flag for flag in known[command] if not flag.long.startswith("--rpc-")]
    return merged(_variables(shared, all_flags, takes_shared, path), *own)


def _table(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise SetupError(f"cannot read the settings in {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} is not TOML: {error}") from None


def _variables(
    table: Mapping[str, Any], allowed: Sequence[Flag], used: Sequence[Flag], path: Path
) -> dict[str, str]:
    """Checks a table's keys against `allowed`, and returns those in `used` as variables."""
    variables = {}
    for key, value in table.items():
        if not (flag := _find(key, allowed)):
            if f"--{_name(key)}" in ALWAYS_ON + IGNORED_BY_GATEWAYS and value is True:
                continue
            if instead := alternatives().get(f"--{_name(key)}"):
                raise SetupError(
                    f"{path} has llama-server's {key}, which Paceline lacks: {instead}"
                )
            names = dict.fromkeys(s[2:] for each in allowed for s in each.spellings if s[1] == "-")
            raise SetupError(f"{path} has {key}, which is no setting there{_hint(key, names)}")
        if flag in used and (text := _text(value)):
            flag.read(text, f"{key} in {path}")
            variables[flag.variable] = text
    return variables


def _name(key: str) -> str:
    return key.lower().lstrip("-").replace("_", "-")


def _find(key: str, flags: Sequence[Flag]) -> Flag | None:
    return next((flag for flag in flags if _name(key) in map(_name, flag.spellings)), None)


def _text(value: Any) -> str:
    """Formats a TOML value as it would be typed after its flag."""
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _hint(word: str, names: Mapping[str, Any]) -> str:
    near = difflib.get_close_matches(_name(word), names, n=1)
    return f"; did you mean {near[0]}?" if near else ""
