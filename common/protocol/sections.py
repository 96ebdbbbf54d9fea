"""Tells a worker which parts of a reply are reasoning and content, as data free of any format."""

from typing import Literal

import msgspec


class Section(msgspec.Struct, frozen=True, omit_defaults=True):
    """One state of a reply's text. A job lists its sections, and its reply begins in the first."""

    kind: Literal["reasoning", "content", "other"]
    exits: dict[str, int] = {}  # each marker that ends it, and the index of the next section
    # If set, this is a gap: only space may stand before its exits, and other text leads here.
    otherwise: int | None = None
    trims: bool = False  # the space that it ends with is not content


class ReasoningBudget(msgspec.Struct, frozen=True):
    tokens: int  # for all of a reply's reasoning
    # The tokens to force once those are spent. Should the model reason again, it gets the next of
    # these at once, and the last is repeated.
    endings: list[list[int]]
