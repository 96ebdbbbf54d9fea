"""Decides how far to draft, and which drafted tokens to verify.

`CostPlanner` aims at the most tokens per second over the whole batch. It prices time at the rate
that it has lately reached, so a plan's worth is its expected tokens less what the same seconds
would have given otherwise. A plan of no drafts is always among those compared.
"""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import mul
from typing import NamedTuple, Protocol

import numpy as np

from worker.costs import CostCurve
from worker.slot import Slot
from worker.speculation.acceptance import Acceptance
from worker.speculation.draft_model import DraftModel
from worker.speculation.probe import Probe
from worker.speculation.proposal import Guess, Proposal

# How many draft steps ahead to look. One is too few: a row may pay only with those after it.
_LOOKAHEAD = 8
# A reply is expected to go on for as long as it has, and for at least this many tokens.
_EXPECTED_REPLY = 128
_SPEEDUP_DECAY = 0.9
# Below this chance, a looked-up guess is no reason to spare even a poor draft model a probe.
_LEAST_TRUSTED = 0.5


class Planner(Protocol):
    """`proposals` has one entry for each decoding slot; `room` is the most rows for drafts."""

    def needs_no_draft_step(self, proposal: Proposal) -> int:
        """How many guesses at the start of the tail the draft model should just pass over."""

    def to_extend(self, proposals: Sequence[Proposal], room: int) -> list[Proposal]:
        """The open proposals that should get a draft step. None ends the step's drafting."""

    def to_verify(self, proposals: Sequence[Proposal], room: int) -> list[int]:
        """How many guesses of each proposal go into the target pass."""

    def observe(self, slot: Slot, guesses: Sequence[Guess], tokens: Sequence[int]) -> None:
        """Takes what was proposed for a slot, and what its reply then gained."""

    def forget(self, slot: Slot) -> None: ...


class FixedPlanner:
    """Drafts and verifies all that a proposal's limit and the room allow."""

    def needs_no_draft_step(self, proposal: Proposal) -> int:
        return 0

    def to_extend(self, proposals: Sequence[Proposal], room: int) -> list[Proposal]:
        left = room - sum(len(proposal.head) for proposal in proposals)
        return [proposal for proposal in proposals if proposal.is_open][:left]

    def to_verify(self, proposals: Sequence[Proposal], room: int) -> list[int]:
        counts = []
        for proposal in proposals:
            counts.append(min(len(proposal.verifiable), room))
            room -= counts[-1]
        return counts

    def observe(self, slot: Slot, guesses: Sequence[Guess], tokens: Sequence[int]) -> None:
        pass

    def forget(self, slot: Slot) -> None:
        pass


class _Plan(NamedTuple):
    counts: list[int]  # drafted rows, by proposal
    tokens: float  # expected
    seconds: float


class CostPlanner:
    def __init__(self, costs: CostCurve, model: DraftModel | None) -> None:
        self._costs = costs
        self._model = model
        self._acceptance = Acceptance()
        self._probe = model and Probe(model, self._acceptance)
        # By number of streams: recent tokens, and what plain decoding gives in the same time.
        self._recent: dict[int, tuple[float, float]] = {}
        self._drafting_seconds = 0.0

    def needs_no_draft_step(self, proposal: Proposal) -> int:
        """Those that are as likely to be right as the draft model would be."""
        slot, acceptance = proposal.slot, self._acceptance
        bar = max(acceptance.of_draft_step(slot), _LEAST_TRUSTED)
        trusted = takewhile(lambda guess: acceptance.of_guess(slot, guess) >= bar, proposal.tail)
        return len(list(trusted))

    def to_extend(self, proposals: Sequence[Proposal], room: int) -> list[Proposal]:
        if not (self._model and self._probe):
            return []
        chosen = self._worth_extending(self._model, proposals, room)
        if not chosen and not self._drafting_seconds:
            chosen = self._probe.to_extend(proposals, self._costs.seconds(len(proposals)))
        self._drafting_seconds += self._model.step_seconds(len(chosen))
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

    def observe(self, slot: Slot, guesses: Sequence[Guess], tokens: Sequence[int]) -> None:
        self._acceptance.observe(slot, guesses, tokens)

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
        chances = (self._acceptance.of_guess(proposal.slot, guess) for guess in proposal.verifiable)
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

    def _worth_extending(
        self, model: DraftModel, proposals: Sequence[Proposal], room: int
    ) -> list[Proposal]:
        """Imagines more draft steps at each request's usual acceptance. Returns the proposals that
        gain from them in the best plan found, if that beats verifying what there is."""
        chances = {p: self._acceptance.of_draft_step(p.slot) for p in proposals if p.is_open}
        if not chances:
            return []
        rate = self._tokens_per_second(proposals, room)
        survivals = {proposal: self._survival(proposal) for proposal in proposals}
        now = self._best_plan(list(survivals.values()), room, rate)
        best_gain, growing = 0.0, {}
        first_gain: dict[Proposal, int] = {}  # the first position at which a step would help
        for depth in range(1, _LOOKAHEAD + 1):
            for proposal, chance in chances.items():
                if _imagine_step(proposal, survivals[proposal], chance, depth):
                    first_gain.setdefault(proposal, len(proposal.head) + depth)
            plan = self._best_plan(list(survivals.values()), room, rate)
            grown = {
                proposal: 1 + sum(survivals[proposal][:count])
                for proposal, count in zip(proposals, plan.counts, strict=True)
                if count >= first_gain.get(proposal, count + 1)
            }
            seconds = plan.seconds - now.seconds + depth * model.step_seconds(len(grown))
            gain = plan.tokens - now.tokens - rate * seconds
            if grown and gain > best_gain:
                best_gain, growing = gain, grown
        return [
            proposal
            for proposal, tokens_a_step in growing.items()
            if self._repays_reading(
                model, proposal.slot, best_gain / rate / len(growing) / tokens_a_step
            )
        ]

    def _repays_reading(self, model: DraftModel, slot: Slot, saving_per_token: float) -> bool:
        """The draft model saves time only on tokens that lookup does not cover, and to get at
        those it must read all the others too."""
        catch_up = model.catch_up_seconds(slot)
        if not catch_up:
            return True
        to_come = min(slot.remaining, max(slot.generated, _EXPECTED_REPLY))
        covered = round(to_come * self._acceptance.share_covered_by_lookup(slot))
        return catch_up + model.step_seconds(covered) < saving_per_token * (to_come - covered)


def _imagine_step(proposal: Proposal, survival: list[float], chance: float, depth: int) -> bool:
    """Enters the hope of one more draft step into `survival`, if it beats what lookup has there."""
    start = len(proposal.head)
    position = start + depth - 1
    if position >= proposal.limit or position > len(survival):
        return False
    hope = (survival[start - 1] if start else 1.0) * chance**depth
    if position < len(survival) and hope <= survival[position]:
        return False
    survival[position : position + 1] = [hope]
    return True
