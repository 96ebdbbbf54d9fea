"""EAGLE-3: one decoder layer that drafts from three of the target's layers.

llama-server puts a token and the state before it at that state's position. Here they are at the
token's, so that a cell depends on no later token. RoPE sees only distances, so drafts are the same.
"""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from worker.backend.head import HeadSpan, States
from worker.backend.llama.heads.base import rows_at
from worker.backend.llama.heads.tapped import TappedHead, with_all_outputs
from worker.backend.llama.loading import Shape
from worker.backend.protocol import Logits, Span
from worker.config import ModelConfig


class Eagle3Head(TappedHead):
    name = "eagle3"

    @classmethod
    def _shape(
        cls, model: llama_cpp.llama_model_p, config: ModelConfig, target: Shape, max_length: int
    ) -> Shape:
        return with_all_outputs(super()._shape(model, config, target, max_length))

    def _set_up(self) -> None:
        super()._set_up()
        llama_cpp.llama_set_embeddings_nextn(self._context, True, True)

    def _is_final_state(self, layer: int) -> bool:
        return bool(layer == llama_cpp.llama_model_n_layer(self._target.opened.model))

    def decode(self, spans: Sequence[HeadSpan]) -> tuple[Logits, States]:
        spans = [span for span in map(_without_first_token, spans) if len(span.tokens)]
        if not spans:
            return rows_at(None, 0, self._target.vocabulary_size), rows_at(None, 0, self._width)
        # This graph selects no rows, so llama.cpp's outputs are right only if all rows are outputs.
        has_outputs = any(span.outputs for span in spans)
        plain = [Span(*span[:3], has_outputs * len(span.tokens)) for span in spans]
        logits = self._run(plain, self._inputs(spans))
        states = self._own_states(len(logits))
        ends = np.cumsum([len(span.tokens) for span in spans])
        wanted = [end - 1 for end, span in zip(ends, spans, strict=True) if span.outputs]
        return (logits, states) if len(wanted) == len(logits) else (logits[wanted], states[wanted])

    def _inputs(self, spans: Sequence[HeadSpan]) -> States:
        """Returns each token's state at the head's own width. Encoding overwrites its outputs."""
        is_own = np.repeat([span.depth > 0 for span in spans], [len(span.tokens) for span in spans])
        inputs = np.empty((len(is_own), self._width), np.float32)
        if own := [span.states for span in spans if span.depth]:
            inputs[is_own] = np.concatenate(own)
        if tapped := [span.states for span in spans if not span.depth]:
            inputs[~is_own] = self._encode(np.concatenate(tapped))
        return inputs


def _without_first_token(span: HeadSpan) -> HeadSpan:
    """No state precedes a sequence's first token, and the head was trained with no cell for it."""
    if span.position or len(span.tokens) == span.outputs:
        return span
    return span._replace(position=1, tokens=span.tokens[1:], states=span.states[1:])
