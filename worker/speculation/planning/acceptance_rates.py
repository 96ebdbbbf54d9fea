"""Learns, while serving, how often the target accepts each drafter's tokens, and how long replies
are. This is the one place where a drafter's confidence becomes a chance of acceptance.

Each rate is kept over all requests, and for each request with the overall rate as its prior.
"""

import math
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from worker.config import Drafting
from worker.slots.slot import Slot
from worker.speculation.proposal import DraftToken, Proposal

# Until there is evidence, a draft model is taken to be as good as a usual small one.
PRIOR_RATE = 0.75
# A prior counts as this many observations.
_PRIOR_WEIGHT = 8.0
# An observation's weight shrinks by this factor: overall with each newer one, and for a request
# with each step, so that a request that has stopped drafting drifts back to the overall rate.
OVERALL_DECAY = 0.995
_REQUEST_DECAY = 0.97
_OPTIMISM = 0.5  # in standard deviations
_CONFIDENCE_BINS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.995)
# If a match is right with this confidence, a draft model would have added nothing at that token.
_SURE_MATCH = 0.9
# A reply that has outgrown all recent ones is expected to double, or to gain at least this much.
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


# A tally's key is a token's bin, a model's name for all of its tokens, or `_READY`.
_READY = None
_EMPTY = Tally()


def _bin(token: DraftToken) -> Hashable:
    return token.drafter, token.model, token.vote, bisect(_CONFIDENCE_BINS, token.confidence)


class AcceptanceRates:
    """Every chance here is that of one token, given that the tokens before it were accepted."""

    def __init__(self, drafting: Drafting, local_models: set[str]) -> None:
        self._drafting = drafting
        self._local = local_models
        self._overall = defaultdict[Hashable, Tally](Tally)
        self._by_request = defaultdict[Slot, dict[Hashable, Tally]](lambda: defaultdict(Tally))
        self._reply_lengths = deque[float](maxlen=_REMEMBERED_REPLIES)

    def of_token(self, slot: Slot, token: DraftToken) -> float:
        key = _bin(token)
        return self._own(slot, key).rate(self._overall[key].rate(token.confidence))

    def of_model(self, slot: Slot, name: str) -> float:
        """Returns the chance of a token that a model has yet to draft.

        It is optimistic, the more so the less is known of this request. Too high a chance costs one
        draft pass, and is then corrected. One that is too low stops the drafting, and so stays.
        """
        overall, own = self._overall[name], self._own(slot, name)
        if not overall.trials:  # a prior that fades like evidence, so a useless model reaches zero
            overall.hits, overall.trials = PRIOR_RATE * _PRIOR_WEIGHT, _PRIOR_WEIGHT
        rate = own.rate(overall.hits / overall.trials)
        deviation = math.sqrt(rate * (1 - rate) / (own.trials + _PRIOR_WEIGHT + 1))
        # With `--draft-min`, a draft takes several passes, which share the one bonus.
        return min(rate + _OPTIMISM * deviation / max(self._drafting.min_length, 1), 1.0)

    def ready_share(self, slot: Slot) -> float:
        """Returns the share of the reply that n-grams and remote drafters get right."""
        return self._own(slot, _READY).rate(self._overall[_READY].rate(0.0))

    def tokens_to_come(self, slot: Slot) -> float:
        """Estimates the rest of a reply, from the recent ones that were longer than it is now."""
        done, most = slot.generated, slot.remaining
        unknown = min(max(done, _EXPECTED_REPLY), most)
        rests = [
            min(length - done, most) if length < math.inf else unknown
            for length in self._reply_lengths
            if length > done
        ]
        return (unknown + sum(rests)) / (1 + len(rests))

    def observe(self, proposal: Proposal, gained: Sequence[int]) -> None:
        """Compares a proposal with the tokens that the reply gained. The last of those, the
        target's own pick, also tests the first draft token that was not verified."""
        slot, drafted = proposal.slot, proposal.tokens
        for tally in self._by_request[slot].values():
            tally.scale(_REQUEST_DECAY)
        # A model's token counts as a miss, however right, if `--draft-min` or `--draft-p-min`
        # kept it from being verified: the pass that drafted it was wasted.
        is_unused = len(drafted) > 1 and not proposal.draft_length
        is_wasted = is_unused and self._drafting.min_length > 1 and drafted[1].model in self._local
        for each, token in zip(drafted, gained, strict=False):
            hit = each.token == token
            self._add(slot, _bin(each), hit)
            if each.model:
                is_allowed = each.confidence >= self._drafting.min_confidence
                self._add(slot, each.model, hit and is_allowed and not is_wasted)
            is_sure = each.model is not None or each.confidence >= _SURE_MATCH
            self._add(slot, _READY, hit and is_sure and each.model not in self._local)
        if not drafted:
            self._add(slot, _READY, False)

    def fade(self, name: str) -> None:
        """Makes a drafter's record light enough for a few new observations to outweigh it."""
        for key, tally in self._overall.items():
            is_its = key == name or (isinstance(key, tuple) and key[0] == name)
            if is_its and tally.trials > _PRIOR_WEIGHT:
                tally.scale(_PRIOR_WEIGHT / tally.trials)

    def forget(self, slot: Slot) -> None:
        self._by_request.pop(slot, None)
        if slot.finish_reason:  # a reply that hit a limit could have been of any length
            self._reply_lengths.append(slot.generated if slot.finish_reason == "stop" else math.inf)

    def _own(self, slot: Slot, key: Hashable) -> Tally:
        return self._by_request[slot].get(key, _EMPTY)

    def _add(self, slot: Slot, key: Hashable, hit: bool) -> None:
        self._by_request[slot][key].add(hit)
        self._overall[key].add(hit, OVERALL_DECAY)
