"""The end of one sequence, as a head knows it."""

from collections.abc import Sequence

import numpy as np

from worker.backend.head import States

_UNKNOWN: States = np.zeros((1, 0), np.float32)  # until the width of a state is known


class Track:
    """A sequence's latest tokens, with the target's states. Those from `written` on are its
    *backlog*: the head has no cells for them yet. Rejected draft tokens so cost it nothing."""

    __slots__ = ("_has_first", "_start", "_states", "_tokens", "ahead", "written")

    def __init__(self, position: int, state: States | None = None) -> None:
        """Starts at `position`. `state` is the row of the position before that, if it is known."""
        self._start = self.written = position
        self._tokens: list[int] = []
        # Row i is the state before token i, so there is one more row than tokens.
        self._states = _UNKNOWN if state is None else state.copy()
        self._has_first = state is not None
        # The target's next token, if the head has its cell already. `written` then counts that.
        self.ahead: int | None = None

    @property
    def end(self) -> int:
        return self._start + len(self._tokens)

    @property
    def has_last_state(self) -> bool:
        return self._has_first or bool(self._tokens)

    def state_before(self, position: int) -> States | None:
        row = position - self._start
        is_known = 0 < row <= len(self._tokens) or (row == 0 and self._has_first)
        return self._states[row : row + 1] if is_known else None

    def backlog(self, *, is_shifted: bool) -> tuple[list[int], States]:
        """Returns the tokens that have no cells, and the states from the first of those on. If it
        `is_shifted`, these start one position earlier, and so have one more row."""
        row = self.written - self._start
        return self._tokens[row:], self._states[row + (not is_shifted) :]

    def extend(self, tokens: Sequence[int], states: States, *, has_cells: bool) -> None:
        """Adds the tokens of a pass, and forgets what the head no longer needs."""
        if not self._states.size:
            self._states = np.zeros_like(states[:1])
        if not has_cells:
            self.written = self.end
        done = min(self.written, self.end) - self._start
        self._start, self._has_first = self._start + done, self._has_first or done > 0
        self._tokens[:] = [*self._tokens[done:], *tokens]
        self._states = np.concatenate([self._states[done:], states])
        self.ahead = None

    def truncate(self, length: int) -> bool:
        """Shortens it. Returns False if that leaves nothing of it."""
        if (row := length - self._start) < 0:
            return False
        del self._tokens[row:]
        self._states = self._states[: row + 1]
        if length < self.written:
            self.written, self.ahead = length, None
        return True
