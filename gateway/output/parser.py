"""Splits a reply's text into reasoning, content and tool calls, as it arrives.

The result does not depend on how the text was split. The parser is a generator, which pauses
whenever it needs more text.
"""

import re
from functools import partial
from typing import Literal, NamedTuple

from gateway.output.formats import CDATA, STYLES, Calls, Content, Parameters
from gateway.output.literals import guess_value, quoted, read_literal, read_string
from gateway.output.markers import fill, split_at_hole
from gateway.output.reader import Found, Parsing, Reader, Sink, discard
from gateway.output.syntax import UNLISTED, Syntax

Kind = Literal["reasoning", "content", "call", "arguments"]

NOT_STRINGS = ["number", "boolean", "null", "object", "array"]

_SPACE = re.compile(r"\s*")
_EMPTY = {"array": "[]", "object": "{}", "null": "null"}
_DEEPEST = 64  # levels of nested parameters


class Piece(NamedTuple):
    kind: Kind
    text: str  # for a call, the tool's name; the `arguments` that follow are its own


def opener_in_reasoning(calls: Calls) -> str | None:
    """Returns the text that begins calls in reasoning that the model has not closed.

    It runs up to the tool's name, so that reasoning can still mention the opener."""
    return split_at_hole(calls.start + calls.heads[0])[0] if calls.opener else None


