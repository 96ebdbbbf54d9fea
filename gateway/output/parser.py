"""Splits a reply's text into reasoning, content and tool calls, as it arrives.

The result does not depend on how the text was split: whatever might yet become a tag, or the space
before one, is held back. The parser is a generator, which pauses whenever it needs more text.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

from common.protocol.stop_strings import first_stop, open_stop_length
from gateway.output.syntax import Syntax

Kind = Literal["reasoning", "content", "call", "arguments"]
_Result = TypeVar("_Result")
_Parsing = Generator[None, None, _Result]

# What stands before a call's arguments, with the tool's name.
_JSON_HEAD = re.compile(r'"name":\s*"([^"]+)",\s*"(?:arguments|parameters)":\s*\Z')
_MISTRAL_HEAD = re.compile(r"([^][\s]+)(?:\[CALL_ID]\w*)?\[ARGS]\s*\Z")
_LONGEST_HEAD = 256
PARAMETER_END = "\n</parameter>"


class Piece(NamedTuple):
    kind: Kind
    text: str  # for a call, the tool's name; the `arguments` that follow are its own


class ReplyParser:
    def __init__(self, syntax: Syntax) -> None:
        self.calls = 0
        self.is_in_call = False
        self._syntax = syntax
        self._text = ""
        self._has_ended = False
        self._pieces: list[Piece] = []
        self._parsing = self._parse()

    def add(self, text: str, *, is_last: bool = False) -> list[Piece]:
        self._text += text
        self._has_ended = is_last
        next(self._parsing, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _parse(self) -> _Parsing[None]:
        syntax = self._syntax
        if syntax.reasoning:
            opening, closing = syntax.reasoning
            if syntax.is_reasoning or (yield from self._take_start([opening])):
                yield from self._skip_space()
                yield from self._until([closing], self._adder("reasoning"), trims=True)
                yield from self._skip_space()
        if syntax.calls_come_first:
            opener = yield from self._take_start(syntax.openers)
            if not opener:
                yield from self._until([], self._adder("content"))
        else:
            trims = bool(syntax.openers)
            opener = yield from self._until(syntax.openers, self._adder("content"), trims=trims)
        if opener:
            self._text = opener + self._text
            yield from self._xml_calls() if syntax.style == "qwen_xml" else self._json_calls()

    def _json_calls(self) -> _Parsing[None]:
        pattern = _MISTRAL_HEAD if self._syntax.style == "mistral_args" else _JSON_HEAD
        head = ""
        while (before := (yield from self._text_until("{"))) is not None:
            head = (head + before)[-_LONGEST_HEAD:]
            if match := pattern.search(head):
                self._begin_call(match[1])
                self.is_in_call, head = not (yield from self._rest_of_object()), ""
            else:
                head += "{"

    def _rest_of_object(self) -> _Parsing[bool]:
        depth, is_in_string, is_escaped = 1, False, False
        while True:
            length = 0
            for character in self._text:
                length += 1
                if is_in_string:
                    is_in_string = is_escaped or character != '"'
                    is_escaped = not is_escaped and character == "\\"
                else:
                    is_in_string = character == '"'
                    depth += (character == "{") - (character == "}")
                    if not depth:
                        break
            self._add("arguments", self._text[:length])
            self._text = self._text[length:]
            if not depth or self._has_ended:
                return not depth
            yield

    def _xml_calls(self) -> _Parsing[None]:
        while (yield from self._text_until("<function=")) is not None:
            if not (name := (yield from self._text_until(">"))):
                continue
            self._begin_call(name)
            bare, separator = self._syntax.bare_parameters.get(name, ()), ""
            tags = ["<parameter=", "</function>"]
            while (tag := (yield from self._until(tags, lambda _: None))) == tags[0]:
                if (key := (yield from self._text_until(">\n"))) is None:
                    return
                self._add("arguments", f"{separator}{_quoted(key)}: ")
                yield from self._xml_value(is_bare=key in bare)
                separator = ", "
            if tag:
                self._add("arguments", "}")
                self.is_in_call = False

    def _xml_value(self, *, is_bare: bool) -> _Parsing[None]:
        if not is_bare:
            yield from self._until([PARAMETER_END], self._adder("arguments"))
            return
        self._add("arguments", '"')
        if (yield from self._until([PARAMETER_END], self._add_escaped)):
            self._add("arguments", '"')

    def _add_escaped(self, text: str) -> None:
        self._add("arguments", _quoted(text)[1:-1])

    def _begin_call(self, name: str) -> None:
        self.calls += 1
        self.is_in_call = True
        self._pieces += [Piece("call", name), Piece("arguments", "{")]

    def _until(
        self, tags: Sequence[str], take: Callable[[str], None], *, trims: bool = False
    ) -> _Parsing[str | None]:
        """Passes `take` the text before the first tag. Returns that tag, or None at the end."""
        while not (found := first_stop(self._text, tags)):
            text = self._text
            if self._has_ended:
                self._text = ""
                take(text)
                return None
            certain = text[: len(text) - open_stop_length(text, tags)]
            certain = certain.rstrip() if trims else certain
            self._text = text[len(certain) :]
            take(certain)
            yield
        start, tag = found
        before, self._text = self._text[:start], self._text[start + len(tag) :]
        take(before.rstrip() if trims else before)
        return tag

    def _text_until(self, tag: str) -> _Parsing[str | None]:
        parts: list[str] = []
        return "".join(parts) if (yield from self._until([tag], parts.append)) else None

    def _take_start(self, tags: Sequence[str]) -> _Parsing[str | None]:
        """Consumes and returns a tag, if only whitespace stands before it."""
        while True:
            text = self._text.lstrip()
            if tag := next(filter(text.startswith, tags), None):
                self._text = text[len(tag) :]
                return tag
            if self._has_ended or not any(tag.startswith(text) for tag in tags):
                return None
            yield

    def _skip_space(self) -> _Parsing[None]:
        while not (self._text.strip() or self._has_ended):
            yield
        self._text = self._text.lstrip()

    def _adder(self, kind: Kind) -> Callable[[str], None]:
        return lambda text: self._add(kind, text)

    def _add(self, kind: Kind, text: str) -> None:
        if self._pieces and self._pieces[-1].kind == kind:
            text = self._pieces.pop().text + text
        if text:
            self._pieces.append(Piece(kind, text))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
