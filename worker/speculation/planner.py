"""Decides how far to draft, and which drafted tokens to verify.

`CostPlanner` aims at the most tokens per second over the whole batch. It prices time at the rate
that it has lately reached, so a plan's worth is its expected tokens less what the same seconds
would have given otherwise. A plan of no drafts is always among those compared.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Protocol

import numpy as np

from worker.costs import CostCurve
from worker.slot import Slot
from worker.speculation.acceptance import Acceptance
from worker.speculation.drafter import Drafter, Proposal

# How many draft steps ahead to look. One is too few: a row may pay only with those after it.
_LOOKAHEAD = 8
# A reply is expected to go on for as long as it has, and for at least this many tokens.
_EXPECTED_REPLY = 128
_SPEEDUP_DECAY = 0.9
# While drafting does not pay, this share of the time goes to finding out whether it does again,
# in bursts of this many steps.
_PROBE_SHARE = 0.01
_PROBE_STEPS = 8


class Planner(Protocol):
    """`proposals` has one entry for each decoding slot; `room` is the most rows for drafts."""

    def to_extend(self, proposals: Sequence[Proposal], room: int) -> list[Proposal]:
        """The open proposals that should get another token. None ends the step's drafting."""

    def to_verify(self, proposals: Sequence[Proposal], room: int) -> list[int]:
        """How many tokens of each proposal go into the target pass."""

    def observe(self, slot: Slot, outcomes: list[tuple[float, bool]]) -> None:
        """Takes the confidence of each token whose fate is known, and whether it was right."""

    def forget(self, slot: Slot) -> None: ...


class FixedPlanner:
    """Drafts and verifies all that a proposal's limit and the room allow."""

    def to_extend(self, proposals: Sequence[Proposal], room: int) -> list[Proposal]:
        left = room - sum(proposal.verifiable for proposal in proposals)
        return [proposal for proposal in proposals if proposal.is_open][:left]

    def to_verify(self, proposals: Sequence[Proposal], room: int) -> list[int]:
        return [proposal.verifiable for proposal in proposals]

    def observe(self, slot: Slot, outcomes: list[tuple[float, bool]]) -> None:
        pass

    def forget(self, slot: Slot) -> None:
        pass


class _Plan(NamedTuple):
    counts: list[int]  # drafted rows, by proposal
    tokens: float  # expected
    seconds: float


