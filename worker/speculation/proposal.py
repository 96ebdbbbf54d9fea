"""The draft tokens of one slot in one step, and the batch of all slots' proposals."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from worker.slots.slot import Slot


class DraftToken(NamedTuple):
    """A drafter gives the first three fields. The speculator fills in the others."""

    token: int
    confidence: float  # the drafter's own, from 0 to 1; a match has 1 only if a grammar forces it
    drafter: str  # the name of the drafter that gets the credit
    model: str | None = None  # the model that had a say, if one did: see `Drafter.model_for`
    # What a match said at this position, beside that model. Each case is calibrated apart.
    vote: Literal["none", "agreed", "disagreed"] = "none"


@dataclass(eq=False, slots=True)
class Proposal:
    """A chain of draft tokens, in two parts.

    Models draft the token after the stem. The tail is the n-gram match that continues the stem. It
    costs nothing, and is looked up again whenever the stem grows.
    """

    slot: Slot
    limit: int  # the most tokens that could be verified
    # For each model drafter that may extend it, by name: the chance that its next token is right.
    chances: dict[str, float]
    tokens: list[DraftToken] = field(default_factory=list)
    stem_length: int = 0
    # For each token that may be verified, the chance that it and all before it are accepted.
    # `tokens` may hold one more, which is only compared with the target's own pick, to learn from.
    survival: list[float] = field(default_factory=list)
    draft_length: int = 0  # how many of the tokens the planner has put into the target's pass

    @property
    def can_grow(self) -> bool:
        return self.stem_length < self.limit and self.stem_length <= len(self.survival)

    @property
    def stem(self) -> list[int]:
        return [each.token for each in self.tokens[: self.stem_length]]

    @property
    def stem_survival(self) -> float:
        return self.survival[self.stem_length - 1] if self.stem_length else 1.0

    def drop_tail(self) -> DraftToken | None:
        """Removes the tail, and returns its first token."""
        length = self.stem_length
        first = self.tokens[length] if length < len(self.tokens) else None
        del self.tokens[length:], self.survival[length:]
        return first


class DraftBatch(NamedTuple):
    """What is known of the target's next batch before drafting."""

    proposals: list[Proposal]  # one for each decoding slot
    room: int  # the most draft tokens, over all slots
    prefill_tokens: int
    requests: int  # all that hold KV cells, whether they prefill or decode
