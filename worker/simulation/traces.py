"""A recording: a target's replies, a draft model's tokens for them, and what passes cost."""

import msgspec


class Trace(msgspec.Struct, frozen=True):
    prompt: list[int]
    reply: list[int]
    # The draft model's token and confidence at each token of the reply, given the true text.
    drafted: list[tuple[int, float]] = msgspec.field(name="guesses")


class Recording(msgspec.Struct, frozen=True):
    traces: list[Trace]
    # Seconds of a pass by its batch size.
    target_costs: dict[int, float]
    draft_costs: dict[int, float]

    @property
    def agreement(self) -> float:
        pairs = [pair for t in self.traces for pair in zip(t.drafted, t.reply, strict=True)]
        return sum(drafted == token for (drafted, _), token in pairs) / len(pairs)
