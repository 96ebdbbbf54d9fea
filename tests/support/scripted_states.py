"""A scripted memory with llama.cpp's recurrent states, and all of their hazards.

A state here is the list of tokens that went into it. The model's logits come from that, so a wrong
state changes the text. As in llama.cpp, states lie in rows. A micro-batch gathers its sequences'
rows, and a row that is moved loses its rollback states, though a rollback is still allowed.
"""

from dataclasses import dataclass, field

from tests.support.scripted_memory import ScriptedMemory
from worker.backend.protocol import Limits

STALE = [0, 0, 0]  # what a rollback state holds once it is lost


@dataclass(eq=False)
class Row:
    states: list = field(default_factory=lambda: [[]])  # the newest first
    max_rollback: int = 0


class ScriptedStates(ScriptedMemory):
    def __init__(self, cells, ids, max_rollback, checkpoints):
        super().__init__(cells, ids)
        self.limits = Limits(ids, max_rollback, can_shift=False, checkpoints=checkpoints)
        self.checkpoints = {}  # states, by sequence and length
        self._rows = {}  # by sequence, in the order of their places in memory

    def tokens(self, sequence):
        return list(self._rows[sequence].states[0]) if sequence in self._rows else []

    def run(self, spans):
        """Splits a batch as llama.cpp does, and returns the sizes of its micro-batches."""
        sizes, done = [], 0
        for end in sorted({len(span.tokens) for span in spans}):
            parts = [span for span in spans if len(span.tokens) >= end]
            self._gather([span.sequence for span in parts])
            for span in parts:
                self._advance(span.sequence, span.tokens[done:end])
            sizes.append(len(parts) * (end - done))
            done = end
        for span in spans:
            self.extend(span)
        return sizes

    def truncate(self, sequence, length):
        count, kept = len(self.held[sequence]) - length, self.checkpoints.pop(sequence, {})
        super().truncate(sequence, length)
        if not length:
            self._rows.pop(sequence, None)
        elif length in kept:
            self._rows[sequence] = Row([kept[length]])
        else:
            row = self._rows[sequence]
            assert count <= row.max_rollback, "llama.cpp refuses this rollback"
            self._rows[sequence] = Row([row.states[count] if count < len(row.states) else STALE])

    def checkpoint(self, sequence):
        self.checkpoints.setdefault(sequence, {})[len(self.held[sequence])] = self.tokens(sequence)
        assert sum(map(len, self.checkpoints.values())) <= self.limits.checkpoints

    def drop_checkpoints(self, sequence):
        self.checkpoints.pop(sequence, None)

    def share(self, source, target, start, end):
        assert (start, end) == (0, len(self.held[source])), "a state has no parts"
        super().share(source, target, start, end)
        self._rows[source].max_rollback = 0
        self._rows[target] = Row([self.tokens(source)])

    def restore(self, sequence, state):
        super().restore(sequence, state)
        self._rows[sequence] = Row([super().tokens(sequence)])

    def _gather(self, sequences):
        """Swaps the rows of these sequences into one range, which starts at the first of them."""
        for sequence in sequences:
            self._rows.setdefault(sequence, Row())
        order = list(self._rows)
        for place, sequence in enumerate(sequences, min(map(order.index, sequences))):
            if (other := order[place]) != sequence:
                order[order.index(sequence)], order[place] = other, sequence
                del self._rows[other].states[1:]
        self._rows = {sequence: self._rows[sequence] for sequence in order}

    def _advance(self, sequence, tokens):
        row, count = self._rows[sequence], len(tokens)
        row.max_rollback = count - 1 if count - 1 <= self.limits.max_rollback else 0
        row.states = [[*row.states[0], *tokens[: count - n]] for n in range(row.max_rollback + 1)]
