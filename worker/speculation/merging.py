"""Picks between two drafters that both have a token for one position."""

from collections.abc import Callable, Iterator
from itertools import chain

from worker.speculation.proposal import DraftToken

ChanceOf = Callable[[DraftToken], float]  # that the target accepts it, by its drafter's record


def likelier_match(
    chance_of: ChanceOf, first: Iterator[DraftToken], second: Iterator[DraftToken]
) -> Iterator[DraftToken]:
    """Yields the first match's tokens while the two agree, and then those of the likelier one."""
    for ours in first:
        theirs = next(second, None)
        if theirs and ours.token == theirs.token:
            yield ours._replace(confidence=max(ours.confidence, theirs.confidence))
        elif theirs and chance_of(theirs) > chance_of(ours):
            yield theirs
            break
        else:
            yield from chain([ours], first)
            return
    yield from second


def agreed(drafted: DraftToken, match: DraftToken, credited: str) -> DraftToken:
    """Joins a model's token and an equal match, as independent evidence."""
    confidence = 1 - (1 - drafted.confidence) * (1 - match.confidence)
    return DraftToken(drafted.token, confidence, credited, drafted.model, "agreed")


def winner(chance_of: ChanceOf, drafted: DraftToken, match: DraftToken) -> DraftToken:
    """Picks between a model's token and a different match, which must not be certain."""
    ours, theirs = drafted.confidence, match.confidence
    not_both = 1 - ours * theirs  # each confidence becomes conditional on this
    token = drafted._replace(confidence=ours * (1 - theirs) / not_both, vote="disagreed")
    # The model is judged by its record, so that false confidence cannot outvote a good match.
    if (chance := chance_of(token)) >= theirs * (1 - chance):
        return token
    confidence = theirs * (1 - ours) / not_both
    return DraftToken(match.token, confidence, match.drafter, drafted.model, "disagreed")
