"""Drafts by copying: from the request's own text, and from the prediction that its caller sent.

A copy starts where its source last ran as the text now ends. An edit breaks a copy off, and a
token or two after it could match anywhere, so a match near the place of the break counts for more.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from worker.slots.slot import Slot
from worker.speculation.proposal import DraftToken

# Runs of these lengths are indexed, so work per token is constant.
_RUN_LENGTHS = (1, 2, 4, 12)
_LONGEST_MATCH = 32
# A long source is indexed from its end over several steps, so that no step waits long for it.
_TOKENS_A_STEP = 512
# A match of this strength marks the text's place in the source.
_ANCHORING = 6
# After a break, the place is looked for this far on, and for this many tokens of the text.
_NEAR = 32
# How many tokens of match it is worth to be near the place.
_NEAR_BONUS: dict[str, int] = {"lookup": 1, "prediction": 3}

# By strength, for calibration to correct: 0.2 for a match of one token, 0.7 for four.
_CONFIDENCE = [0.0, *(1 / (1 + 3.5 / strength**1.5) for strength in range(1, _LONGEST_MATCH + 1))]


class Match(NamedTuple):
    strength: int  # its length, with any bonus; 0 for no match
    position: int  # in the source, of the token that follows it


_NO_MATCH = Match(0, 0)


class Source:
    """A list of tokens to copy from, for a `text` that grows at its end. They may be one list."""

    def __init__(self, tokens: list[int], text: list[int], drafter: str) -> None:
        self._tokens = tokens
        self._text = text
        self._drafter = drafter
        self._indexed = range(len(tokens), len(tokens))
        # A run's hash -> the position after its latest occurrence. A collision costs a guess.
        self._after: dict[int, int] = {}
        # The position here and the length of the text at which the two last ran together.
        self._place: tuple[int, int] | None = None

    def start_at(self, length: int) -> None:
        """Expects the text to go on like this source, after its first `length` tokens."""
        self._place = 0, length

    def find(self, proposed: Sequence[int]) -> Match:
        """The best match for the text and then `proposed`. Each step first asks with none."""
        if not proposed:
            self._catch_up()
        suffix = [*self._text[-_LONGEST_MATCH:], *proposed][-_LONGEST_MATCH:]
        near, anywhere = self._find_near(suffix, len(proposed)), self._find_anywhere(suffix)
        match = near if near.strength >= anywhere.strength else anywhere
        if not proposed and match.strength >= _ANCHORING:
            self._place = match.position, len(self._text)
        return match

    def copy(self, match: Match, proposed: Sequence[int]) -> Iterator[DraftToken]:
        tokens = self._tokens
        for step in count():
            position = match.position + step
            if position >= len(tokens):
                if tokens is not self._text:
                    return
                # A copy that runs off the end goes on with what it has copied, and so repeats.
                position = match.position + step % (len(tokens) + len(proposed) - match.position)
            token = tokens[position] if position < len(tokens) else proposed[position - len(tokens)]
            strength = min(match.strength + step, _LONGEST_MATCH)
            yield DraftToken(token, _CONFIDENCE[strength], self._drafter)

    def _catch_up(self) -> None:
        tokens, text = self._tokens, self._text
        start = max(self._indexed.start - _TOKENS_A_STEP, 0)
        for position in range(self._indexed.start - 1, start - 1, -1):
            for key in self._keys_before(position):
                self._after.setdefault(key, position)
        for position in range(self._indexed.stop, len(tokens)):
            for key in self._keys_before(position):
                self._after[key] = position
        self._indexed = range(start, len(tokens))
        if self._place:
            here, there = self._place
            while there < len(text) and here < len(tokens) and tokens[here] == text[there]:
                here, there = here + 1, there + 1
            self._place = here, there

    def _keys_before(self, position: int) -> list[int]:
        run = tuple(self._tokens[max(position - _RUN_LENGTHS[-1], 0) : position])
        return [hash(run[-length:]) for length in _RUN_LENGTHS]

    def _find_near(self, suffix: list[int], proposed_count: int) -> Match:
        best = _NO_MATCH
        if self._place is None:
            return best
        here, there = self._place
        # A reply may open with words of its own before its prediction begins.
        if len(self._text) - there > _NEAR and here:
            return best
        window = self._tokens[max(here - 1, 0) : here + proposed_count + _NEAR]
        for position, token in enumerate(window, max(here, 1)):
            if token == suffix[-1] and position < len(self._tokens):
                strength = self._length(position, suffix) + _NEAR_BONUS[self._drafter]
                if strength > best.strength:
                    best = Match(strength, position)
        return best

    def _find_anywhere(self, suffix: list[int]) -> Match:
        run, found = tuple(suffix[-_RUN_LENGTHS[-1] :]), 0
        for length in _RUN_LENGTHS:
            if not (position := self._after.get(hash(run[-length:]))):
                break
            found = position
        return Match(self._length(found, suffix), found) if found else _NO_MATCH

    def _length(self, position: int, suffix: list[int]) -> int:
        """How many tokens before `position` equal the last ones of `suffix`."""
        before = self._tokens[max(position - len(suffix), 0) : position]
        if before == suffix:
            return len(suffix)
        length = 0
        while length < len(before) and before[~length] == suffix[~length]:
            length += 1
        return length


class Lookup:
    def __init__(self, *, searches_own_text: bool) -> None:
        self._searches_own_text = searches_own_text
        self._sources: dict[Slot, list[Source]] = {}

    def copies(self, slot: Slot, proposed: Sequence[int]) -> list[Iterator[DraftToken]]:
        """For each of the slot's sources that has a match, what follows `proposed` there. The
        prediction comes first. A copy from the slot's own text has no end."""
        if slot not in self._sources:
            self._sources[slot] = self._sources_of(slot)
        return [
            source.copy(match, proposed)
            for source in self._sources[slot]
            if (match := source.find(proposed)).strength
        ]

    def release(self, slot: Slot) -> None:
        self._sources.pop(slot, None)

    def _sources_of(self, slot: Slot) -> list[Source]:
        sources = []
        if slot.job.prediction:
            sources.append(Source(slot.job.prediction, slot.tokens, "prediction"))
            sources[0].start_at(len(slot.job.prompt))
        if self._searches_own_text:
            sources.append(Source(slot.tokens, slot.tokens, "lookup"))
        return sources
