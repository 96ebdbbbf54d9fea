"""The memory of a stand-in model whose logits do not depend on its context."""

import numpy as np

from worker.backend.protocol import Limits, State


class NoMemory:
    limits = Limits(sequences=256)

    def truncate(self, sequence: int, length: int) -> None:
        pass

    def drop_before(self, sequence: int, position: int) -> None:
        pass

    def share(self, source: int, target: int, start: int, end: int) -> None:
        pass

    def shift(self, sequence: int, distance: int) -> None:
        pass

    def min_position(self, sequence: int) -> int:
        return 0

    def state_size(self, sequence: int) -> int:
        return 0

    def save(self, sequence: int) -> State:
        return np.empty(0, np.uint8)

    def restore(self, sequence: int, state: State) -> None:
        pass
