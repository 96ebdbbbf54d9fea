"""DRY ("don't repeat yourself") penalizes each token that would extend a repetition.

If the text's last n tokens also occur earlier, then the token that followed them there loses
`multiplier * base ** (n - allowed_length)`. No repetition is counted across a sequence breaker.
"""

import math
from collections.abc import Sequence

import numpy as np

from common.protocol.messages import Sampling
from worker.backend.protocol import Logits

# This rules a token out, unless a grammar allows no other. Its square is still a finite float32.
_LARGEST_PENALTY = 1e15


class Dry:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        breakers = sorted(sampling.dry_breakers, key=lambda each: -len(each.tail))
        # The longest first, and with their tails backwards, as the text is scanned.
        self._breakers = [(frozenset(each.heads), each.tail[::-1]) for each in breakers]
        self._heads = frozenset[int]().union(*(heads for heads, _ in self._breakers))
        self._exempt = frozenset[int]().union(*(h for h, tail in self._breakers if not tail))
        self._longest_tail = len(breakers[0].tail) if breakers else 0

    def apply(self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]) -> None:
        """Lowers the logits, in place, of the token after `tokens` and the draft `proposed`."""
        window, allowed = self._sampling.dry_penalty_last_n, self._sampling.dry_allowed_length
        backwards = [*tokens[-window:], *proposed][: -window - 1 : -1]
        repeats = dict.fromkeys(backwards[:-1] if allowed == 0 else (), 0) | _repeats(backwards)
        if (longest := max(repeats.values(), default=-1)) < allowed:
            return
        limit = self._unbroken_length(backwards, longest)
        for token, length in repeats.items():
            excess = min(length, limit) - allowed
            # A draft model may lack the last ids of the target's vocabulary.
            if excess >= 0 and token not in self._exempt and token < len(logits):
                logits[token] -= np.float32(self._penalty(excess))

    def _unbroken_length(self, backwards: list[int], most: int) -> int:
        """Returns how many tokens follow the last breaker, or `most` if there are more."""
        for at, token in enumerate(backwards[: most + self._longest_tail]):
            for heads, tail in self._breakers if token in self._heads else ():
                start = at - len(tail)
                if token in heads and start >= 0 and backwards[start:at] == tail:
                    return start
        return most

    def _penalty(self, excess: int) -> float:
        exponent = math.log(self._sampling.dry_multiplier)
        exponent += excess * math.log(self._sampling.dry_base)
        return math.exp(min(exponent, math.log(_LARGEST_PENALTY)))


def _repeats(backwards: list[int]) -> dict[int, int]:
    """Maps each token to the length of the longest suffix of the text that it has followed.

    This is the Z algorithm on the reversed text, so it takes linear time. It visits only the places
    of the last token, since no other can end a repetition."""
    size, longest, lengths = len(backwards), dict[int, int](), dict[int, int]()
    start = end = at = 0  # `start` to `end` is the match that reaches furthest
    for _ in range(backwards.count(backwards[0]) - 1):
        at = backwards.index(backwards[0], at + 1)
        length = min(lengths[at - start], end - at) if at < end else 1
        while at + length < size and backwards[length] == backwards[at + length]:
            length += 1
        if at + length > end:
            start, end = at, at + length
        lengths[at], follower = length, backwards[at - 1]
        longest[follower] = max(length, longest.get(follower, 0))
    return longest
