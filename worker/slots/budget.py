"""Counts a reply's reasoning tokens, and forces the end of the reasoning once they are spent."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from common.protocol.sections import ReasoningBudget, Section
from worker.slots.sections import Place, scan

# A model that has begun a marker of several tokens may take this many more to finish it.
_OVERDRAFT = 32


class Budget(NamedTuple):
    """The state after some of a reply's tokens. It is immutable and depends on those alone, so
    verification can look past the reply, and a failover replays it."""

    sections: Sequence[Section]
    endings: Sequence[Sequence[int]]
    remaining: int
    forced: Sequence[int] = ()  # the tokens that must come next
    place: Place = Place()
    undecoded: bytes = b""  # the start of a character

    @classmethod
    def of(cls, budget: ReasoningBudget, sections: Sequence[Section]) -> "Budget":
        return cls(sections, budget.endings, budget.tokens)._enforced()

    def after(self, piece: bytes) -> "Budget":
        """Returns the state after one more token, given its text."""
        data = self.undecoded + piece
        text, length = codecs.utf_8_decode(data, "replace", False)
        _, place = scan(self.sections, self.place, text)
        remaining = self.remaining - (self._is_reasoning and not self.forced)
        state = Budget(
            self.sections, self.endings, remaining, self.forced[1:], place, data[length:]
        )
        return state._enforced()

    @property
    def _is_reasoning(self) -> bool:
        return self.sections[self.place.section].kind == "reasoning"

    def _enforced(self) -> "Budget":
        """Begins to force an ending if one is due, but never within a character or a marker."""
        is_spent = self.remaining <= (-_OVERDRAFT if self.place.undecided else 0)
        if self.forced or self.undecoded or not (is_spent and self._is_reasoning):
            return self
        return self._replace(forced=self.endings[0], endings=self.endings[1:] or self.endings)
