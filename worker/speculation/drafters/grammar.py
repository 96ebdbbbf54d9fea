"""Drafts the text that a request's grammar forces, and cuts other drafts where it forbids them.

The speculator applies it to every drafter's tokens, so it is not in the list of drafters.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

from worker.sampling.grammar import Constraint, GrammarError
from worker.speculation.proposal import DraftToken

_NAME = "grammar"


def constrain(
    constraint: Constraint, before: list[int], drafted: Iterator[DraftToken]
) -> Iterator[DraftToken]:
    """Yields the forced tokens after `before`, and between them the drafted ones, until one is
    forbidden. The token that completes the grammar is left out: no logits are needed after it."""
    path = list(before)
    with suppress(GrammarError):  # the target meets the same error if the reply goes this way
        while constraint.allows_drafts:
            run: list[DraftToken | None]
            run = [DraftToken(token, 1.0, _NAME) for token in constraint.forced_tokens(path)]
            for forced in run or [None]:
                offered = next(drafted, None)
                if forced and not (offered and offered.token == forced.token):
                    drafted = iter(())
                chosen = forced or offered
                if chosen is None or not (forced or constraint.mask(path)[chosen.token]):
                    return
                path.append(chosen.token)
                if constraint.ends_after(path):
                    return
                yield chosen


def until_forced(
    constraint: Constraint, before: list[int], drafted: Iterator[DraftToken]
) -> Iterator[DraftToken]:
    """Yields the drafted tokens up to the first position where one is forbidden or forced."""
    return takewhile(lambda each: each.drafter != _NAME, constrain(constraint, before, drafted))