class ReplyParser:
    def __init__(self, syntax: Syntax) -> None:
        self.calls = 0
        self.is_in_call = False
        self._syntax = syntax
        self._calls = syntax.calls or (STYLES[syntax.style] if syntax.style else None)
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._add_content = partial(self._add, "content")
        self._add_markup: Sink = self._add_content if syntax.keeps_markers else discard
        self._parsing = self._parse()

    def add(self, text: str, *, is_last: bool = False) -> list[Piece]:
        self._reader.text += text
        self._reader.has_ended = is_last
        next(self._parsing, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _parse(self) -> Parsing[None]:
        syntax, content = self._syntax, self._syntax.content
        is_all_content = syntax.keeps_markers and not (syntax.repeats_reasoning or self._calls)
        if is_all_content:  # then no text need be held back
            yield from self._reader.until([], self._add_content)
        opener = yield from self._labelled_text(content) if content else self._free_text()
        if opener and self._calls:
            self._reader.put_back(opener)
            yield from self._read_calls(self._calls)

    def _free_text(self) -> Parsing[Found | None]:
        """Reads any reasoning and then content. Returns the start of the calls, if any follow."""
        syntax, reader = self._syntax, self._reader
        if syntax.reasoning and (
            syntax.is_reasoning or (yield from self._skip(syntax.reasoning[:1]))
        ):
            yield from self._reasoning(syntax.reasoning[1])
        if not syntax.calls_come_first:
            trims = bool(syntax.openers)
            return (yield from reader.until(syntax.openers, self._add_content, trims=trims))
        opener = yield from reader.match(syntax.openers)
        return opener or (yield from reader.until([], self._add_content))

    def _labelled_text(self, content: Content) -> Parsing[Found | None]:
        """Like `_free_text`, where reasoning and content each have markers, in any order."""
        syntax, reader = self._syntax, self._reader
        opening, closing = syntax.reasoning or ("", "")
        labels = [opening, *content.openings]
        rest_of_ending = content.ending.removeprefix(content.closing)
        if syntax.is_reasoning:
            yield from self._reasoning(closing)
        elif syntax.is_answering:
            yield from self._content(content)
        markers = [*labels, rest_of_ending, *syntax.openers]
        while found := (yield from reader.match(markers, may_be_cut=True)):
            if found.marker not in (*labels, rest_of_ending):
                return found
            self._add_markup(found.text)
            if found.marker == opening:
                yield from self._reasoning(closing)
            elif found.marker in labels:
                yield from self._content(content)
        # With tools there is a grammar, under which text without a label is a marker that was cut.
        take = self._add_markup if syntax.openers else self._add_content
        return (yield from reader.until([], take))

    def _reasoning(self, closing: str) -> Parsing[None]:
        syntax, reader = self._syntax, self._reader
        opener = opener_in_reasoning(self._calls) if self._calls else None
        self._add_markup((yield from reader.run_of(_SPACE)))
        is_apart = syntax.repeats_reasoning or not syntax.keeps_markers

        def take(text: str) -> None:
            self._add("reasoning", text if is_apart else "")
            self._add_markup(text)

        ends = [closing, *filter(None, [opener])]
        found = yield from reader.until(ends, take, trims=is_apart, may_be_cut=True)
        if found and found.marker == closing:
            self._add_markup(found.text + (yield from reader.run_of(_SPACE)))
        elif found:
            reader.put_back(found)

    def _content(self, content: Content) -> Parsing[None]:
        ends = [end for end in (content.closing, content.ending) if end]
        if found := (yield from self._reader.until(ends, self._add_content, may_be_cut=True)):
            self._add_markup(found.text)

    def _skip(self, markers: tuple[str, ...]) -> Parsing[bool]:
        if found := (yield from self._reader.match(markers, may_be_cut=True)):
            self._add_markup(found.text)
        return found is not None

    def _read_calls(self, calls: Calls) -> Parsing[None]:
        reader, write = self._reader, partial(self._add, "arguments")
        heads = [head.lstrip() for head in calls.heads]
        yield from reader.match([calls.start.strip()])
        while head := (yield from reader.until(heads, discard)):
            name = head.holes["name"]
            self.calls += 1
            self.is_in_call = True
            self._pieces.append(Piece("call", name))
            if calls.parameters:
                tagged = _TaggedArguments(reader, self._syntax, calls, name, write)
                self.is_in_call = not (yield from tagged.read())
            else:
                self.is_in_call = not (yield from read_literal(reader, calls.notation, write))
                yield from reader.match([tail.strip() for tail in calls.tails])
            yield from reader.match([(calls.separator or "").strip()])

    def _add(self, kind: Kind, text: str) -> None:
        if self._pieces and self._pieces[-1].kind == kind:
            text = self._pieces.pop().text + text
        if text:
            self._pieces.append(Piece(kind, text))


class _TaggedArguments:
    """Reads one call's arguments, each between markers, and writes them as a JSON object."""

    def __init__(self, reader: Reader, syntax: Syntax, calls: Calls, name: str, write: Sink):
        assert calls.parameters
        self._reader, self._write = reader, write
        self._markers: Parameters = calls.parameters
        self._notation = calls.notation
        self._tails = [tail.strip() for tail in calls.tails]
        self._heads = [
            pair[0].lstrip() for pair in (self._markers.text, self._markers.value) if pair
        ]
        self._bare = syntax.bare_parameters.get(name, [])
        self._mixed = syntax.mixed_parameters.get(name, {})

    def read(self) -> Parsing[bool]:
        """Returns whether the arguments were complete, as do the other methods."""
        return (yield from self._members((), self._tails, "{}"))

    def _members(self, path: tuple[str, ...], ends: list[str], brackets: str) -> Parsing[bool]:
        self._write(brackets[0])
        comma = ""
        while found := (yield from self._reader.until([*ends, *self._heads], discard)):
            if found.marker in ends:
                self._write(brackets[1])
                return True
            key = found.holes["key"]
            self._write(f"{comma}{quoted(key)}: " if brackets == "{}" else comma)
            if not (yield from self._value((*path, key), found.marker)):
                break
            yield from self._reader.match([self._markers.separator.strip()])
            comma = ", "
        return False

    def _value(self, path: tuple[str, ...], head: str) -> Parsing[bool]:
        markers, reader, place = self._markers, self._reader, "/".join(path)
        text_end, end = (
            fill(m[1], key=path[-1]) for m in (markers.text or markers.value, markers.value)
        )
        if len(path) == 1 and place not in self._bare and place not in self._mixed:
            place = UNLISTED
        is_marked = markers.text is not None and markers.text != markers.value
        if markers.has_cdata and (yield from reader.match(CDATA[:1])):
            return (yield from read_string(reader, CDATA[1] + end, self._write, has_escapes=False))
        if (is_marked and head == self._heads[0]) or place in self._bare:
            return (yield from read_string(reader, text_end, self._write, has_escapes=False))
        if (
            markers.item_key
            and len(path) < _DEEPEST
            and (inner := (yield from reader.match(self._heads)))
        ):
            reader.put_back(inner)
            is_array = inner.holes["key"] == markers.item_key
            return (yield from self._members(path, [end], "[]" if is_array else "{}"))
        if self._mixed.get(place) or markers.item_key:
            return (yield from self._value_of_any_type(end, self._mixed.get(place)))
        is_complete = yield from read_literal(reader, self._notation, self._write)
        yield from reader.match([end])
        return is_complete

    def _value_of_any_type(self, end: str, types: list[str] | None) -> Parsing[bool]:
        if (text := (yield from self._reader.text_until(end))) is None:
            return False
        # Where values nest in markers, one with nothing in it has no text at all.
        empty = [_EMPTY[kind] for kind in types or () if kind in _EMPTY and self._markers.item_key]
        guessed = guess_value(text, self._notation, NOT_STRINGS if types is None else types)
        self._write(empty[0] if empty and not text else guessed)
        return True
