"""What the drafters propose for one slot in one step."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from worker.slots.slot import Slot


class DraftToken(NamedTuple):
    token: int
    confidence: float
    drafter: str
    # Whether the draft model and a copy both had a say. Each case is calibrated apart.
    second_opinion: Literal["none", "agreed", "disagreed"] = "none"
    is_remote: bool = False  # that draft model is on another machine, and cost no step here

    @property
    def took_draft_step(self) -> bool:
        had_a_say = self.drafter == "draft_model" or self.second_opinion != "none"
        return had_a_say and not self.is_remote


def better_of(drafted: DraftToken, copied: DraftToken) -> DraftToken:
    """Weighs two guesses at one position as independent witnesses."""
    if copied.drafter == "grammar":
        return copied
    ours, theirs = drafted.confidence, copied.confidence
    if drafted.token == copied.token:
        # A caller is told how much of its prediction was used, so that gets the credit.
        drafter = copied.drafter if copied.drafter == "prediction" else drafted.drafter
        confidence = 1 - (1 - ours) * (1 - theirs)
        return DraftToken(drafted.token, confidence, drafter, "agreed", drafted.is_remote)
    winner = drafted if ours >= theirs else copied
    # They cannot both be right. A copy is never certain, so this does not divide by zero.
    confidence = max(ours, theirs) * (1 - min(ours, theirs)) / (1 - ours * theirs)
    return DraftToken(winner.token, confidence, winner.drafter, "disagreed", drafted.is_remote)


@dataclass(eq=False, slots=True)
class Proposal:
    """The draft model works after the first `head` guesses. The rest are how a copy would go on
    from there, which costs nothing, and is looked up afresh whenever the head grows."""

    slot: Slot
    limit: int  # more tokens than this could not be verified
    draft_chance: float  # that the draft model's next guess is right, before it is made
    may_use_model: bool
    head: int = 0
    guesses: list[DraftToken] = field(default_factory=list)
    # For each guess that may be verified, the chance that it and all before it are accepted. One
    # more guess may follow, for the target's own pick to judge.
    survival: list[float] = field(default_factory=list)

    @property
    def can_grow(self) -> bool:
        return self.head < self.limit and self.head <= len(self.survival)

    @property
    def is_open(self) -> bool:
        """Whether the worker's own draft model could add to the head."""
        return self.may_use_model and self.can_grow

    @property
    def head_tokens(self) -> list[int]:
        return [guess.token for guess in self.guesses[: self.head]]

    @property
    def head_survival(self) -> float:
        return self.survival[self.head - 1] if self.head else 1.0


class Forecast(NamedTuple):
    """Of a remote drafter's guesses after a proposal's head."""

    chance: float  # that each is right
    first_seconds: float  # until the first is here
    step_seconds: float  # from each to the next


class Batch(NamedTuple):
    """The pass that a step is about to fill."""

    proposals: list[Proposal]  # one for each decoding slot
    contexts: list[int]  # the cells of each
    room: int  # the most rows for drafts
    prefill_tokens: int
    requests: int  # that hold cells, those that read their prompts included
