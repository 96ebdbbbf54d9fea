"""Drafts from the request's own text: what followed the last time that it ended as it does now."""

from collections.abc import Sequence

from worker.slot import Slot
from worker.speculation.proposal import Guess

# Runs of these lengths are indexed, longest first. Work per token is constant.
_RUN_LENGTHS = (16, 8, 4, 2, 1)
_LONGEST_MATCH = 32
# A long prompt is indexed over several steps, so that no step waits long for it.
_TOKENS_A_CALL = 1024


def _confidence(match: int) -> float:
    """A starting point, for calibration to correct: 0.2 for one token, 0.7 for four."""
    return float(1 / (1 + 3.5 / min(match, _LONGEST_MATCH) ** 1.5))


class SuffixIndex:
    """An index of a list of tokens, which may grow at its end."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._indexed = 1
        # A run's hash -> the position after its latest occurrence. A collision costs a guess.
        self._after: dict[int, int] = {}

    def continuation(self, proposed: Sequence[int], count: int) -> list[Guess]:
        """Up to `count` guesses at what follows the list and then `proposed`."""
        self._catch_up()
        tokens = self._tokens
        suffix = [*tokens[-_LONGEST_MATCH:], *proposed][-_LONGEST_MATCH:]
        start, match = self._find(suffix)
        if not match:
            return []
        # A copy that runs off the end goes on with what it has copied, and so repeats.
        source = [*tokens[start : start + count], *proposed]
        return [
            Guess(source[n % len(source)], _confidence(match + n), "lookup") for n in range(count)
        ]

    def _catch_up(self) -> None:
        tokens, stop = self._tokens, min(len(self._tokens), self._indexed + _TOKENS_A_CALL)
        for position in range(self._indexed, stop):
            for length in _RUN_LENGTHS:
                if length <= position:
                    self._after[hash(tuple(tokens[position - length : position]))] = position
        self._indexed = stop

    def _find(self, suffix: list[int]) -> tuple[int, int]:
        """Where the text went on after the best match, and that match's length."""
        for length in _RUN_LENGTHS:
            if position := self._after.get(hash(tuple(suffix[-length:]))):
                before = self._tokens[max(position - len(suffix), 0) : position]
                pairs = enumerate(zip(reversed(before), reversed(suffix), strict=False))
                return position, next((n for n, (a, b) in pairs if a != b), len(before))
        return 0, 0


class Lookup:
    def __init__(self) -> None:
        self._indexes: dict[Slot, SuffixIndex] = {}

    def continuation(self, slot: Slot, proposed: Sequence[int], count: int) -> list[Guess]:
        if slot not in self._indexes:
            self._indexes[slot] = SuffixIndex(slot.tokens)
        return self._indexes[slot].continuation(proposed, count)

    def release(self, slot: Slot) -> None:
        self._indexes.pop(slot, None)
