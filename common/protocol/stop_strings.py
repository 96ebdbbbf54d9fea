"""Finds stop strings in a text that arrives in pieces, with the same result however it is split."""

from collections.abc import Sequence


def first_stop(text: str, stops: Sequence[str]) -> tuple[int, str] | None:
    """Returns the start and the text of the stop string that ends first, if there is one."""
    matches = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return min(matches)[1:] if matches else None


def open_stop_length(text: str, stops: Sequence[str]) -> int:
    """The length of the longest suffix of `text` that a stop string begins with."""
    longest = 0
    for stop in stops:
        start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest
