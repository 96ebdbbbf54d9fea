"""Searches plans by the shape of their pass, for a GPU on which that changes its cost, and for a
recurrent model, whose drafts must be equally long.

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
    has_ragged: bool

    @property
    def total(self) -> int:
        ragged = self.slots * self.width + 1 if self.has_ragged else 0
        return self.width + 1 + ragged

    def of(self, counts: list[int]) -> int:
        return counts[0] if len(set(counts)) == 1 else self.width + 1 + sum(counts)


class Replays(NamedTuple):
    """What a recurrent model loses on a draft that is longer than it can roll back. After a
    rejection the slot returns to its checkpoint, and runs the accepted tokens again. That gives it
    one token, and slots that were rejected at the same position share a micro-batch."""

    max_rollback: int
    # In tokens: what a micro-batch costs, and what a slot adds to it, by the rejected position.
    micro_batch: float
    slot: Table

    def losses(self, tables: Table) -> Table:
        """Returns the tokens that each table should lose, for each length of draft from 1 on."""
        rejected = -np.diff(np.maximum(tables, 0.0), prepend=1.0)
        is_run = 1 - (1 - rejected).prod(axis=1)
        by_position = is_run * self.micro_batch + rejected.sum(axis=1) * (self.slot - 1)
        losses: Table = np.maximum(by_position.cumsum(axis=1), 0.0)
        losses[:, : self.max_rollback] = 0.0
        return losses


class ShapePrices(NamedTuple):
    shapes: Shapes
    equal: PassPrices
    ragged: PassPrices  # with the foreign cells that unequal spans attend to
    discounts: Table  # seconds, by shape
    replays: Replays | None = None


class ShapedPlans:
    """A `Search` over both kinds of shape."""

    def __init__(self, tables: Table, prices: ShapePrices, min_length: int) -> None:
        self._shapes = slots, width, has_ragged = prices.shapes
        rate, by_size, token_seconds = prices.equal
        if min_length > 1:  # a draft that is too short is all padding
            tables = np.where(tables[:, :, min_length - 1 : min_length] > 0, tables, 0.0)
        # Each table's gain for each shape, with no discount.
        self.by_shape = gains = np.full((len(tables), prices.shapes.total), ABSENT)
        seconds = by_size[::slots]
        columns = tables.sum(axis=1) - rate * token_seconds.sum()
        worth = columns.cumsum(axis=1) - (prices.replays.losses(tables) if prices.replays else 0.0)
        if min_length > 1:
            worth[:, : min_length - 1] = np.minimum(worth[:, : min_length - 1], 0.0)
        gains[:, 0] = 0.0
        gains[:, 1 : len(seconds)] = worth[:, : len(seconds) - 1]
        gains[:, : len(seconds)] -= rate * seconds
        if has_ragged:
            self._ragged = Plans(tables, prices.ragged, min_length)
            gains[:, width + 2 : width + 1 + len(by_size)] = self._ragged.gains_by_size[:, 1:]
        discounted = gains + rate * prices.discounts
        self.best = discounted.argmax(axis=1)
        self.gains: Table = discounted.max(axis=1)

    def counts(self, table: int) -> NDArray[np.intp]:
        (slots, width, _), shape = self._shapes, int(self.best[table])
        if shape <= width:
            return np.full(slots, shape)
        return self._ragged.counts_at(table, shape - width - 1)
