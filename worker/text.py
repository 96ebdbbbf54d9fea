"""Turns a reply's token pieces into text that is safe to send: whole characters, and nothing that
may yet turn out to be the start of a stop string."""

import codecs
from collections.abc import Sequence


class ReplyText:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def add(self, piece: bytes) -> str:
        """Returns the text that is now certain. Sets `stopped` at a stop string."""
        text = self._held + self._decoder.decode(piece)
        if (start := first_stop(text, self._stops)) is not None:
            self.stopped, self._held = True, ""
            return text[:start]
        certain = len(text) - open_stop_length(text, self._stops)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """What was held back when the reply ends. The bytes of a cut character are no text."""
        held, self._held = self._held, ""
        return held


def first_stop(text: str, stops: Sequence[str]) -> int | None:
    """Where the stop string that is complete first begins. Going by its end makes the answer the
    same however the text was split into tokens."""
    matches = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return min(matches)[1] if matches else None


def open_stop_length(text: str, stops: Sequence[str]) -> int:
    """The length of the longest end of `text` that a stop string begins with."""
    longest = 0
    for stop in stops:
        start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest
