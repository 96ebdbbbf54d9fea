"""Finds the drafted rows that give a pass the most tokens for its time.

Time is priced at a rate, in tokens a second. A plan's gain is its expected tokens less what its
seconds would have given at that rate. Tables have a line for each slot and a column for each
position of a draft, and `ABSENT` where there is nothing to verify.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]

ABSENT = -np.inf


class Prices(NamedTuple):
    rate: float
    by_size: Table  # the seconds of the pass, by its drafted rows
    token_seconds: Table  # what a slot's context adds to each of its rows; a column


def table_of(lines: Sequence[Sequence[float]], width: int) -> Table:
    table = np.full((len(lines), width), ABSENT)
    for row, line in zip(table, lines, strict=True):
        if line:
            row[: len(line)] = line
    return table


class Plans:
    """The best plan for each of several tables, which say what each row is worth in tokens.

    The rows of all slots are ranked together, and every count is tried, since the cost curve has
    steps. Worth only falls along a line, so the best rows always form prefixes."""

    def __init__(self, tables: Table, prices: Prices, shortest: int) -> None:
        count, self._slots, self._width = tables.shape
        worth = tables - prices.rate * prices.token_seconds
        if shortest > 1:
            # At equal worth, the first rows of a draft rank together, and none is taken alone.
            worth[:, :, :shortest] = worth[:, :, :shortest].mean(axis=2, keepdims=True)
        worth = worth.reshape(count, -1)
        self._ranking = np.argsort(-worth, axis=1, kind="stable")[:, : len(prices.by_size) - 1]
        gains = np.zeros((count, self._ranking.shape[1] + 1))
        np.cumsum(worth[np.arange(count)[:, None], self._ranking], axis=1, out=gains[:, 1:])
        gains -= prices.rate * prices.by_size[: gains.shape[1]]
        if shortest > 1:
            gains[:, 1:][self._ranking % self._width < shortest - 1] = ABSENT
        self._rows = gains.argmax(axis=1)
        self.gains: Table = gains.max(axis=1)

    def counts(self, table: int) -> NDArray[np.intp]:
        """The drafted rows of each slot in the best plan for that table."""
        chosen = self._ranking[table, : self._rows[table]]
        return np.bincount(chosen // self._width, minlength=self._slots)
