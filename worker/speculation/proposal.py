"""What the drafters propose for one slot in one step."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from worker.slot import Slot

DrafterName = Literal["draft_model", "lookup"]


class Guess(NamedTuple):
    token: int
    confidence: float
    drafter: DrafterName
    # What the other drafter said, if both had a say. Each case is calibrated apart.
    second_opinion: Literal["none", "agreed", "disagreed"] = "none"

    @property
    def took_draft_step(self) -> bool:
        return self.drafter == "draft_model" or self.second_opinion != "none"


def better_of(drafted: Guess, looked_up: Guess) -> Guess:
    """Weighs two guesses at one position as independent witnesses."""
    ours, theirs = drafted.confidence, looked_up.confidence
    if drafted.token == looked_up.token:
        return drafted._replace(confidence=1 - (1 - ours) * (1 - theirs), second_opinion="agreed")
    winner = drafted if ours >= theirs else looked_up
    # They cannot both be right. Lookup is never certain, so this does not divide by zero.
    confidence = max(ours, theirs) * (1 - min(ours, theirs)) / (1 - ours * theirs)
    return winner._replace(confidence=confidence, second_opinion="disagreed")


@dataclass(eq=False)
class Proposal:
    """The draft model works at the end of `head`. `tail` is how lookup would go on from there,
    which costs nothing, and is looked up afresh whenever the head grows."""

    slot: Slot
    limit: int  # more tokens than this could not be verified
    head: list[Guess] = field(default_factory=list)
    tail: list[Guess] = field(default_factory=list)
    may_use_model: bool = True

    @property
    def guesses(self) -> list[Guess]:
        return self.head + self.tail

    @property
    def verifiable(self) -> list[Guess]:
        """An end token is left out: the row before it tells whether the reply ends there."""
        guesses, ends = self.guesses[: self.limit], self.slot.lexicon.end_tokens
        return guesses[: next((n for n, g in enumerate(guesses) if g.token in ends), self.limit)]

    @property
    def is_open(self) -> bool:
        """Whether the draft model could add to the head."""
        has_ended = bool(self.head) and self.head[-1].token in self.slot.lexicon.end_tokens
        return self.may_use_model and len(self.head) < self.limit and not has_ended
