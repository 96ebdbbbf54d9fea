"""Reads a workload: JSON Lines, each an object with chat `messages` or a `prompt` for one turn,
and optionally a `response_format`."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from common.errors import SetupError

Fields = dict[str, Any]  # part of a chat request's body


def read_workload(path: Path | None) -> list[Fields]:
    source = path or resources.files(__package__) / "workload.jsonl"
    try:
        data = source.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SetupError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{source} is not UTF-8 text: byte {error.start} is not valid") from None
    # Not `splitlines`, which also splits at separators that JSON allows inside a string.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    prompts = [
        _fields(line, f"{source}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise SetupError(f"{source} holds no prompts")
    return prompts


def _fields(line: str, place: str) -> Fields:
    try:
        entry = json.loads(line)
    except ValueError as error:
        raise SetupError(f"{place} is not one JSON object: {error}") from None
    match entry:
        case {"messages": [dict(), *_] as messages}:
            fields = {"messages": messages}
        case {"prompt": str(prompt)}:
            fields = {"messages": [{"role": "user", "content": prompt}]}
        case _:
            raise SetupError(f"{place} has neither a list of `messages` nor a `prompt` string")
    return fields | {key: entry[key] for key in entry.keys() & {"response_format"}}
