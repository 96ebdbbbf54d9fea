"""Turns a body into typed fields, with errors that name the field at fault."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from common.errors import RequestError

Json = dict[str, Any]
MAX_ITEMS = 4096  # of a list or object, and of all messages' parts together
MAX_TOOLS = 512
MAX_STOPS = 64

# The lower limits are checked later, since entries that are ignored do not count against them.
_LONGEST_LISTS = {
    **dict.fromkeys(["messages", "input", "input_extra", "system", "logit_bias"], MAX_ITEMS),
    **dict.fromkeys(["stop", "stop_sequences"], MAX_STOPS),
    "tools": MAX_TOOLS,
}
_PART_LISTS = ("content", "output", "tool_calls", "tools")
_Shape = TypeVar("_Shape")


class TextPart(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


Content = str | list[TextPart | str] | None


def parse(body: Json, shape: type[_Shape], unsupported: Json | None = None) -> _Shape:
    """Validates a body, in which null means absent. `unsupported` lists the options to refuse,
    each with the values that are allowed because they change nothing."""
    for name, harmless in (unsupported or {}).items():
        if body.get(name) is not None and body[name] not in harmless:
            raise invalid(name, "is not supported", "unsupported")
    # Long lists are refused before they are converted, which would stall every stream.
    for name, limit in _LONGEST_LISTS.items():
        if isinstance(body.get(name), list | dict) and len(body[name]) > MAX_ITEMS:
            raise invalid(name, f"takes up to {limit} entries")
    for name in ("messages", "input", "prediction"):
        holders = body[name] if isinstance(body.get(name), list) else [body.get(name)]
        if _count_parts(holders) > MAX_ITEMS:
            raise invalid(name, f"takes up to {MAX_ITEMS} content parts and calls in all")
    return convert({name: value for name, value in body.items() if value is not None}, shape)


def convert(value: Any, shape: type[_Shape], within: str = "") -> _Shape:
    """Validates a value. `within` is its own path, if it is only a part of a body."""
    try:
        # Not strict, so that 100.0 and "100" pass for 100.
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).rpartition(" - at `")
    if not problem:
        problem, location = location, ""
    path = (within + location.rpartition("$")[2].rstrip("`")).lstrip(".")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        raise invalid(f"{path}.{missing[1]}".lstrip("."), "is required")
    problem = problem[0].lower() + problem[1:300].replace(" | null", "")
    raise invalid(path, f"is not valid: {problem}")


def text_of(content: Content, path: str) -> str:
    if isinstance(content, list):
        return "".join(_text(part, f"{path}[{i}]") for i, part in enumerate(content))
    return content or ""


def required(value: _Shape | None, path: str) -> _Shape:
    if value is None:
        raise invalid(path, "is required")
    return value


def invalid(param: str, problem: str, code: str = "invalid_request") -> RequestError:
    return RequestError(f"`{param}` {problem}.", param=param, code=code)


def unsupported_type(path: str, kind: str, supported: str) -> RequestError:
    return invalid(path, f"has type {kind[:40]!r}; only {supported} supported", "unsupported")


def _text(part: TextPart | str, path: str) -> str:
    if isinstance(part, str):
        return part
    if part.type == "refusal":
        return part.refusal or ""
    if part.type not in ("text", "input_text", "output_text"):
        raise unsupported_type(path, part.type, "text is")
    return required(part.text, f"{path}.text")


def _count_parts(holders: Iterable[Any]) -> int:
    count = 0
    for holder in holders:
        for key in _PART_LISTS if isinstance(holder, dict) else ():
            if isinstance(parts := holder.get(key), list):
                count += len(parts)
                count += _count_parts(parts) if count <= MAX_ITEMS else 0
    return count
