"""Reads a workload: JSON Lines, each an object with chat `messages` or a `prompt` for one turn,
and optionally a `response_format`."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from common.errors import RequestError, SetupError
from gateway.dialects.openai.requests import parse_chat

Fields = dict[str, Any]  # part of a chat request's body


def read_workload(path: Path | None) -> list[Fields]:
    return list(read_lines(path).values())


def read_lines(path: Path | None) -> dict[str, Fields]:
    """Returns each prompt under its place in the file, for errors to name."""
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
    places = {f"{source}, line {number}": line for number, line in enumerate(lines, 1)}
    prompts = {place: _fields(line, place) for place, line in places.items() if line.strip()}
    if not prompts:
        raise SetupError(f"{source} holds no prompts")
    return prompts


def _fields(line: str, place: str) -> Fields:
    try:
        entry = json.loads(line)
        json.dumps(entry, ensure_ascii=False, allow_nan=False).encode()  # as the client will
    except UnicodeEncodeError:
        raise SetupError(f"{place} has half of a surrogate pair, which is no text") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{place} is not one JSON object: {error}") from None
    match entry:
        case {"messages": [dict(), *_] as messages}:
            fields = {"messages": messages}
        case {"prompt": str(prompt)}:
            fields = {"messages": [{"role": "user", "content": prompt}]}
        case _:
            raise SetupError(f"{place} has neither a list of `messages` nor a `prompt` string")
    fields |= {key: entry[key] for key in entry.keys() & {"response_format"}}
    try:
        parse_chat(fields)
    except RequestError as error:
        if error.code != "unsupported":  # another server may well take images
            raise SetupError(f"{place}: {error.message}") from None
    return fields
