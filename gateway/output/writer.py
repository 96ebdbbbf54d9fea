"""Writes calls as a model would, for a template that does not."""

import json
from collections.abc import Sequence
from typing import Any

from gateway.output.formats import Calls, Notation
from gateway.output.literals import quoted, type_of
from gateway.output.markers import fill


def write_calls(calls: Calls, functions: Sequence[dict[str, Any]]) -> str:
    """Each of `functions` has a `name` and `arguments`."""
    written = [
        fill(calls.heads[0], name=function["name"], id=str(number))
        + _arguments(calls, function["arguments"])
        + fill(calls.tails[-1], id=str(number))
        for number, function in enumerate(functions)
    ]
    separator = "\n" if calls.separator is None else calls.separator
    return calls.start + separator.join(written) + calls.end


def write_value(value: Any, notation: Notation, quote: str) -> str:
    if isinstance(value, list):
        return f"[{notation.comma.join(write_value(each, notation, quote) for each in value)}]"
    if isinstance(value, dict):
        pairs = (
            (key if notation.has_bare_keys else write_value(key, notation, quote))
            + notation.colon
            + write_value(each, notation, quote)
            for key, each in value.items()
        )
        return f"{{{notation.comma.join(pairs)}}}"
    if not isinstance(value, str) or quote == '"':
        return json.dumps(value, ensure_ascii=False)
    inside = value if len(quote) > 1 else quoted(value)[1:-1].replace(quote, "\\" + quote)
    return quote + inside + quote


def _arguments(calls: Calls, arguments: Any) -> str:
    markers, notation = calls.parameters, calls.notation
    if markers is None:
        return write_value(arguments, notation, notation.quotes[0])
    written = []
    for key, value in arguments.items() if isinstance(arguments, dict) else ():
        if markers.text and isinstance(value, str):
            (head, end), text = markers.text, value
        else:
            (head, end), text = markers.value, write_value(value, notation, notation.quotes[0])
        kind = type_of(value).replace("integer", "number")
        written.append(fill(head, key=key, type=kind) + text + fill(end, key=key))
    return markers.separator.join(written)
