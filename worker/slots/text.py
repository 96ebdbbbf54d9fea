"""Turns a reply's token pieces into text that is safe to send: whole characters, and nothing that
may yet turn out to be the start of a stop string."""

import codecs
from collections.abc import Sequence

from common.protocol.stop_strings import first_stop, open_stop_length


class ReplyText:
    def __init__(self, stops: Sequence[str], least_indent: int = 0) -> None:
        """The text ends before a later line that is indented by less than `least_indent`."""
        self._stops = stops
        self._least_indent = least_indent
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._indent: int | None = None  # of the last line, while it is blank
        self.stop: str | None = None
        self.is_outdented = False
        self.has_line_break = False

    def add(self, piece: bytes) -> str:
        """Returns the text that is now certain. Sets `stop` or `is_outdented` where it ends."""
        new = self._decoder.decode(piece)
        self.has_line_break |= "\n" in new
        text = self._held + (self._while_indented(new) if self._least_indent else new)
        if found := first_stop(text, self._stops):
            (start, self.stop), self._held = found, ""
            return text[:start]
        certain = len(text) - open_stop_length(text, self._stops)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """What was held back when the reply ends. The bytes of a cut character are no text."""
        held, self._held = self._held, ""
        return held

    def _while_indented(self, text: str) -> str:
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                self.is_outdented = True
                return text[:at]
            else:
                self._indent = 0 if character == "\n" else None
        return text
