"""A scripted memory with llama.cpp's recurrent states, and all of their hazards.

A state here is the list of tokens that went into it. The model's logits come from that, so a wrong
state changes the text. As in llama.cpp, states lie in rows. A micro-batch gathers its sequences'
rows, and a row that is moved loses its rollback states, though a rollback is still allowed.
"""

from dataclasses import dataclass, field
from itertools import takewhile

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
        self._rows = {}  # by sequence
        self._places = list(range(ids))  # the sequence at each place in memory

    def tokens(self, sequence):
        return list(self._rows[sequence].states[0]) if sequence in self._rows else []

    def run(self, spans):
        """Splits a batch as llama.cpp does, and returns the sizes of its micro-batches."""
        sizes, left = [], {span.sequence: list(span.tokens) for span in spans}
        while left:
            sequences, count = self._next_micro_batch(left)
            self._gather(sequences)
            for sequence in sequences:
                self._advance(sequence, left[sequence][:count])
                del left[sequence][:count]
            sizes.append(len(sequences) * count)
            left = {sequence: tokens for sequence, tokens in left.items() if tokens}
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

    def _next_micro_batch(self, left):
        """Takes equally many tokens of the first sequences, but never parts a span's last tokens,
        whose states a rollback may need."""
        count, depth = min(map(len, left.values())), self.limits.max_rollback
        sequences = list(takewhile(lambda each: not 0 < len(left[each]) - count <= depth, left))
        first = next(iter(left))
        return (sequences, count) if sequences else ([first], len(left[first]))

    def _gather(self, sequences):
        """Swaps the rows of these sequences into one range, which starts at the first of them."""
        places = self._places
        for place, sequence in enumerate(sequences, min(map(places.index, sequences))):
            self._rows.setdefault(sequence, Row())
            if (other := places[place]) != sequence:
                places[places.index(sequence)], places[place] = other, sequence
                del self._rows.get(other, Row()).states[1:]

    def _advance(self, sequence, tokens):
        row, count = self._rows[sequence], len(tokens)
        row.max_rollback = count - 1 if count - 1 <= self.limits.max_rollback else 0
        row.states = [[*row.states[0], *tokens[: count - n]] for n in range(row.max_rollback + 1)]
