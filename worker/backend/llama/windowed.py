"""The KV caches of models whose sliding-window layers have a smaller pool than their others.

llama.cpp sizes that pool as a window for each id that a batch may use, plus a batch. It overwrites
a cell that has left its sequence's window, but never one that two ids hold.
"""

from collections.abc import Sequence

import llama_cpp

from worker.backend.llama import internals
from worker.backend.llama.memory import MAX_SEQUENCES, LlamaMemory
from worker.backend.llama.recurrent import RecurrentMemory
from worker.backend.protocol import Limits, Span

# Each sequence takes an id and a shadow id, and one more id is for swapping.
MAX_WINDOWED_SEQUENCES = (MAX_SEQUENCES - 1) // 2


class WindowedMemory(LlamaMemory):
    """Offers more sequences than a batch may use ids, since each such id costs a window of memory.

    Any id can hold cells. A sequence is moved to one of the low *batch ids* when it is decoded,
    saved or restored, in place of the sequence that has gone longest without any of that."""

    def __init__(self, context: llama_cpp.llama_context_p, limits: Limits, is_dense: bool) -> None:
        super().__init__(context, limits, is_dense)
        self._has_shadows = False
        self._ids = list(range(limits.sequences))  # llama.cpp's, by sequence
        self._spare_id = 2 * limits.sequences
        # The sequences that have batch ids, least recently used first.
        self._loaded = dict.fromkeys(range(llama_cpp.llama_n_seq_max(context)))

    def keep_windows(self) -> None:
        self._has_shadows = True

    def drop_window(self, sequence: int, position: int) -> None:
        for each in self._id(sequence), self._shadow(sequence):
            llama_cpp.llama_memory_seq_rm(self._windowed, each, 0, position)

    def dense_cells(self) -> int:
        if not (full := super().dense_cells()):
            return 0
        windowed = internals.used_range(self._windowed)
        return full + round(self.limits.window_share * (windowed - full))

    def before_pass(self, spans: Sequence[Span]) -> Sequence[Span]:
        for span in spans:  # first, so that none of these gives up its id to another of them
            if span.sequence in self._loaded:
                self._batch_id(span.sequence)
        return [Span(self._batch_id(span.sequence), *span[1:]) for span in spans]

    def _id(self, sequence: int) -> int:
        return self._ids[sequence]

    def _batch_id(self, sequence: int) -> int:
        if sequence in self._loaded:
            del self._loaded[sequence]
        else:
            del self._loaded[idle := next(iter(self._loaded))]
            self._move_to_spare(idle)
            self._move_to_spare(sequence)
        self._loaded[sequence] = None
        return self._ids[sequence]

    def _move_to_spare(self, sequence: int) -> None:
        """Gives a sequence the spare id, and makes its old one the spare. Nothing is copied."""
        old, new = self._ids[sequence], self._spare_id
        llama_cpp.llama_memory_seq_cp(self._memory, old, new, -1, -1)
        llama_cpp.llama_memory_seq_rm(self._memory, old, -1, -1)
        self._ids[sequence], self._spare_id = new, old


class WindowedHybridMemory(RecurrentMemory):
    """Keeps each sequence of a hybrid model to one window, so that the windowed pool cannot fill.
    Its recurrent state cannot be rolled back past the last pass, so older cells are of no use.
    A checkpoint holds a window of its own."""

    def __init__(self, context: llama_cpp.llama_context_p, limits: Limits, is_dense: bool) -> None:
        super().__init__(context, limits, is_dense)
        self._window = llama_cpp.llama_model_n_swa(llama_cpp.llama_get_model(context))
        self._grown: list[int] = []  # in the last pass

    def before_pass(self, spans: Sequence[Span]) -> Sequence[Span]:
        for sequence in self._grown:
            self._trim(sequence)
        self._grown = [span.sequence for span in spans]
        return spans

    def _copy(self, part: internals.Handle, source: int, target: int) -> None:
        super()._copy(part, source, target)
        self._trim(target)

    def _trim(self, sequence: int) -> None:
        length = llama_cpp.llama_memory_seq_pos_max(self._windowed, sequence) + 1
        if length > self._window:
            llama_cpp.llama_memory_seq_rm(self._windowed, sequence, 0, length - self._window)
