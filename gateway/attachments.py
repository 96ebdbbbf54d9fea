"""An image as a caller sent it, and the marker that holds its place in a prompt's text."""

import re
import secrets
from typing import Any

import msgspec

from common.errors import RequestError

# What stands for an image in a raw prompt, and in a prompt that is shown. In a chat it is text.
MEDIA_MARKER = "<__media__>"

Reasons = dict[str, str]  # why images are left out, by their markers

_MARKER = re.compile(r"(\(image [0-9a-f]{24}\))")
_ADDRESS = re.compile(r"\s*(?!data:)[a-z][a-z0-9+.-]{0,20}:", re.IGNORECASE)


class Attachment(msgspec.Struct, frozen=True):
    source: str  # a data URL, or base64
    param: str  # its place in the request
    is_newest: bool = False  # the caller has just added it, and can still take it out
    # Random, so that no text can pose as an image.
    marker: str = msgspec.field(default_factory=lambda: f"(image {secrets.token_hex(12)})")

    @property
    def problem(self) -> str | None:
        """What rules it out before any decoding."""
        if not self.source:
            return "has no image data; send a data URL or base64"
        if _ADDRESS.match(self.source[:100]):
            return "is an address, and this server fetches none; send a data URL or base64"
        return None

    def refusal(self, problem: str, code: str = "invalid_image") -> RequestError:
        # At these first words, Claude Code takes the image out. Otherwise it would join the
        # refused message to the user's next one, and be refused for ever.
        message = f"Could not process image: `{self.param}` {problem}."
        return RequestError(message, param=self.param, code=code)


def with_notes(message: dict[str, Any], reasons: Reasons) -> dict[str, Any]:
    """Replaces each marker that has a reason with a note, on a line of its own."""
    lines = [""]
    for piece in _MARKER.split(message["content"]) if reasons else ():
        if piece in reasons:
            lines[-1] = lines[-1].removesuffix("\n")
            lines += [f"(image left out: {reasons[piece]})", ""]
        else:
            lines[-1] += piece
    return message | {"content": "\n".join(filter(None, lines))} if lines[1:] else message


def with_replacements(text: str, replacements: dict[str, str]) -> str:
    """Replaces markers, in one pass over the text."""
    return _MARKER.sub(lambda match: replacements.get(match[0], match[0]), text)
