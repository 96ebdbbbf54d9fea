"""Finds strings in a text that arrives in pieces, the same however it was split."""

from collections.abc import Sequence


def first_stop(text: str, stops: Sequence[str]) -> tuple[int, str] | None:
    """Where the stop string that is complete first begins, and which it is."""
    matches = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return min(matches)[1:] if matches else None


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
