"""Scripted heads. A hidden state is the number of a context, so a head can tell if it was given
the right one, and its drafts are right only then."""

from dataclasses import dataclass

import numpy as np

from tests.support.scripted import Driver, ScriptedModel, babble, engine_parts
from tests.support.scripted_memory import Cell, ScriptedMemory
from worker.engine import assembly
from worker.speculation.heads.headed_model import HeadedModel

MAX_LENGTH = 8


def head_cost(size, outputs):
    return 0.002 + 0.0005 * size + 0.002 * outputs


@dataclass(eq=False)
class HeadCell(Cell):
    state: int = 0


class HeadMemory(ScriptedMemory):
    """A sequence may have holes here, and may start anywhere."""

    def length(self, sequence):
        return self.held[sequence][-1].position + 1 if self.held[sequence] else 0

    def write(self, span):
        assert self.length(span.sequence) in (0, span.position), "llama.cpp allows no gap"
        assert len(span.tokens) == len(span.states)
        self._moving.clear()
        rows = enumerate(zip(span.tokens, span.states[:, 0], strict=True), span.position)
        self._hold(span.sequence, [HeadCell(t, at, state=int(state)) for at, (t, state) in rows])

    def clear(self, *, zeroes=True):
        for sequence in self.held:
            self.truncate(sequence, 0)

    def share(self, source, target, start, end):
        assert not any(start <= cell.position < end for cell in self.held[target])
        self._hold(target, [cell for cell in self.held[source] if start <= cell.position < end])
        self.held[target].sort(key=lambda cell: cell.position)

    def state_size(self, sequence):
        return 12 * len(self.held[sequence])

    def save(self, sequence):
        assert self._moving.isdisjoint(self.held[sequence]), "no pass has completed the shift"
        cells = [(cell.token, cell.position, cell.state) for cell in self.held[sequence]]
        return np.array(cells, np.int32).ravel().view(np.uint8)

    def restore(self, sequence, state):
        assert not self.held[sequence]
        cells = state.copy().view(np.int32).reshape(-1, 3).tolist()
        self._hold(sequence, [HeadCell(token, at, state=each) for token, at, each in cells])


class ScriptedHead:
    name, max_length, max_batch_size = "mtp", MAX_LENGTH, 48

    def __init__(self, target, script, cost, slots):
        self.target, self.script, self.cost = target, script, cost
        ids = target.memory.limits.sequences
        self.memory = HeadMemory(target.cells + slots * (MAX_LENGTH + 1), ids)
        self.is_tapped = False
        self.passes = []
        self.contexts = {0: ()}  # by state; an unknown state is zero
        self._states = {(): 0}

    def state_of(self, context):
        state = self._states.setdefault(context := tuple(context), len(self._states))
        self.contexts[state] = context
        return state

    def tap(self, is_on):
        self.is_tapped = is_on

    def target_states(self, spans):
        assert self.is_tapped
        states = []
        for span in spans:
            context = self.target.memory.tokens(span.sequence)
            ends = range(span.position + 1, span.position + len(span.tokens) + 1)
            states += [self.state_of(context[:end]) for end in ends]
        return np.array(states, np.float32)[:, None]

    def _count(self, spans, size, outputs):
        assert 0 < size <= self.max_batch_size
        assert len({span.sequence for span in spans}) == len(spans)
        self.passes.append(list(spans))
        self.target.clock.now += self.cost(size, outputs)

    def _write(self, spans):
        self._count(spans, sum(len(each.tokens) for each in spans), sum(s.outputs for s in spans))
        for span in spans if self.memory else ():
            self.memory.write(span)


class ScriptedChainHead(ScriptedHead):
    lag = 1  # of a cell's state behind its token

    def decode(self, spans):
        self._write(spans)
        wanted = [span for span in spans if span.outputs]
        contexts = [[*self.contexts[int(s.states[-1, 0])], s.tokens[-1]] for s in wanted]
        logits = np.array([self.script(context) for context in contexts], np.float32)
        return logits, np.array([[self.state_of(each)] for each in contexts], np.float32)


class ScriptedBlockHead(ScriptedHead):
    name, lag = "dspark", 0
    confidence = None

    def write(self, spans):
        self._write(spans)

    def rows(self, length):
        return 1 + length

    def draft(self, anchors, length):
        assert 0 < length <= self.max_length
        self._count(anchors, len(anchors) * (length + 1), len(anchors) * length)
        return [self._block(anchor, length) for anchor in anchors]

    def _block(self, anchor, length):
        assert self.memory.length(anchor.sequence) in (0, anchor.position)
        last = [cell.state for cell in self.memory.held[anchor.sequence][-1:]]
        context = [*self.contexts[sum(last)], *anchor.tokens]

        def block(drafted):
            assert len(drafted) < length
            return self.script([*context, *drafted]), self.confidence

        return block


class SharedCellsHead(ScriptedChainHead):
    """It attends to the target's cells, as Gemma 4's does."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.memory = None

    def decode(self, spans):
        assert all(len(span.tokens) == span.outputs == 1 for span in spans)
        assert self.target.cells - self.target.used_cells >= len(spans)
        return super().decode(spans)


KINDS = {"chain": ScriptedChainHead, "block": ScriptedBlockHead, "shared": SharedCellsHead}


def with_head(model, curve):
    """Gives a `HeadedModel` what `engine_parts` wants of a model."""
    model.curve, model.clock = curve, model.target.clock
    return model


class HeadRig(Driver):
    def __init__(self, kind, draft=babble, *, target=None, cost=head_cost, slots=4, **options):
        self.target = target or ScriptedModel(babble)
        self.clock, curve = self.target.clock, self.target.curve
        self.head = KINDS[kind](self.target, draft, cost, slots)
        model = with_head(HeadedModel(self.target, self.head, self.clock, slots), curve)
        self.follower = model.follower
        self.parts = engine_parts(model, **{"speculate": 3, "slots": slots} | options)
        super().__init__(assembly.build_engine(self.parts))
        self.clock.now, self.target.passes, self.head.passes = 0.0, [], []
