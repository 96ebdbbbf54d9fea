"""Learns, while serving, how likely the target is to agree with the drafters, and how long
replies are.

Each rate is kept over all requests, and for each request with the overall one as its prior.
"""

import math
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from worker.config import Drafting
from worker.slots.slot import Slot
from worker.speculation.proposal import DraftToken

# Until there is evidence, a draft model is taken to be as good as a usual small one.
PRIOR_RATE = 0.75
# A prior counts as this many observations.
_PRIOR_WEIGHT = 8.0
# An observation's weight shrinks by this much: overall with each newer one, and for a request with
# each of its steps, so that a request that has stopped drafting drifts back to the overall rate.
OVERALL_DECAY = 0.995
_REQUEST_DECAY = 0.97
_HOPE = 0.5  # in standard deviations
CONFIDENCE_EDGES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.995)
# A token that a copy got right with this confidence left nothing for a draft model to add.
_COVERED_CONFIDENCE = 0.9
# Where no recent reply was as long, one is expected to go on for as long as it has, or for this.
_EXPECTED_REPLY = 128
_REMEMBERED_REPLIES = 16


@dataclass(slots=True)
class Tally:
    hits: float = 0.0
    trials: float = 0.0

    def rate(self, prior: float) -> float:
        return (self.hits + _PRIOR_WEIGHT * prior) / (self.trials + _PRIOR_WEIGHT)

    def add(self, hit: bool, decay: float = 1.0) -> None:
        self.hits = self.hits * decay + hit
        self.trials = self.trials * decay + 1

    def scale(self, factor: float) -> None:
        self.hits *= factor
        self.trials *= factor


def _kind(guess: DraftToken) -> Hashable:
    level = bisect(CONFIDENCE_EDGES, guess.confidence)
    return guess.drafter, guess.second_opinion, guess.is_remote, level


_DRAFT_STEP, _COVERED = "draft step", "covered by a copy"
_NOTHING = Tally()


class AcceptanceRates:
    """Every chance here is that of one token, given that the ones before it were accepted."""

    def __init__(self, drafting: Drafting) -> None:
        self._drafting = drafting
        self._overall = defaultdict[Hashable, Tally](Tally)
        # This prior is entered as evidence, so that it fades: a useless draft must reach zero.
        self._overall[_DRAFT_STEP] = Tally(PRIOR_RATE * _PRIOR_WEIGHT, _PRIOR_WEIGHT)
        self._by_request = defaultdict[Slot, dict[Hashable, Tally]](lambda: defaultdict(Tally))
        self._reply_lengths = deque[float](maxlen=_REMEMBERED_REPLIES)

    def of_guess(self, slot: Slot, guess: DraftToken) -> float:
        kind = _kind(guess)
        return self._own(slot, kind).rate(self._overall[kind].rate(guess.confidence))

    def of_draft_step(self, slot: Slot) -> float:
        """On the hopeful side, the more so the less is known of this request. Hope that fails
        costs a draft step, whose confidence is seen before any row is spent on it. Doubt that is
        wrong would never be found out."""
        overall, own = self._overall[_DRAFT_STEP], self._own(slot, _DRAFT_STEP)
        rate = own.rate(overall.hits / overall.trials)
        deviation = math.sqrt(rate * (1 - rate) / (own.trials + _PRIOR_WEIGHT + 1))
        # Where a draft needs several steps before it may be verified, they share one hope.
        return min(rate + _HOPE * deviation / max(self._drafting.shortest, 1), 1.0)

    def share_covered_by_copies(self, slot: Slot) -> float:
        return self._own(slot, _COVERED).rate(self._overall[_COVERED].rate(0.0))

    def tokens_to_come(self, slot: Slot) -> float:
        """Going by the recent replies that were longer than this one is now."""
        done, most = slot.generated, slot.remaining
        unknown = min(max(done, _EXPECTED_REPLY), most)
        rests = [
            min(length - done, most) if length < math.inf else unknown
            for length in self._reply_lengths
            if length > done
        ]
        return (unknown + sum(rests)) / (1 + len(rests))

    def observe(
        self, slot: Slot, guesses: Sequence[DraftToken], verified: int, tokens: Sequence[int]
    ) -> None:
        """Takes a step's proposal, and the tokens that the reply gained. The last of those also
        judges the first guess that was not verified."""
        for tally in self._by_request[slot].values():
            tally.scale(_REQUEST_DECAY)
        # A draft step whose guess the bounds forbid was wasted, however right it was.
        is_too_short = self._drafting.shortest > 1 and not verified and len(guesses) > 1
        is_abandoned = is_too_short and guesses[1].took_draft_step
        for guess, token in zip(guesses, tokens, strict=False):
            hit = guess.token == token
            self._add(slot, _kind(guess), hit)
            if guess.took_draft_step:
                is_allowed = guess.confidence >= self._drafting.least_confidence
                self._add(slot, _DRAFT_STEP, hit and is_allowed and not is_abandoned)
            is_sure = not guess.took_draft_step and guess.confidence >= _COVERED_CONFIDENCE
            self._add(slot, _COVERED, hit and (is_sure or guess.is_remote))
        if not guesses:
            self._add(slot, _COVERED, False)

    def doubt_draft_model(self) -> None:
        """Makes old evidence light enough for a few new observations to outweigh it."""
        for kind, tally in self._overall.items():
            is_its = kind == _DRAFT_STEP or (isinstance(kind, tuple) and kind[0] == "draft_model")
            if is_its and tally.trials > _PRIOR_WEIGHT:
                tally.scale(_PRIOR_WEIGHT / tally.trials)

    def forget(self, slot: Slot) -> None:
        self._by_request.pop(slot, None)
        if slot.finish_reason:  # of one that was cut short, the length is not known
            self._reply_lengths.append(slot.generated if slot.finish_reason == "stop" else math.inf)

    def _own(self, slot: Slot, kind: Hashable) -> Tally:
        return self._by_request[slot].get(kind, _NOTHING)

    def _add(self, slot: Slot, kind: Hashable, hit: bool) -> None:
        self._by_request[slot][kind].add(hit)
        self._overall[kind].add(hit, OVERALL_DECAY)
