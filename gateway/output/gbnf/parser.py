"""Parses GBNF as llama.cpp does. It also takes a little that llama.cpp refuses and whose meaning is
plain: any letter or `_` in a name, a line that starts with `|`, and left recursion."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Protocol

from gateway.output.gbnf.nodes import (
    EMPTY,
    ROOT,
    Characters,
    Node,
    Reference,
    Tokens,
    children,
    choice,
    merged,
    repeat,
    sequence,
    without,
)

# llama.cpp's sampler never writes a NUL, and UTF-8 has no surrogates.
_ALL_CHARACTERS = ((1, 0xD7FF), (0xE000, 0x10FFFF))
_LARGEST_BOUND = 2000  # llama.cpp reads a larger upper bound as none

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_BAR = re.compile(_SPACE_AND_LINES.pattern + r"\|")
_NAME = re.compile(r"[\w-]+")
_NUMBER = re.compile("[0-9]+")
_CHARACTER = re.compile(
    r'[^\\]|\\[trn\\"\[\]-]|\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})'
)
_TOKEN_IDS = re.compile(r"<\[([0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)]>")
_TOKEN_TEXT = re.compile(r"<(?!\[)[^>]*>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Tokenizer(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def end_tokens(self) -> Collection[int]: ...

    def tokenize(self, text: str, *, parse_control: bool) -> list[int]: ...


def parse(text: str, tokenizer: Tokenizer | None) -> dict[str, Node]:
    """Returns each rule's body. Of two rules with one name, the later counts."""
    rules = _Parser(text, tokenizer).rules()
    nodes = [Reference(ROOT), *rules.values()]
    for node in nodes:
        if isinstance(node, Reference) and node.name not in rules:
            raise ValueError(f"it has no rule named {node.name}")
        nodes += children(node)
    return rules


class _Parser:
    def __init__(self, text: str, tokenizer: Tokenizer | None) -> None:
        self._text, self._tokenizer = text, tokenizer
        self._at = 0
        self._depth = 0  # of parentheses, in which a rule may go on in the next line

    def rules(self) -> dict[str, Node]:
        rules = {}
        self._take(_SPACE_AND_LINES)
        while self._next:
            name = self._expect(_NAME, "a rule's name")
            self._take(_SPACE)
            self._expect("::=")
            self._take(_SPACE_AND_LINES)
            rules[name] = self._alternatives()
            if self._next not in ("", "\r", "\n"):
                raise self._error("the end of the rule")
            self._take(_SPACE_AND_LINES)
        return rules

    def _alternatives(self) -> Node:
        alternatives = []
        while True:
            items = []
            while item := self._item():
                self._skip_space()
                while bounds := self._bounds():
                    item = repeat(item, *bounds)
                    self._skip_space()
                items.append(item)
            alternatives.append(sequence(items))
            if not self._take(_BAR):
                return choice(alternatives)
            self._take(_SPACE_AND_LINES)

    def _item(self) -> Node | None:
        if self._take('"'):
            characters = []
            while not self._take('"'):
                characters.append(_literal(self._character('"')))
            return sequence(characters)
        if self._take("["):
            return self._character_class()
        if self._take("."):
            return Characters(_ALL_CHARACTERS)
        if self._next in ("<", "!"):
            return self._tokens()
        if self._take("("):
            self._depth += 1
            self._skip_space()
            group = self._alternatives()
            self._expect(")")
            self._depth -= 1
            return group
        return Reference(name) if (name := self._take(_NAME)) else None

    def _bounds(self) -> tuple[int, int | None] | None:
        if self._next in _REPEATS:
            return _REPEATS[self._expect(self._next)]
        if not self._take("{"):
            return None
        self._skip_space()
        least = int(self._expect(_NUMBER, "a number"))
        most: int | None = least
        self._skip_space()
        if self._take(","):
            self._skip_space()
            most = int(digits) if (digits := self._take(_NUMBER)) else None
            self._skip_space()
        if most is not None and most < least:
            raise self._error(f"an upper bound of at least {least}")
        self._expect("}")
        return least, None if most and least <= _LARGEST_BOUND < most else most

    def _character_class(self) -> Node:
        is_negated, ranges = self._take("^"), []
        while not self._take("]"):
            low = high = self._character("]")
            if not self._text.startswith("-]", self._at) and self._take("-"):
                high = self._character("]")
            ranges.append((low, high))
        if not ranges:
            return EMPTY  # as in llama.cpp, even `[^]`
        others = without(_ALL_CHARACTERS, ranges)
        return Characters(others if is_negated else without(_ALL_CHARACTERS, others))

    def _character(self, closing: str) -> int:
        spelling = self._expect(_CHARACTER, "a known escape" if self._next else f"`{closing}`")
        if len(spelling) > 2:
            return int(spelling[2:], 16)
        return ord(_ESCAPES.get(spelling[1:], spelling[-1]))

    def _tokens(self) -> Tokens:
        if self._tokenizer is None:
            raise ValueError("it names a token, and there is no vocabulary")
        is_negated, size = self._take("!"), self._tokenizer.size
        if text := self._take(_TOKEN_TEXT):
            tokens = self._tokenizer.tokenize(text, parse_control=True)
            if len(tokens) != 1:
                raise ValueError(f"{text[:40]} is not one token of this model")
            ranges = [(tokens[0], tokens[0])]
        else:
            text = self._expect(_TOKEN_IDS, "a token, as <think> or <[12,20-29]>")
            spans = (span.split("-") for span in text[2:-2].split(","))
            ranges = [(int(span[0]), int(span[-1])) for span in spans]
            if any(high < low for low, high in ranges):
                raise ValueError(f"a range in {text[:40]} is reversed")
        # The reply may end only where the grammar does, unless that names an end token by itself.
        is_single = not is_negated and ranges == [(ranges[0][0], ranges[0][0])]
        ends = () if is_single else ((token, token) for token in self._tokenizer.end_tokens)
        vocabulary = without(((0, size - 1),), ends)
        others = without(vocabulary, merged(ranges))
        return Tokens(others if is_negated else without(vocabulary, others))

    @property
    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _skip_space(self) -> None:
        self._take(_SPACE_AND_LINES if self._depth else _SPACE)

    def _take(self, wanted: str | re.Pattern[str]) -> str:
        """Consumes and returns a literal or a pattern's match, or "" if it does not come next."""
        if isinstance(wanted, str):
            found = wanted if self._text.startswith(wanted, self._at) else ""
        else:
            found = match[0] if (match := wanted.match(self._text, self._at)) else ""
        self._at += len(found)
        return found

    def _expect(self, wanted: str | re.Pattern[str], description: str = "") -> str:
        if found := self._take(wanted):
            return found
        raise self._error(description or f"`{wanted}`")

    def _error(self, expected: str) -> ValueError:
        line = self._text.count("\n", 0, self._at) + 1
        column = self._at - self._text.rfind("\n", 0, self._at)
        return ValueError(f"expected {expected} at line {line}, column {column}")


@lru_cache(maxsize=1024)
def _literal(code: int) -> Characters:
    is_writable = any(low <= code <= high for low, high in _ALL_CHARACTERS)
    return Characters(((code, code),) if is_writable else ())
