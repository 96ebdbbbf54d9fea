"""A llama.cpp context's KV cache, behind the `Memory` protocol."""

import ctypes
from collections.abc import Iterable

import llama_cpp
import numpy as np

from common.model_file.vocabulary import take_llama_error
from worker.backend.protocol import Limits, SequenceState, Span

# A batch may use only ids below `n_seq_max`, but a unified cache's cells take any below this.
MAX_SEQUENCES = 256

_Bytes = ctypes.POINTER(ctypes.c_uint8)


class LlamaMemory:
    """llama.cpp overwrites a cell that has left a sliding window, unless two sequences hold it. So
    if there are ids to spare, each sequence has a second, *shadow* id that holds its cells too,
    which lets it roll back to any length."""

    def __init__(self, context: llama_cpp.llama_context_p, limits: Limits) -> None:
        memory = llama_cpp.llama_get_memory(context)
        assert memory is not None
        self.limits = limits
        self._context, self._memory = context, memory
        self._has_shadows = limits.window > 0 and 2 * limits.sequences <= MAX_SEQUENCES
        # Recurrent states that were rolled back. Until the next pass, llama.cpp only notes that by
        # id, so another id that shared the state would still have the dropped tokens.
        self._rolled_back: set[int] = set()

    def after_pass(self, spans: Iterable[Span]) -> None:
        if self._rolled_back:
            self._rolled_back.difference_update(span.sequence for span in spans)
        if self._has_shadows:
            # Cells since the last multiple of the window are still inside it, and need no shadow.
            window = self.limits.window
            for sequence, position, tokens, _ in spans:
                if (position + len(tokens)) // window > position // window:
                    self._update_shadow(sequence)

    def truncate(self, sequence: int, length: int) -> None:
        self._remove(sequence, length, -1)
        if self.limits.is_recurrent:
            (self._rolled_back.add if length else self._rolled_back.discard)(sequence)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, True)
        self._rolled_back.clear()

    def drop_before(self, sequence: int, position: int) -> None:
        self._remove(sequence, 0, position)

    def share(self, source: int, target: int, start: int, end: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)
        if source in self._rolled_back:
            recurrent_only = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
            self.restore(target, self.save(source, recurrent_only), recurrent_only)
        self._update_shadow(target)

    def shift(self, sequence: int, distance: int) -> None:
        llama_cpp.llama_memory_seq_add(self._memory, sequence, -1, -1, distance)
        self._update_shadow(sequence)

    def min_position(self, sequence: int) -> int:
        return int(llama_cpp.llama_memory_seq_pos_min(self._memory, sequence))

    def length(self, sequence: int) -> int:
        """A sequence's length as llama.cpp reports it."""
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def state_size(self, sequence: int, flags: int = 0) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, sequence, flags))

    def save(self, sequence: int, flags: int = 0) -> SequenceState:
        state = np.empty(self.state_size(sequence, flags), np.uint8)
        data, size = state.ctypes.data_as(_Bytes), len(state)
        if not llama_cpp.llama_state_seq_get_data_ext(self._context, data, size, sequence, flags):
            raise RuntimeError(f"llama.cpp cannot save sequence {sequence}: {take_llama_error()}")
        return state

    def restore(self, sequence: int, state: SequenceState, flags: int = 0) -> None:
        data, size = state.ctypes.data_as(_Bytes), len(state)
        if not llama_cpp.llama_state_seq_set_data_ext(self._context, data, size, sequence, flags):
            raise RuntimeError(f"llama.cpp cannot restore a sequence: {take_llama_error()}")
        self._update_shadow(sequence)

    def _update_shadow(self, sequence: int) -> None:
        if self._has_shadows:
            shadow = sequence + self.limits.sequences
            # A sequence must not be given a cell that it holds already.
            llama_cpp.llama_memory_seq_rm(self._memory, shadow, -1, -1)
            llama_cpp.llama_memory_seq_cp(self._memory, sequence, shadow, -1, -1)

    def _remove(self, sequence: int, start: int, end: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, end):
            raise RuntimeError(f"llama.cpp cannot drop {start} to {end} of sequence {sequence}")
        if self._has_shadows:
            shadow = sequence + self.limits.sequences
            llama_cpp.llama_memory_seq_rm(self._memory, shadow, start, end)
