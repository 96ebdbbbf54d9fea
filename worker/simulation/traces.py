"""A recording: a target's replies, a drafter's tokens for them, and what passes cost."""

from typing import NamedTuple

import msgspec


class Trace(msgspec.Struct, frozen=True):
    prompt: list[int]
    reply: list[int]
    # The draft model's token and confidence at each token of the reply, given the true text.
    drafted: list[tuple[int, float]] = msgspec.field(name="guesses")


class Rollback(NamedTuple):
    """How a recurrent model takes tokens back: see `Limits`."""

    max_rollback: int
    checkpoints: int


class HeadRecord(msgspec.Struct, frozen=True):
    """What a trained head has that a draft model has not."""

    is_block: bool
    max_length: int
    upkeep_costs: dict[int, float]  # seconds of a pass that only follows so many target tokens


class Recording(msgspec.Struct, frozen=True):
    traces: list[Trace]
    # Seconds of a pass by its batch size.
    target_costs: dict[int, float]
    draft_costs: dict[int, float]
    # None for a model that is not recurrent.
    target_rollback: Rollback | None = None
    draft_rollback: Rollback | None = None
    head: HeadRecord | None = None  # if the drafter is one

    @property
    def step_seconds(self) -> float:
        """The time of the drafter's smallest pass."""
        return self.draft_costs[min(self.draft_costs)]

    @property
    def agreement(self) -> float:
        pairs = [pair for t in self.traces for pair in zip(t.drafted, t.reply, strict=True)]
        return sum(drafted == token for (drafted, _), token in pairs) / len(pairs)
