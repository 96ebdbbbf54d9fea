"""Finds the draft tokens that give a pass the most accepted tokens for its time.

Time is priced at a rate, in tokens a second. A plan's gain is its expected tokens, less those that
its time would have given at that rate. A table has a row for each slot and a column for each
position of a draft. It holds what the token there is worth, or `ABSENT` where there is none.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]

ABSENT = -np.inf


class PassPrices(NamedTuple):
    """What the target's next pass costs."""

    rate: float  # tokens a second
    by_size: Table  # its seconds, by the number of draft tokens in it
    token_seconds: Table  # what a slot's context adds to each of its tokens; a column


def table_of(rows: Sequence[Sequence[float]], width: int) -> Table:
    table = np.full((len(rows), width), ABSENT)
    for padded, row in zip(table, rows, strict=True):
        if row:
            padded[: len(row)] = row
    return table


class Search(Protocol):
    """The best plan for each of several tables."""

    gains: Table

    def counts(self, table: int) -> NDArray[np.intp]:
        """Returns each slot's number of draft tokens in the best plan for that table."""


class Plans:
    """A `Search` in which a pass's cost depends only on its size.

    The tokens of all slots are ranked together, and every batch size is tried, since the cost curve
    has steps. A token is worth less than the one before it, so the best always form prefixes."""

    def __init__(self, tables: Table, prices: PassPrices, min_length: int) -> None:
        count, self._slots, self._width = tables.shape
        worth = tables - prices.rate * prices.token_seconds
        if min_length > 1:
            # A draft's first `min_length` tokens get equal worth, so that they rank together.
            worth[:, :, :min_length] = worth[:, :, :min_length].mean(axis=2, keepdims=True)
        worth = worth.reshape(count, -1)
        self._ranking = (-worth).argsort(axis=1, kind="stable")[:, : len(prices.by_size) - 1]
        gains = np.zeros((count, self._ranking.shape[1] + 1))
        worth[np.arange(count)[:, None], self._ranking].cumsum(axis=1, out=gains[:, 1:])
        gains -= prices.rate * prices.by_size[: gains.shape[1]]
        if min_length > 1:  # no plan may end within such a group
            gains[:, 1:][self._ranking % self._width < min_length - 1] = ABSENT
        self.gains_by_size: Table = gains
        self._sizes = gains.argmax(axis=1)
        self.gains: Table = gains.max(axis=1)

    def counts(self, table: int) -> NDArray[np.intp]:
        return self.counts_at(table, self._sizes[table])

    def counts_at(self, table: int, size: int) -> NDArray[np.intp]:
        """Returns each slot's share of that table's best `size` tokens."""
        return np.bincount(self._ranking[table, :size] // self._width, minlength=self._slots)
