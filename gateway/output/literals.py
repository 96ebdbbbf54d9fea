"""Reads a value in a format's notation, and writes it as JSON while it arrives."""

import json
import re
from typing import Any

from gateway.output.formats import Notation
from gateway.output.reader import Parsing, Reader, Sink

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_WORD = re.compile(r"[\w.+-]*")
_JSON_ESCAPES = frozenset('"\\/bfnrtu')
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "number")


def read_literal(reader: Reader, notation: Notation, write: Sink) -> Parsing[bool]:
    """Returns whether the value was complete. JSON is passed on unchanged."""
    brackets: list[str] = []
    last = ""  # the first character of the last item that was not space
    while first := (yield from reader.peek()):
        if first.isspace():
            write(reader.consume(1))
            continue
        if first in "{[]},:":
            write(reader.consume(1))
            brackets = brackets[:-1] if first in "]}" else brackets + [first] * (first in "{[")
        elif quote := (yield from reader.match(notation.quotes)):
            if not (yield from read_string(reader, quote.marker, write, has_escapes=True)):
                return False
        elif notation.has_bare_keys and brackets[-1:] == ["{"] and last in "{,":
            if (key := (yield from reader.text_until(":"))) is None:
                return False
            write(f"{quoted(key)}:")
        else:
            word = (yield from reader.run_of(_WORD)) or reader.consume(1)
            write(PYTHON_WORDS.get(word, word))
        if not brackets:
            return True
        last = first
    return False


def read_string(reader: Reader, end: str, write: Sink, *, has_escapes: bool) -> Parsing[bool]:
    """Reads the text before `end` as a string. Only quotes of one character have escapes."""
    markers = [end, "\\"] if has_escapes and len(end) == 1 else [end]
    write('"')
    while found := (yield from reader.until(markers, lambda text: write(quoted(text)[1:-1]))):
        if found.marker == end:
            write('"')
            return True
        escaped = yield from reader.peek()
        if escaped in _JSON_ESCAPES:
            write("\\" + reader.consume(1))
        else:
            write(reader.consume(1) if escaped == "'" else "\\\\")
    return False


def guess_value(text: str, notation: Notation, types: list[str]) -> str:
    """Returns unquoted text as JSON: a value of one of `types` if it is that, or else a string."""
    parts: list[str] = []
    reader = Reader(text.strip(), has_ended=True)
    next(read_literal(reader, notation, parts.append), None)
    try:
        kind = type_of(json.loads("".join(parts), parse_constant=int))  # which refuses NaN
    except (ValueError, RecursionError):
        return quoted(text)
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return "".join(parts) if is_allowed and not reader.text else quoted(text)
