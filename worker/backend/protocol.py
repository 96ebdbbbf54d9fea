"""What the engine needs from a model. llama.cpp implements it, and so do the tests' fakes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
SequenceState = NDArray[np.uint8]  # a sequence, copied to host memory

CELL_STEP = 256  # llama.cpp rounds a pool up to this, and the cells that a pass attends to
_LONGEST_DRAFT = 64


class Span(NamedTuple):
    """A sequence's part of a batch. Only the last `outputs` tokens need logits."""

    sequence: int
    position: int
    tokens: Sequence[int]
    outputs: int


class Limits(NamedTuple):
    """What a model's KV cache allows."""

    sequences: int  # the number of sequence ids
    # For a recurrent state: the longest draft that can be rolled back, once, right after a pass of
    # equal spans. None for a model that has a cell for each token, and can roll back any number.
    max_rollback: int | None = None
    window: int = 0  # of sliding-window attention, or 0
    can_shift: bool = True
    window_cells: int = 0  # of the windowed layers' own pool, or 0 if they have the whole pool
    window_share: float = 0.0  # with such a pool, those layers' share of a token's KV
    checkpoints: int = 0  # how many all sequences together may have: see `Memory.checkpoint`

    @property
    def is_recurrent(self) -> bool:
        return self.max_rollback is not None


def rollback_margin(window: int) -> int:
    """The cells that a running sequence keeps before its window. A draft model needs them, to take
    back the tokens of several passes."""
    return min(_LONGEST_DRAFT, window // 2)


class Memory(Protocol):
    """A model's KV cells. Sequences may hold the same cells, which live while any holds them."""

    limits: Limits

    def truncate(self, sequence: int, length: int) -> None:
        """Drops a sequence's cells from position `length` on."""

    def checkpoint(self, sequence: int) -> None:
        """Keeps a recurrent state, so that the next `truncate` can return to this length."""

    def drop_checkpoints(self, sequence: int) -> None: ...

    def clear(self, *, zeroes: bool = True) -> None:
        """Drops all sequences. It may zero the cells, since even a free cell's NaN can spread."""

    def drop_before(self, sequence: int, position: int) -> None: ...

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """Gives `target` the cells of `source` at these positions. Nothing is copied."""

    def shift(self, sequence: int, distance: int) -> None:
        """Adds `distance` to the positions of a sequence's cells, also for sequences that share
        them. The next pass applies the shift to the keys, and until then they cannot be saved."""

    def min_position(self, sequence: int) -> int:
        """The first position that every layer still has, or -1."""

    def keep_windows(self) -> None:
        """From now on, a cell that has left a sliding window stays until it is dropped."""

    def drop_window(self, sequence: int, position: int) -> None:
        """Drops a sequence's cells before `position`, in the windowed layers only."""

    def dense_cells(self) -> int:
        """The cells that every token of a pass attends to, whichever sequence holds them. That is
        0 on a backend whose attention reads only the cells of the token's own sequence. With a
        windowed pool it is the mean of the two pools, weighted by `window_share`."""

    def state_size(self, sequence: int, *, is_partial: bool = False) -> int: ...

    def save(self, sequence: int, *, is_partial: bool = False, spare: int = 0) -> SequenceState:
        """Copies a sequence. A partial state has only its last window, and any recurrent state.
        It is followed by `spare` bytes, which the caller may fill and must cut off again."""

    def restore(self, sequence: int, state: SequenceState, *, is_partial: bool = False) -> None:
        """Loads a saved state into new cells. They replace the sequence's own in those layers."""


class Model(Protocol):
    vocabulary_size: int
    cells: int  # of the KV cache, which all sequences share
    max_batch_size: int  # the most tokens in one forward pass
    max_outputs: int  # the most rows of logits from one pass

    @property
    def memory(self) -> Memory: ...

    def decode(self, spans: Sequence[Span]) -> Logits:
        """Runs one pass. Returns a row of logits per output, valid until the next pass."""