class CostPlanner:
    def __init__(self, costs: CostCurve, drafter: Drafter) -> None:
        self._costs = costs
        self._drafter = drafter
        self._acceptance = Acceptance()
        # By number of streams: recent tokens, and what plain decoding gives in the same time.
        self._recent: dict[int, tuple[float, float]] = {}
        self._drafting_seconds = 0.0
        self._probe_credit = 0.0
        self._probe_steps = 0
        self._probed: Slot | None = None

    def to_extend(self, proposals: Sequence[Proposal], room: int) -> list[Proposal]:
        chosen = self._worth_extending(proposals, room)
        if not chosen and not self._drafting_seconds:
            chosen = self._probe(proposals)
        self._drafting_seconds += self._drafter.step_seconds(len(chosen))
        return chosen

    def to_verify(self, proposals: Sequence[Proposal], room: int) -> list[int]:
        streams = len(proposals)
        survivals = [self._survival(proposal) for proposal in proposals]
        plan = self._best_plan(survivals, room, self._tokens_per_second(proposals, room))
        plain_tokens = (
            streams * (plan.seconds + self._drafting_seconds) / self._costs.seconds(streams)
        )
        tokens_so_far, plain_so_far = self._recent.get(streams, (0.0, 0.0))
        self._recent[streams] = (
            _SPEEDUP_DECAY * tokens_so_far + plan.tokens,
            _SPEEDUP_DECAY * plain_so_far + plain_tokens,
        )
        self._drafting_seconds = 0.0
        return plan.counts

    def observe(self, slot: Slot, outcomes: list[tuple[float, bool]]) -> None:
        self._acceptance.observe(slot, outcomes)

    def forget(self, slot: Slot) -> None:
        self._acceptance.forget(slot)

    def _tokens_per_second(self, proposals: Sequence[Proposal], room: int) -> float:
        """The price of time: the recent rate, but no more than these proposals could reach."""
        streams = len(proposals)
        tokens, plain_tokens = self._recent.get(streams, (1.0, 1.0))
        recent = max(tokens / plain_tokens, 1.0) * streams / self._costs.seconds(streams)
        rows = streams + np.arange(1 + min(room, sum(proposal.limit for proposal in proposals)))
        return min(recent, float((rows / self._costs.by_rows[rows]).max()))

    def _survival(self, proposal: Proposal) -> list[float]:
        """For each token, the chance that it and all before it are accepted."""
        chances = map(self._acceptance.of_drafted, proposal.confidences[: proposal.limit])
        return list(accumulate(chances, mul))

    def _best_plan(self, survivals: list[list[float]], room: int, rate: float) -> _Plan:
        """Ranks the tokens of all slots together and tries every count, since the curve has steps.
        Survival only falls along a proposal, so the best tokens always form prefixes."""
        streams = len(survivals)
        chances = np.array([chance for survival in survivals for chance in survival])
        owners = np.repeat(np.arange(streams), [len(survival) for survival in survivals])
        ranking = np.argsort(-chances, kind="stable")[:room]
        tokens = streams + np.concatenate([[0.0], np.cumsum(chances[ranking])])
        seconds = self._costs.by_rows[streams : streams + len(tokens)]
        best = int(np.argmax(tokens - rate * seconds))
        counts = np.bincount(owners[ranking[:best]], minlength=streams)
        return _Plan(counts.tolist(), float(tokens[best]), float(seconds[best]))

    def _worth_extending(self, proposals: Sequence[Proposal], room: int) -> list[Proposal]:
        """Imagines more draft steps at each request's usual acceptance. Returns the proposals that
        grow in the best plan found, if that beats verifying what there is."""
        rate = self._tokens_per_second(proposals, room)
        survivals = [self._survival(proposal) for proposal in proposals]
        chances = [self._acceptance.of_undrafted(proposal.slot) for proposal in proposals]
        now = self._best_plan(survivals, room, rate)
        best_gain, growing = 0.0, {}
        for depth in range(1, _LOOKAHEAD + 1):
            for proposal, survival, chance in zip(proposals, survivals, chances, strict=True):
                if len(survival) < proposal.limit:
                    survival.append(chance * (survival[-1] if survival else 1.0))
            plan = self._best_plan(survivals, room, rate)
            grown = {
                proposal: 1 + sum(survival[:count])
                for proposal, survival, count in zip(proposals, survivals, plan.counts, strict=True)
                if count > len(proposal.tokens)
            }
            seconds = plan.seconds - now.seconds + depth * self._drafter.step_seconds(len(grown))
            gain = plan.tokens - now.tokens - rate * seconds
            if grown and gain > best_gain:
                best_gain, growing = gain, grown
        return [
            proposal
            for proposal, tokens_a_step in growing.items()
            if self._repays_catch_up(proposal.slot, best_gain / rate / len(growing) / tokens_a_step)
        ]

    def _repays_catch_up(self, slot: Slot, saving_per_token: float) -> bool:
        to_come = min(slot.remaining, max(slot.generated, _EXPECTED_REPLY))
        return self._drafter.catch_up_seconds(slot) < saving_per_token * to_come

    def _probe(self, proposals: Sequence[Proposal]) -> list[Proposal]:
        """Drafts one token a step for one slot, once a burst has been saved up for. The target's
        own pick shows whether it was right, so a probe needs no row in the target pass."""
        self._probe_credit += _PROBE_SHARE * self._costs.seconds(len(proposals))
        candidates = {proposal.slot: proposal for proposal in proposals if proposal.is_open}
        if not candidates:
            return []
        if self._probed not in candidates or not self._probe_steps:
            slot = min(candidates, key=self._drafter.catch_up_seconds)
            cost = self._drafter.catch_up_seconds(slot) + _PROBE_STEPS * self._drafter.step_seconds(
                1
            )
            if cost > self._probe_credit:
                return []
            self._probe_credit -= cost
            self._probed, self._probe_steps = slot, _PROBE_STEPS
            self._acceptance.doubt()
        assert self._probed is not None
        # The steps of catching up are paid for apart from the burst.
        if not self._drafter.catch_up_seconds(self._probed):
            self._probe_steps -= 1
        return [candidates[self._probed]]
