"""What a recording holds."""

import msgspec


class Trace(msgspec.Struct, frozen=True):
    prompt: list[int]
    reply: list[int]
    # The draft model's token and confidence at each token of the reply, given the true text.
    guesses: list[tuple[int, float]]


class Recording(msgspec.Struct, frozen=True):
    traces: list[Trace]
    # Seconds of a pass by its rows.
    target_costs: dict[int, float]
    draft_costs: dict[int, float]

    @property
    def agreement(self) -> float:
        pairs = [pair for t in self.traces for pair in zip(t.guesses, t.reply, strict=True)]
        return sum(guess == token for (guess, _), token in pairs) / len(pairs)
