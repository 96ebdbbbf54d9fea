"""The target's memory, with a head's cells as a companion: every operation is done to both."""

import struct

import numpy as np

from worker.backend.protocol import Limits, Memory, SequenceState
from worker.speculation.heads.follower import Follower
from worker.speculation.heads.track import Track

# A saved sequence is the target's state, the head's, the hidden state at its end, and then this:
# the bytes of the second and third, and the position of that end.
_TRAILER = struct.Struct("<qqq")
_NOTHING: SequenceState = np.empty(0, np.uint8)


class CompanionMemory:
    """The head shares a cell wherever the target does, so it never has more of them. That is why
    backlogs are written before cells are shared. Partial states are the target's alone."""

    def __init__(self, target: Memory, follower: Follower) -> None:
        self._target, self._follower, self._head = target, follower, follower.memory
        self.limits: Limits = target.limits

    def truncate(self, sequence: int, length: int) -> None:
        self._target.truncate(sequence, length)
        self._follower.truncate(sequence, length)

    def checkpoint(self, sequence: int) -> None:
        self._target.checkpoint(sequence)

    def drop_checkpoints(self, sequence: int) -> None:
        self._target.drop_checkpoints(sequence)

    def clear(self, *, zeroes: bool = True) -> None:
        self._target.clear(zeroes=zeroes)
        self._follower.tracks.clear()
        if self._head:
            self._head.clear(zeroes=zeroes)

    def drop_before(self, sequence: int, position: int) -> None:
        self._target.drop_before(sequence, position)
        if self._head:
            self._follower.flush()
            self._head.drop_before(sequence, position)

    def share(self, source: int, target: int, start: int, end: int) -> None:
        self._target.share(source, target, start, end)
        follower = self._follower
        follower.flush()
        # A sequence that already goes on past `end` only gets its prefix, and keeps its track.
        track = follower.tracks.get(target)
        if max(track.end if track else 0, self._head.length(target) if self._head else 0) <= end:
            state = follower.state_before(source, end)
            state = follower.state_before(target, end) if state is None else state
            follower.forget(target)
            if state is not None:
                follower.tracks[target] = Track(end, state)
        if self._head:
            self._head.share(source, target, start, end)

    def shift(self, sequence: int, distance: int) -> None:
        follower = self._follower
        follower.flush()
        follower.forget(sequence)
        if self._head and self._head.limits.can_shift and follower.is_on:
            # After `repeat_last_token`, another sequence may hold the head's first cell.
            self._head.drop_before(sequence, self._target.min_position(sequence) + 1)
            self._head.shift(sequence, distance)
            follower.is_shifting = True
        elif self._head:
            self._head.truncate(sequence, 0)
        self._target.shift(sequence, distance)

    def min_position(self, sequence: int) -> int:
        return self._target.min_position(sequence)

    def keep_windows(self) -> None:
        self._target.keep_windows()

    def drop_window(self, sequence: int, position: int) -> None:
        self._target.drop_window(sequence, position)

    def dense_cells(self) -> int:
        return self._target.dense_cells()

    def state_size(self, sequence: int, *, is_partial: bool = False) -> int:
        size = self._target.state_size(sequence, is_partial=is_partial)
        if is_partial:
            return size
        if self._has_cells_to_save(sequence) and self._head:
            size += self._head.state_size(sequence)
        return size + self._last_state(sequence)[0].nbytes + _TRAILER.size

    def save(self, sequence: int, *, is_partial: bool = False, spare: int = 0) -> SequenceState:
        if is_partial:
            return self._target.save(sequence, is_partial=True, spare=spare)
        has_cells = self._has_cells_to_save(sequence)
        cells = self._head.save(sequence) if has_cells and self._head else _NOTHING
        state, end = self._last_state(sequence)
        trailer = np.frombuffer(_TRAILER.pack(len(cells), len(state), end), np.uint8)
        parts = [cells, state, trailer]
        size = sum(map(len, parts))
        # The target's state of a long prompt takes gigabytes, so it is not copied a second time.
        whole = self._target.save(sequence, spare=size + spare)
        np.concatenate(parts, out=whole[-size - spare :][:size])
        return whole

    def restore(self, sequence: int, state: SequenceState, *, is_partial: bool = False) -> None:
        if is_partial:
            return self._target.restore(sequence, state, is_partial=True)
        cell_bytes, state_bytes, end = _TRAILER.unpack(state[-_TRAILER.size :].tobytes())
        edges = len(state) - np.cumsum([_TRAILER.size, state_bytes, cell_bytes])[::-1]
        own, cells, last, _ = np.split(state, edges)
        self._target.restore(sequence, own)
        self._follower.truncate(sequence, 0)
        if cell_bytes and self._head and not self._follower.has_failed:
            try:
                self._head.restore(sequence, cells)
            except RuntimeError as error:
                self._follower.fail(error)
        if state_bytes and self._follower.is_on:
            self._follower.tracks[sequence] = Track(end, last.copy().view(np.float32)[None])
        return None

    def _has_cells_to_save(self, sequence: int) -> bool:
        """Brings the head's cells of a sequence level with the target's, and says if it has any."""
        follower = self._follower
        follower.flush()
        if track := follower.tracks.get(sequence):
            follower.truncate(sequence, track.end)
        return bool(self._head and self._head.length(sequence) and not follower.is_shifting)

    def _last_state(self, sequence: int) -> tuple[SequenceState, int]:
        track = self._follower.tracks.get(sequence)
        if track is None or (state := track.state_before(track.end)) is None:
            return _NOTHING, 0
        return state[0].view(np.uint8), track.end
