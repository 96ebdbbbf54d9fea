"""Gemma 4's MTP head, which has no cells of its own and attends to the target's."""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from worker.backend.head import HeadSpan, States
from worker.backend.llama.heads.base import rows_at
from worker.backend.llama.heads.mtp import MtpHead
from worker.backend.llama.loading import Shape
from worker.backend.protocol import Logits, Span
from worker.config import ModelConfig


class Gemma4Head(MtpHead):
    @classmethod
    def _shape(
        cls, model: llama_cpp.llama_model_p, config: ModelConfig, target: Shape, max_length: int
    ) -> Shape:
        return target._replace(max_batch_size=target.batch_ids, max_outputs=config.sequences)

    def _set_up(self) -> None:
        self.memory = None
        super()._set_up()

    def tap(self, is_on: bool) -> None:
        """Takes states only of tokens with logits. For the others, llama.cpp can then skip the
        target's last layers, which write no cells."""
        llama_cpp.llama_set_embeddings_nextn(self._target.opened.context, is_on, True)

    def target_states(self, spans: Sequence[Span]) -> States:
        """Tokens without logits get zeros."""
        counts = [
            count for span in spans for count in (len(span.tokens) - span.outputs, span.outputs)
        ]
        has_logits = np.repeat([False, True] * len(spans), counts)
        states = np.zeros((len(has_logits), self._width), np.float32)
        outputs = llama_cpp.llama_get_embeddings_nextn(self._target.opened.context)
        states[has_logits] = rows_at(outputs, sum(counts[1::2]), self._width)
        return states

    def decode(self, spans: Sequence[HeadSpan]) -> tuple[Logits, States]:
        """Every token of a draft is at the position of the first, as in the head's training."""
        plain = [Span(each.sequence, each.position - each.depth, each.tokens, 1) for each in spans]
        renamed = self._target.memory.before_pass(plain)
        return super().decode(
            [HeadSpan(*new[:3], old.states, 1) for new, old in zip(renamed, spans, strict=True)]
        )
