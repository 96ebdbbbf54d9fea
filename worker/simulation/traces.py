"""A recording: a target's replies, a draft model's tokens for them, and what passes cost."""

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


class Recording(msgspec.Struct, frozen=True):
    traces: list[Trace]
    # Seconds of a pass by its batch size.
    target_costs: dict[int, float]
    draft_costs: dict[int, float]
    # None for a model that is not recurrent.
    target_rollback: Rollback | None = None
    draft_rollback: Rollback | None = None

    @property
    def agreement(self) -> float:
        pairs = [pair for t in self.traces for pair in zip(t.drafted, t.reply, strict=True)]
        return sum(drafted == token for (drafted, _), token in pairs) / len(pairs)
