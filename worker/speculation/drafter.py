"""What a drafter is, and what it proposes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from worker.slot import Slot


@dataclass(eq=False)
class Proposal:
    """One slot's drafted tokens in one step."""

    slot: Slot
    limit: int  # more tokens than this could not be verified
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    def add(self, token: int, confidence: float) -> None:
        if token in self.slot.lexicon.end_tokens:
            # The row before it tells whether the reply ends here, and nothing follows it.
            self.limit = len(self.tokens)
        self.tokens.append(token)
        self.confidences.append(confidence)

    @property
    def verifiable(self) -> int:
        return min(len(self.tokens), self.limit)

    @property
    def is_open(self) -> bool:
        return len(self.tokens) < self.limit


class Drafter(Protocol):
    @property
    def name(self) -> str: ...

    def extend(self, proposals: Sequence[Proposal], streams: int) -> None:
        """Adds a token to each proposal, or closes it. `streams` replies are waiting for this."""

    def step_seconds(self, proposals: int) -> float:
        """What `extend` costs for this many proposals, once it has caught up with them."""

    def catch_up_seconds(self, slot: Slot) -> float:
        """What it costs on top to read the slot's text that the drafter has not seen."""

    def keep(self, slot: Slot, length: int) -> None:
        """Forgets all that it read or proposed after the slot's first `length` tokens."""

    def release(self, slot: Slot) -> None: ...

    def cells(self, slot: Slot) -> int: ...
