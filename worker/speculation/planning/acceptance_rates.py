"""Learns, while serving, how often the target accepts each drafter's tokens, and how long replies
are. This is the one place where a drafter's confidence becomes a chance of acceptance.

Each rate is kept over all requests, and for each request with the overall rate as its prior. For
a model, a request's own rate counts only as far as such rates have proved to predict anything.
"""

import math
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from worker.config import Drafting
from worker.costs.average import MovingAverage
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
# Where confidences tell right tokens from wrong, a token is worth more than its mean chance says,
# since only the likely ones get verified. This share of their variance counts as doubt.
_SPREAD_SHARE = 0.15
# Requests are taken to differ until this much squared difference has been seen, and such evidence
# fades by this factor with each token.
_TRUST_PRIOR, _TRUST_DECAY = 0.2, 0.998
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


class _Trust:
    """The share of a request's difference from the overall rate that its next token bears out: the
    slope of a regression. Where requests are alike the difference is luck, and a planner that
    followed it would draft too much after each hit and too little after each miss."""

    __slots__ = ("_products", "_squares", "share")

    def __init__(self) -> None:
        self._products = self._squares = 0.0
        self.share = 1.0

    def add(self, predicted: float, found: float) -> None:
        self._products = self._products * _TRUST_DECAY + predicted * found
        self._squares = self._squares * _TRUST_DECAY + predicted * predicted
        slope = (self._products + _TRUST_PRIOR) / (self._squares + _TRUST_PRIOR)
        self.share = min(max(slope, 0.0), 1.0)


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
        # By model: for its rate over all tokens, and for its rates by bin.
        self._model_trust = defaultdict[str, _Trust](_Trust)
        self._bin_trust = defaultdict[str, _Trust](_Trust)
        self._spread = defaultdict[str, MovingAverage](lambda: MovingAverage(1 - OVERALL_DECAY))
        self._observed: set[str] = set()
        self._reply_lengths = deque[float](maxlen=_REMEMBERED_REPLIES)

    def of_token(self, slot: Slot, token: DraftToken) -> float:
        key = _bin(token)
        usual = self._overall[key].rate(token.confidence)
        own = self._own(slot, key).rate(usual)
        return usual + self._bin_trust[token.model].share * (own - usual) if token.model else own

    def of_model(self, slot: Slot, name: str) -> float:
        """Returns the chance of a token that a model has yet to draft.

        It is optimistic, the more so the less is known of this request. Too high a chance costs one
        draft pass, and is then corrected. One that is too low stops the drafting, and so stays.
        """
        overall, own = self._overall[name], self._own(slot, name)
        if not overall.trials:  # a prior that fades like evidence, so a useless model reaches zero
            overall.hits, overall.trials = PRIOR_RATE * _PRIOR_WEIGHT, _PRIOR_WEIGHT
        usual, trust = overall.hits / overall.trials, self._model_trust[name].share
        rate = usual + trust * (own.rate(usual) - usual)
        doubt = max(trust**2 / (own.trials + _PRIOR_WEIGHT + 1), 1 / (overall.trials + 1))
        deviation = math.sqrt(
            max(rate * (1 - rate) * doubt, _SPREAD_SHARE * self._spread[name].value)
        )
        # With `--draft-min`, a draft takes several passes, which share the one bonus.
        return min(rate + _OPTIMISM * deviation / max(self._drafting.min_length, 1), 1.0)

    def is_untried(self, name: str) -> bool:
        """Returns whether no token of a model has been compared with the target's."""
        return name not in self._observed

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
            self._add(slot, _bin(each), hit, self._bin_trust[each.model] if each.model else None)
            if each.model:
                self._observed.add(each.model)
                self._learn_spread(each, each.model)
                is_allowed = each.confidence >= self._drafting.min_confidence
                is_useful = hit and is_allowed and not is_wasted
                self._add(slot, each.model, is_useful, self._model_trust[each.model])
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

    def _learn_spread(self, token: DraftToken, model: str) -> None:
        usual = self._overall[model].rate(PRIOR_RATE)
        self._spread[model].add((self._overall[_bin(token)].rate(usual) - usual) ** 2)

    def _own(self, slot: Slot, key: Hashable) -> Tally:
        return self._by_request[slot].get(key, _EMPTY)

    def _add(self, slot: Slot, key: Hashable, hit: bool, trust: _Trust | None = None) -> None:
        own, overall = self._by_request[slot][key], self._overall[key]
        if trust and overall.trials > _PRIOR_WEIGHT:
            usual = overall.hits / overall.trials
            trust.add(own.rate(usual) - usual, hit - usual)
        own.add(hit)
        overall.add(hit, OVERALL_DECAY)
