"""The grammar as a drafter, and as a check on the others."""

from collections.abc import Iterator
from contextlib import suppress

from worker.sampling.grammar import Constraint, GrammarError
from worker.speculation.proposal import DraftToken


def within(
    constraint: Constraint, before: list[int], guesses: Iterator[DraftToken]
) -> Iterator[DraftToken]:
    """What may follow `before`: forced tokens, and between them the guesses, until one is wrong.
    The token that completes the grammar is left to the target, since it needs no row."""
    path = list(before)
    with suppress(GrammarError):  # the target will meet it, if it goes this way
        while constraint.bears_drafts:
            forced: list[DraftToken | None]
            forced = [DraftToken(token, 1.0, "grammar") for token in constraint.forced(path)]
            for certain in forced or [None]:
                guess = next(guesses, None)
                if certain and not (guess and guess.token == certain.token):
                    guesses = iter(())
                guess = certain or guess
                if guess is None or not (certain or constraint.mask(path)[guess.token]):
                    return
                path.append(guess.token)
                if constraint.ends_after(path):
                    return
                yield guess
