"""Drafts by n-gram match: in the request's prompt and reply, and in its caller's prediction.

A match is a place where the context's last tokens occur in a source. What follows them there is the
draft. An edit breaks a match off, and the token or two after the edit could match anywhere. So
a source keeps an anchor where its last match broke off, and a match near that counts for more.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from worker.slots.slot import Slot
from worker.speculation.drafters.base import Drafter
from worker.speculation.drafters.model import DraftModel
from worker.speculation.proposal import DraftToken

# Only n-grams of these lengths are indexed, so the work for a token is constant.
_NGRAM_LENGTHS = (1, 2, 4, 12)
_LONGEST_MATCH = 32
# A long source is indexed from its end over several steps, so that no step waits long for it.
_TOKENS_PER_STEP = 512
# A match of this strength sets the anchor.
_ANCHORING = 6
# A match is near if it is at most this far after the anchor, in the source and in the context.
_NEAR = 32

# By strength: 0.2 for a match of one token, 0.7 for four. `AcceptanceRates` corrects these.
_CONFIDENCE = [0.0, *(1 / (1 + 3.5 / strength**1.5) for strength in range(1, _LONGEST_MATCH + 1))]


class Match(NamedTuple):
    strength: int  # its length, with any bonus; 0 for no match
    position: int  # in the source, of the token that follows it


_NO_MATCH = Match(0, 0)


class Source:
    """An index of `tokens`, to match a `context` that grows. They may be the same list."""

    def __init__(
        self, tokens: list[int], context: list[int], drafter: str, near_bonus: int = 1
    ) -> None:
        """A match near the anchor counts as `near_bonus` tokens longer."""
        self._tokens = tokens
        self._context = context
        self._drafter = drafter
        self._near_bonus = near_bonus
        self._indexed = range(len(tokens), len(tokens))
        # By an n-gram's hash, the position after its latest use. A collision costs only a draft.
        self._after: dict[int, int] = {}
        # The position in the source, and the length of the context, at which the two last agreed.
        self._anchor: tuple[int, int] | None = None

    def start_at(self, length: int) -> None:
        """Expects the context to go on like this source, after its first `length` tokens."""
        self._anchor = 0, length

    def find(self, proposed: Sequence[int]) -> Match:
        """Returns the best match for the context and then `proposed`. A call with no `proposed`,
        which comes first in each step, also indexes what is new."""
        if not proposed:
            self._update_index()
        suffix = [*self._context[-_LONGEST_MATCH:], *proposed][-_LONGEST_MATCH:]
        near, anywhere = self._find_near(suffix, len(proposed)), self._find_anywhere(suffix)
        match = near if near.strength >= anywhere.strength else anywhere
        if not proposed and match.strength >= _ANCHORING:
            self._anchor = match.position, len(self._context)
        return match

    def continuation(self, match: Match, proposed: Sequence[int]) -> Iterator[DraftToken]:
        tokens = self._tokens
        for step in count():
            position = match.position + step
            if position >= len(tokens):
                if tokens is not self._context:
                    return
                # Past the context's end, the match goes on into its own draft, and so repeats.
                position = match.position + step % (len(tokens) + len(proposed) - match.position)
            token = tokens[position] if position < len(tokens) else proposed[position - len(tokens)]
            strength = min(match.strength + step, _LONGEST_MATCH)
            yield DraftToken(token, _CONFIDENCE[strength], self._drafter)

    def _update_index(self) -> None:
        tokens, context = self._tokens, self._context
        after, first, last = self._after, self._indexed.start, self._indexed.stop
        start = max(first - _TOKENS_PER_STEP, 0)
        for position in range(first - 1, start - 1, -1):
            for key in self._keys_before(position):
                after.setdefault(key, position)
        for position in range(last, len(tokens)):
            for key in self._keys_before(position):
                after[key] = position
        self._indexed = range(start, len(tokens))
        if self._anchor:
            here, there = self._anchor
            while there < len(context) and here < len(tokens) and tokens[here] == context[there]:
                here, there = here + 1, there + 1
            self._anchor = here, there

    def _keys_before(self, position: int) -> list[int]:
        ngram = tuple(self._tokens[max(position - _NGRAM_LENGTHS[-1], 0) : position])
        return [hash(ngram[-length:]) for length in _NGRAM_LENGTHS]

    def _find_near(self, suffix: list[int], proposed_count: int) -> Match:
        best = _NO_MATCH
        if self._anchor is None:
            return best
        here, there = self._anchor
        # A reply may open with words of its own before its prediction begins.
        if len(self._context) - there > _NEAR and here:
            return best
        window = self._tokens[max(here - 1, 0) : here + proposed_count + _NEAR]
        for position, token in enumerate(window, max(here, 1)):
            if token == suffix[-1] and position < len(self._tokens):
                strength = self._length(position, suffix) + self._near_bonus
                if strength > best.strength:
                    best = Match(strength, position)
        return best

    def _find_anywhere(self, suffix: list[int]) -> Match:
        ngram, found = tuple(suffix[-_NGRAM_LENGTHS[-1] :]), 0
        for length in _NGRAM_LENGTHS:
            if not (position := self._after.get(hash(ngram[-length:]))):
                break
            found = position
        return Match(self._length(found, suffix), found) if found else _NO_MATCH

    def _length(self, position: int, suffix: list[int]) -> int:
        """Returns how many tokens before `position` equal the last ones of `suffix`."""
        before = self._tokens[max(position - len(suffix), 0) : position]
        if before == suffix:
            return len(suffix)
        length = 0
        while length < len(before) and before[~length] == suffix[~length]:
            length += 1
        return length


class Lookup(Drafter):
    """Matches in the request's own prompt and reply."""

    name = "lookup"

    def __init__(self) -> None:
        self._sources: dict[Slot, Source] = {}

    def propose(self, slot: Slot, after: Sequence[int]) -> Iterable[DraftToken]:
        if (source := self._sources.get(slot)) is None:
            source = self._sources[slot] = self._source_of(slot)
        match = source.find(after)
        return source.continuation(match, after) if match.strength else ()

    def release(self, slot: Slot) -> None:
        self._sources.pop(slot, None)

    def _source_of(self, slot: Slot) -> Source:
        return Source(slot.tokens, slot.tokens, self.name)


class FallbackLookup(Lookup):
    """Matches only for requests that a draft model cannot serve, as when they outgrow its pool."""

    def __init__(self, model: DraftModel) -> None:
        super().__init__()
        self._model = model

    def propose(self, slot: Slot, after: Sequence[int]) -> Iterable[DraftToken]:
        return super().propose(slot, after) if self._model.has_no_room_for(slot) else ()


class Prediction(Lookup):
    """Matches in what the caller expects much of the reply to be."""

    name = "prediction"

    def propose(self, slot: Slot, after: Sequence[int]) -> Iterable[DraftToken]:
        return super().propose(slot, after) if slot.job.prediction else ()

    def _source_of(self, slot: Slot) -> Source:
        source = Source(slot.job.prediction, slot.tokens, self.name, near_bonus=3)
        source.start_at(len(slot.job.prompt))
        return source
