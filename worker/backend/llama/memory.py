"""A llama.cpp context's KV cache, behind the `Memory` protocol."""

import ctypes
from collections.abc import Iterable, Sequence

import llama_cpp
import numpy as np

from common.model_file.vocabulary import take_llama_error
from worker.backend.llama import internals
from worker.backend.protocol import Limits, SequenceState, Span

# A batch may use only ids below `n_seq_max`, but a unified cache's cells take any below this.
MAX_SEQUENCES = 256

_Bytes = ctypes.POINTER(ctypes.c_uint8)
_FLAGS = {False: 0, True: llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY}  # by `is_partial`


class LlamaMemory:
    """llama.cpp overwrites a cell that has left a sliding window, unless two sequences hold it. So
    if there are ids to spare, each sequence has a second, *shadow* id that holds its cells too,
    which lets it roll back to any length."""

    def __init__(self, context: llama_cpp.llama_context_p, limits: Limits, is_dense: bool) -> None:
        """`is_dense` says that attention covers every cell up to the highest that is in use."""
        memory = llama_cpp.llama_get_memory(context)
        assert memory is not None
        self.limits = limits
        self._context, self._memory = context, memory
        self._windowed = internals.windowed_part(memory) or memory
        self._dense = internals.full_part(memory) if is_dense else None
        self._has_shadows = limits.window > 0 and 2 * limits.sequences <= MAX_SEQUENCES

    def before_pass(self, spans: Sequence[Span]) -> Sequence[Span]:
        """Returns the spans with llama.cpp's ids."""
        return spans

    def after_pass(self, spans: Iterable[Span]) -> None:
        if self._has_shadows:
            # Cells since the last multiple of the window are still inside it, and need no shadow.
            window = self.limits.window
            for sequence, position, tokens, _ in spans:
                if (position + len(tokens)) // window > position // window:
                    self._update_shadow(sequence)

    def truncate(self, sequence: int, length: int) -> None:
        self._remove(sequence, length, -1)

    def checkpoint(self, sequence: int) -> None:
        raise NotImplementedError("cells can be truncated to any length")

    def drop_checkpoints(self, sequence: int) -> None:
        """Does nothing: only a recurrent state has any."""

    def clear(self, *, zeroes: bool = True) -> None:
        llama_cpp.llama_memory_clear(self._memory, zeroes)

    def drop_before(self, sequence: int, position: int) -> None:
        self._remove(sequence, 0, position)

    def share(self, source: int, target: int, start: int, end: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, self._id(source), self._id(target), start, end)
        self._update_shadow(target)

    def shift(self, sequence: int, distance: int) -> None:
        llama_cpp.llama_memory_seq_add(self._memory, self._id(sequence), -1, -1, distance)
        self._update_shadow(sequence)

    def min_position(self, sequence: int) -> int:
        return int(llama_cpp.llama_memory_seq_pos_min(self._memory, self._id(sequence)))

    def length(self, sequence: int) -> int:
        """A sequence's length as llama.cpp reports it."""
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, self._id(sequence))) + 1

    def keep_windows(self) -> None:
        """Does nothing: with the whole pool, they are kept from the start."""

    def drop_window(self, sequence: int, position: int) -> None:
        raise NotImplementedError("the windowed layers have the whole pool")

    def dense_cells(self) -> int:
        return internals.used_range(self._dense) if self._dense else 0

    def state_size(self, sequence: int, *, is_partial: bool = False) -> int:
        which = self._batch_id(sequence), _FLAGS[is_partial]
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, *which))

    def save(self, sequence: int, *, is_partial: bool = False, spare: int = 0) -> SequenceState:
        state = np.empty(self.state_size(sequence, is_partial=is_partial) + spare, np.uint8)
        data, which = state.ctypes.data_as(_Bytes), (self._batch_id(sequence), _FLAGS[is_partial])
        if not llama_cpp.llama_state_seq_get_data_ext(self._context, data, len(state), *which):
            raise RuntimeError(f"llama.cpp cannot save sequence {sequence}: {take_llama_error()}")
        return state

    def restore(self, sequence: int, state: SequenceState, *, is_partial: bool = False) -> None:
        data, which = state.ctypes.data_as(_Bytes), (self._batch_id(sequence), _FLAGS[is_partial])
        if not llama_cpp.llama_state_seq_set_data_ext(self._context, data, len(state), *which):
            raise RuntimeError(f"llama.cpp cannot restore a sequence: {take_llama_error()}")
        self._update_shadow(sequence)

    def _id(self, sequence: int) -> int:
        """llama.cpp's id for a sequence."""
        return sequence

    def _batch_id(self, sequence: int) -> int:
        """llama.cpp's id for a sequence, which is below `n_seq_max`."""
        return sequence

    def _shadow(self, sequence: int) -> int:
        return sequence + self.limits.sequences

    def _update_shadow(self, sequence: int) -> None:
        if self._has_shadows:
            shadow = self._shadow(sequence)
            # A sequence must not be given a cell that it holds already.
            llama_cpp.llama_memory_seq_rm(self._windowed, shadow, -1, -1)
            llama_cpp.llama_memory_seq_cp(self._windowed, self._id(sequence), shadow, -1, -1)

    def _remove(self, sequence: int, start: int, end: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, self._id(sequence), start, end):
            raise RuntimeError(f"llama.cpp cannot drop {start} to {end} of sequence {sequence}")
        if self._has_shadows:
            llama_cpp.llama_memory_seq_rm(self._windowed, self._shadow(sequence), start, end)
