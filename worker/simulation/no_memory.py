"""The memory of a stand-in model whose logits do not depend on its context."""

import numpy as np

from worker.backend.protocol import Limits, SequenceState


class NoMemory:
    def __init__(self, max_rollback: int | None = None, checkpoints: int = 0) -> None:
        self.limits = Limits(256, max_rollback, checkpoints=checkpoints)

    def _ignore(self, *arguments: object, **keywords: object) -> None:
        pass

    truncate = clear = drop_before = share = shift = restore = keep_windows = drop_window = _ignore
    checkpoint = drop_checkpoints = _ignore

    def min_position(self, sequence: int) -> int:
        return 0

    def dense_cells(self) -> int:
        return 0

    def state_size(self, sequence: int, *, is_partial: bool = False) -> int:
        return 0

    def save(self, sequence: int, *, is_partial: bool = False, spare: int = 0) -> SequenceState:
        return np.empty(spare, np.uint8)
