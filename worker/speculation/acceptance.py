"""Learns, while serving, how likely the target is to agree with a drafter."""

import math
from bisect import bisect
from dataclasses import dataclass

from worker.slot import Slot

# Until there is evidence, a drafter is taken to be as good as a usual small model.
_FIRST_GUESS = 0.75
# A prior counts as this many observations.
_PRIOR_WEIGHT = 5.0
# An observation's weight shrinks by this much: overall with each newer one, and for a request with
# each of its steps, so that a request that has stopped drafting drifts back to the overall rate.
_OVERALL_DECAY = 0.99
_REQUEST_DECAY = 0.95
_HOPE = 0.5  # in standard deviations
_CONFIDENCE_EDGES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.995)


@dataclass
class _Tally:
    hits: float = 0.0
    trials: float = 0.0

    def rate(self, prior: float) -> float:
        return (self.hits + _PRIOR_WEIGHT * prior) / (self.trials + _PRIOR_WEIGHT)

    def add(self, hit: bool) -> None:
        self.hits += hit
        self.trials += 1

    def scale(self, factor: float) -> None:
        self.hits *= factor
        self.trials *= factor


class Acceptance:
    """Every chance here is that of one token, given that the ones before it were accepted."""

    def __init__(self) -> None:
        self._overall = _Tally(_FIRST_GUESS * _PRIOR_WEIGHT, _PRIOR_WEIGHT)
        self._by_confidence = [_Tally() for _ in range(len(_CONFIDENCE_EDGES) + 1)]
        self._by_request: dict[Slot, _Tally] = {}

    def of_drafted(self, confidence: float) -> float:
        return self._by_confidence[bisect(_CONFIDENCE_EDGES, confidence)].rate(confidence)

    def of_undrafted(self, slot: Slot) -> float:
        """On the hopeful side, the more so the less is known of this request. Hope that fails
        costs a draft step, whose confidence is seen before any row is spent on it. Doubt that is
        wrong would never be found out."""
        request = self._by_request.get(slot, _Tally())
        rate = request.rate(self._overall.hits / self._overall.trials)
        deviation = math.sqrt(rate * (1 - rate) / (request.trials + _PRIOR_WEIGHT + 1))
        return min(rate + _HOPE * deviation, 1.0)

    def observe(self, slot: Slot, outcomes: list[tuple[float, bool]]) -> None:
        """Takes a step's (confidence, was right) pairs for a slot, which may be none."""
        request = self._by_request.setdefault(slot, _Tally())
        request.scale(_REQUEST_DECAY)
        for confidence, hit in outcomes:
            request.add(hit)
            for tally in (
                self._overall,
                self._by_confidence[bisect(_CONFIDENCE_EDGES, confidence)],
            ):
                tally.scale(_OVERALL_DECAY)
                tally.add(hit)

    def doubt(self) -> None:
        """Makes old evidence light enough for a few new observations to outweigh it."""
        for tally in (self._overall, *self._by_confidence):
            if tally.trials > _PRIOR_WEIGHT:
                tally.scale(_PRIOR_WEIGHT / tally.trials)

    def forget(self, slot: Slot) -> None:
        self._by_request.pop(slot, None)
