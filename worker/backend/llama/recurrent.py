"""The memory of a recurrent or hybrid model, whose state holds all of a sequence's tokens at once.

llama.cpp has one state for each sequence id. Ids may share a state, until a pass extends one of
them. Some architectures also keep a *rollback state* for each token of a short span, until the next
micro-batch. Otherwise a sequence can only return to a *checkpoint*: a further id that was given its
state before the pass.
"""

from collections.abc import Iterable, Sequence

import llama_cpp

from worker.backend.llama import internals
from worker.backend.llama.memory import LlamaMemory
from worker.backend.protocol import Limits, Span


class RecurrentMemory(LlamaMemory):
    """The ids after those of `limits.sequences` hold the checkpoints."""

    def __init__(self, context: llama_cpp.llama_context_p, limits: Limits, is_dense: bool) -> None:
        super().__init__(context, limits, is_dense)
        # Attention's cells can be truncated, so a checkpoint need not hold them.
        self._states = internals.recurrent_part(self._memory) or self._memory
        # Until a sequence's next pass, llama.cpp only notes its rollback by id. So another id that
        # shared the state would still have the dropped tokens.
        self._rolled_back: set[int] = set()
        self._checkpoints: dict[int, dict[int, int]] = {}  # their ids, by sequence and length
        self._free = list(range(limits.sequences, limits.sequences + limits.checkpoints))

    def after_pass(self, spans: Iterable[Span]) -> None:
        self._rolled_back.difference_update(span.sequence for span in spans)

    def truncate(self, sequence: int, length: int) -> None:
        checkpoint = self._checkpoints.get(sequence, {}).get(length)
        if checkpoint is not None:
            llama_cpp.llama_memory_seq_rm(self._states, self._id(sequence), -1, -1)
            self._rolled_back.discard(sequence)
            self._copy(self._states, checkpoint, sequence)
        elif length:
            self._rolled_back.add(sequence)
        else:
            self._rolled_back.discard(sequence)
        self.drop_checkpoints(sequence)
        super().truncate(sequence, length)

    def checkpoint(self, sequence: int) -> None:
        checkpoint = self._free.pop()
        self._checkpoints.setdefault(sequence, {})[self.length(sequence)] = checkpoint
        self._copy(self._states, sequence, checkpoint)

    def drop_checkpoints(self, sequence: int) -> None:
        for checkpoint in self._checkpoints.pop(sequence, {}).values():
            llama_cpp.llama_memory_seq_rm(self._states, self._id(checkpoint), -1, -1)
            self._free.append(checkpoint)

    def clear(self, *, zeroes: bool = True) -> None:
        for sequence in list(self._checkpoints):
            self.drop_checkpoints(sequence)
        self._rolled_back.clear()
        super().clear(zeroes=zeroes)

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """Shares the whole sequence, since a state has no parts."""
        self._copy(self._memory, source, target)

    def _copy(self, part: internals.Handle, source: int, target: int) -> None:
        llama_cpp.llama_memory_seq_cp(part, self._id(source), self._id(target), -1, -1)
        if source in self._rolled_back:
            self.restore(target, self.save(source, is_partial=True), is_partial=True)


class ConsecutiveMemory(RecurrentMemory):
    """For a model with no attention, whose spans share a micro-batch only if each has the id after
    the last one's. Sequences swap ids before a pass, by way of a spare one. Nothing is copied."""

    def __init__(self, context: llama_cpp.llama_context_p, limits: Limits, is_dense: bool) -> None:
        super().__init__(context, limits, is_dense)
        self._spare_id = limits.sequences + limits.checkpoints
        self._ids = list(range(self._spare_id))  # llama.cpp's, by sequence or checkpoint

    def before_pass(self, spans: Sequence[Span]) -> Sequence[Span]:
        first = min(self._ids[spans[0].sequence], self._spare_id - len(spans))
        for wanted, span in enumerate(spans, first):
            if (own := self._ids[span.sequence]) != wanted:
                for old, new in (own, self._spare_id), (wanted, own), (self._spare_id, wanted):
                    llama_cpp.llama_memory_seq_cp(self._memory, old, new, -1, -1)
                    llama_cpp.llama_memory_seq_rm(self._memory, old, -1, -1)
                self._ids[self._ids.index(wanted)] = own
                self._ids[span.sequence] = wanted
        return [span._replace(sequence=self._ids[span.sequence]) for span in spans]

    def _id(self, sequence: int) -> int:
        return self._ids[sequence]

    _batch_id = _id
