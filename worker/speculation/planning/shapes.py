"""Searches plans by the shape of their pass, for a GPU on which that changes its cost.

A shape is either *ragged*, with a total of draft tokens that the slots share freely, or *equal*,
with one length for all. Any shape can be had in any step, since a draft that is too short is
padded. So these tables hold 0, the worth of padding, where others hold `ABSENT`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.speculation.planning.search import ABSENT, PassPrices, Plans, Table


class Shapes(NamedTuple):
    """Numbers the shapes of a pass: the equal ones by length, and then the ragged ones by total."""

    slots: int
    width: int  # the longest draft

    @property
    def total(self) -> int:
        ragged = self.slots * self.width + 1 if self.slots > 1 else 0
        return self.width + 1 + ragged

    def of(self, counts: list[int]) -> int:
        return counts[0] if len(set(counts)) == 1 else self.width + 1 + sum(counts)


class ShapePrices(NamedTuple):
    shapes: Shapes
    equal: PassPrices
    ragged: PassPrices  # with the foreign cells that unequal spans attend to
    discounts: Table  # seconds, by shape


class ShapedPlans:
    """A `Search` over both kinds of shape."""

    def __init__(self, tables: Table, prices: ShapePrices, min_length: int) -> None:
        self._shapes = slots, width = prices.shapes
        rate, by_size, token_seconds = prices.equal
        if min_length > 1:  # a draft that is too short is all padding
            tables = np.where(tables[:, :, min_length - 1 : min_length] > 0, tables, 0.0)
        # Each table's gain for each shape, with no discount.
        self.by_shape = gains = np.full((len(tables), prices.shapes.total), ABSENT)
        seconds = by_size[::slots]
        columns = tables.sum(axis=1) - rate * token_seconds.sum()
        gains[:, 0] = 0.0
        gains[:, 1 : len(seconds)] = columns.cumsum(axis=1)[:, : len(seconds) - 1]
        gains[:, : len(seconds)] -= rate * seconds
        if slots > 1:
            self._ragged = Plans(tables, prices.ragged, min_length)
            gains[:, width + 2 : width + 1 + len(by_size)] = self._ragged.gains_by_size[:, 1:]
        discounted = gains + rate * prices.discounts
        self.best = discounted.argmax(axis=1)
        self.gains: Table = discounted.max(axis=1)

    def counts(self, table: int) -> NDArray[np.intp]:
        (slots, width), shape = self._shapes, int(self.best[table])
        if shape <= width:
            return np.full(slots, shape)
        return self._ragged.counts_at(table, shape - width - 1)
