"""Reads settings from a TOML file, of version 1. Its keys are the flags' long names.

ctx-size = 16384      for every command that has the setting
[drafter]             for one command
model = "draft.gguf"
[models.chat]         for one of the models that `up` loads on demand
model = "chat.gguf"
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
_MODELS = "models"  # its own keys are for the command of that name, and its tables are models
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
            if name == _MODELS:
                value = {key: each for key, each in value.items() if not isinstance(each, dict)}
            layers[name] = _variables(value, known[name], known[command], path)
        elif isinstance(value, dict) and not _find(name, all_flags):
            hint = _hint(name, known)
            raise SetupError(f"{path} has the table [{name}], which is no command{hint}")
        elif name == _MODELS:
            raise SetupError(f"{path} must list each model as a table of its own: [models.NAME]")
        else:
            shared[name] = value
    own = (layers.get(name, {}) for name in (*_ALSO_READ.get(command, ()), command))
    # A `host` at the top is meant for the gateway, and must not open a server that has no keys.
    takes_shared = [flag for flag in known[command] if not flag.long.startswith("--rpc-")]
    return merged(_variables(shared, all_flags, takes_shared, path), *own)


def read_models(path: Path, flags: Sequence[Flag]) -> dict[str, dict[str, str]]:
    """Returns each listed model's own settings, as variables. It may have any of `flags`."""
    models = _table(path).get(_MODELS)
    tables = _model_tables(models) if isinstance(models, dict) else {}
    return {
        name: _variables(table, flags, flags, f"[{_MODELS}.{json.dumps(name)}] of {path}")
        for name, table in tables.items()
    }


def _model_tables(tables: Mapping[str, Any], prefix: str = "") -> dict[str, dict[str, Any]]:
    """TOML reads [models.qwen2.5] as a table within a table, and this joins the name again."""
    result = {}
    for name, table in tables.items():
        if isinstance(table, dict):
            # No worker's setting is a table, but --chat-template-kwargs deserves its error.
            own = {k: v for k, v in table.items() if not isinstance(v, dict) or "kwargs" in k}
            if own or not table:
                result[prefix + name] = own
            inner = {key: value for key, value in table.items() if key not in own}
            result |= _model_tables(inner, f"{prefix}{name}.")
    return result


def _table(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise SetupError(f"cannot read the settings in {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} is not TOML: {error}") from None


def _variables(
    table: Mapping[str, Any], allowed: Sequence[Flag], used: Sequence[Flag], path: Path | str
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
