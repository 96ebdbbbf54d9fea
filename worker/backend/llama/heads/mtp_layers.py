"""MTP with a layer for each position of a draft, as in Step 3.5 and MiMo.

A pass runs one of the layers, and each has its own keys and values in every cell. llama.cpp cannot
add a layer to a cell that exists, but it can drop the cell and fill the same memory again.
"""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from worker.backend.head import HeadSpan, States
from worker.backend.llama.heads.mtp import MtpHead
from worker.backend.llama.memory import LlamaMemory
from worker.backend.protocol import Logits, Span


class LayeredMtpHead(MtpHead):
    """With a single layer it is a plain `MtpHead`, which repeats that layer."""

    memory: LlamaMemory

    def _set_up(self) -> None:
        super()._set_up()
        self._layers: int = llama_cpp.llama_model_n_layer_nextn(self._model)
        if self._layers > 1:
            # A pass has all the earlier tokens of every slot's draft.
            longest = 1 + self.max_batch_size // self._config.sequences
            self.max_length = min(self.max_length, self._layers, longest)
        self._drafted: dict[int, HeadSpan] = {}  # by sequence: its draft so far, with the states

    def decode(self, spans: Sequence[HeadSpan]) -> tuple[Logits, States]:
        if self._layers == 1:
            return super().decode(spans)
        wanted = [span.depth for span in spans if span.outputs]
        logits = np.empty((len(wanted), self._target.vocabulary_size), np.float32)
        states = np.empty((len(wanted), self._width), np.float32)
        for depth in {span.depth for span in spans}:
            group = [span for span in spans if span.depth == depth]
            rows = np.equal(wanted, depth)
            logits[rows], states[rows] = self._extend(group, depth) if depth else self._fill(group)
        return logits, states

    def _fill(self, spans: Sequence[HeadSpan]) -> tuple[Logits, States]:
        """Runs every layer on the target's states, and the first layer last."""
        plain = [Span(*span[:3], 0) for span in spans]
        states = np.concatenate([span.states for span in spans])
        # llama.cpp searches from the lowest cell that was just dropped. So all passes find the same
        # cells, except perhaps the very first, whose layer therefore runs again.
        for layer in range(self._layers):
            llama_cpp.llama_set_nextn_layer_offset(self._context, layer)
            self._run(plain, states)
            self._drop(spans)
        llama_cpp.llama_set_nextn_layer_offset(self._context, 0)
        return super().decode(spans)

    def _extend(self, spans: Sequence[HeadSpan], layer: int) -> tuple[Logits, States]:
        """Runs a layer on the whole of each draft, since it has seen none of those tokens."""
        whole = [self._with_earlier_tokens(span) for span in spans]
        self._drop(whole)
        llama_cpp.llama_set_nextn_layer_offset(self._context, layer)
        return super().decode(whole)

    def _with_earlier_tokens(self, span: HeadSpan) -> HeadSpan:
        before = [self._drafted[span.sequence]] if span.depth > 1 else []
        whole = self._drafted[span.sequence] = span._replace(
            position=span.position - span.depth + 1,
            tokens=[token for each in (*before, span) for token in each.tokens],
            states=np.concatenate([each.states for each in (*before, span)]),
        )
        return whole

    def _drop(self, spans: Sequence[HeadSpan]) -> None:
        for span in spans:
            self.memory.truncate(span.sequence, span.position)
