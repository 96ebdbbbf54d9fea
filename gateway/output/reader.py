"""Reads text that arrives in pieces, with the same result however it is split.

Each method is a generator that pauses whenever it needs more text. Whatever might yet become a
marker is held back.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

from gateway.output.markers import patterns

_Result = TypeVar("_Result")
Parsing = Generator[None, None, _Result]
Sink = Callable[[str], None]


class Found(NamedTuple):
    marker: str
    text: str  # all that was consumed with it, including space before it
    holes: dict[str, str]


def discard(text: str) -> None:
    pass


class Reader:
    def __init__(self, text: str = "", *, has_ended: bool = False) -> None:
        self.text = text  # what has arrived and is not yet consumed
        self.has_ended = has_ended

    def peek(self) -> Parsing[str]:
        """Returns the next character, or "" at the end."""
        while not (self.text or self.has_ended):
            yield
        return self.text[:1]

    def consume(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def put_back(self, found: Found) -> None:
        self.text = found.text + self.text

    def run_of(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """Consumes what a pattern such as `\\s*` matches, once no more text can add to it."""
        while True:
            length = match.end() if (match := pattern.match(self.text)) else 0
            if length < len(self.text) or self.has_ended:
                return self.consume(length)
            yield

    def match(self, markers: Sequence[str], *, may_be_cut: bool = False) -> Parsing[Found | None]:
        """Consumes the longest of the markers, if only space stands before it. With `may_be_cut`,
        one that the end of the text cuts short counts too, if it got to the end of a tag."""
        markers = [marker.lstrip() for marker in markers if marker.strip()]
        while markers:
            start = len(self.text) - len(self.text.lstrip())
            if self.has_ended or (start < len(self.text) and not self._is_open(markers, start)):
                return self._consume_longest(markers, start, may_be_cut=may_be_cut)
            yield
        return None

    def until(
        self, markers: Sequence[str], take: Sink, *, trims: bool = False, may_be_cut: bool = False
    ) -> Parsing[Found | None]:
        """Passes `take` the text before the first marker, and consumes that. With `trims`, the
        space before a marker goes with it. Returns None if the text ends first."""
        searches, at = [patterns(marker).begun.search for marker in markers], 0
        while True:
            starts = (match.start() for search in searches if (match := search(self.text, at)))
            at = min(starts, default=len(self.text))
            is_exhausted = at == len(self.text)
            if is_exhausted and self.has_ended:
                take(self.consume(at))
                return None
            certain = len(self.text[:at].rstrip()) if trims else at
            take(self.consume(certain))
            at -= certain
            if is_exhausted or (not self.has_ended and self._is_open(markers, at)):
                yield
            elif found := self._consume_longest(markers, at, may_be_cut=may_be_cut):
                return found
            else:
                at += 1

    def text_until(self, marker: str) -> Parsing[str | None]:
        parts: list[str] = []
        return "".join(parts) if (yield from self.until([marker], parts.append)) else None

    def _is_open(self, markers: Sequence[str], at: int) -> bool:
        """Whether more text may yet complete one of the markers at a place."""
        return any(
            begun.match(self.text, at) and not whole.match(self.text, at)
            for whole, begun in map(patterns, markers)
        )

    def _consume_longest(
        self, markers: Sequence[str], at: int, *, may_be_cut: bool
    ) -> Found | None:
        if may_be_cut and self.text.find(">", at) >= 0:
            for marker in markers:
                if self._is_open([marker], at):
                    return Found(marker, self.consume(len(self.text)), {})
        matches = [(m, match) for m in markers if (match := patterns(m).whole.match(self.text, at))]
        if not matches:
            return None
        marker, match = max(matches, key=lambda pair: pair[1].end())
        return Found(marker, self.consume(match.end()), match.groupdict())
