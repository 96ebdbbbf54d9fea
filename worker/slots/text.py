"""Turns a reply's token pieces into text that is safe to send: whole characters, and nothing that
may yet turn out to be the start of a stop string."""

import codecs
from collections.abc import Sequence

from common.protocol.sections import Section
from common.protocol.stop_strings import first_stop, open_stop_length
from worker.slots.sections import Place, scan


class ReplyText:
    def __init__(
        self, stops: Sequence[str], least_indent: int = 0, sections: Sequence[Section] = ()
    ) -> None:
        """The text ends before a later line that is indented by less than `least_indent`.
        With `sections`, stop strings count only within content."""
        self._stops = stops
        self._sections = sections if stops else ()
        self._place = Place()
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
        if self._least_indent:
            new = self._while_indented(new)
        return self._add_by_section(new) if self._sections else self._add_content(new)

    def end(self) -> None:
        """Decides that no marker is still to be completed, which may reveal a stop string."""
        if self._place.undecided and not self.stop:
            certain = self._add_by_section("", has_ended=True)
            self._held = certain + self._held

    def flush(self) -> str:
        """What was held back when the reply ends. The bytes of a cut character are no text."""
        self.end()
        held, self._held = self._held, ""
        return held

    def _add_by_section(self, new: str, *, has_ended: bool = False) -> str:
        runs, self._place = scan(self._sections, self._place, new, has_ended=has_ended)
        certain = ""
        for text, is_content in runs:
            if is_content:
                certain += self._add_content(text)
            else:
                certain, self._held = certain + self._held + text, ""
            if self.stop:
                break
        return certain

    def _add_content(self, new: str) -> str:
        text = self._held + new
        if found := first_stop(text, self._stops):
            (start, self.stop), self._held = found, ""
            return text[:start]
        certain = len(text) - open_stop_length(text, self._stops)
        self._held = text[certain:]
        return text[:certain]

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
