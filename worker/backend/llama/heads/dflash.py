"""DFlash and its variants, which draft a block of tokens in one pass.

The head's cells are projections of the target's states. Its pass takes the newest token and then
mask tokens, which attend to those cells and to each other.
"""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from common.model_file.gguf_header import GgufHeader
from worker.backend.head import Block, HeadSpan
from worker.backend.llama.heads.base import metadata, pointer_to
from worker.backend.llama.heads.tapped import TappedHead, with_all_outputs
from worker.backend.llama.loading import Shape
from worker.backend.llama.memory import LlamaMemory
from worker.backend.protocol import Logits, Span
from worker.config import ModelConfig

_MAX_BLOCK_ROWS = 512  # in one pass; beyond it, blocks get shorter or take several
_M_ROPE_AXES = np.array([[1], [1], [1], [0]], np.int32)  # a text position is (p, p, p, 0)


class DflashHead(TappedHead):
    name = "dflash"
    memory: LlamaMemory

    @classmethod
    def _shape(
        cls, model: llama_cpp.llama_model_p, config: ModelConfig, target: Shape, max_length: int
    ) -> Shape:
        rows = cls._block_rows(model, max_length)
        shape = super()._shape(model, config, target, rows - 1)
        return with_all_outputs(shape, max(min(config.sequences * rows, _MAX_BLOCK_ROWS), rows))

    @classmethod
    def _block_rows(cls, model: llama_cpp.llama_model_p, length: int) -> int:
        """The most rows that a block needs for drafts of up to this length."""
        return min(length + 1, block_size(model))

    def _set_up(self) -> None:
        super()._set_up()
        self._block_size = block_size(self._model)
        self._first_draft_row = int(not self._drafts_from_anchor())
        self.max_length = min(self.max_length, self._block_size - self._first_draft_row)
        self._mask = llama_cpp.llama_vocab_mask(llama_cpp.llama_model_get_vocab(self._model))
        self._scale = float(metadata(self._model, "dflash.logit_scale") or 0) or 1.0
        self._cap = float(metadata(self._model, "dflash.final_logit_softcapping") or 0)
        is_causal = metadata(self._model, "dflash.attention.causal") == "true"
        llama_cpp.llama_set_causal_attn(self._context, is_causal)

    def _drafts_from_anchor(self) -> bool:
        return False

    def write(self, spans: Sequence[HeadSpan]) -> None:
        plain = [Span(*span[:3], 0) for span in spans]
        states = np.concatenate([span.states for span in spans])
        # A batch without tokens must spell out every axis of its positions.
        steps = [np.arange(len(span.tokens), dtype=np.int32) + span.position for span in spans]
        positions = _M_ROPE_AXES * np.concatenate(steps)
        filled = llama_cpp.llama_batch.from_buffer_copy(self._batch.fill(plain))
        filled.token, filled.embd, filled.pos = map(pointer_to, (None, states, positions))
        self._decode(filled, plain)

    def draft(self, anchors: Sequence[HeadSpan], length: int) -> list[Block]:
        rows = self.rows(length)
        count, blocks = self.max_batch_size // rows, []
        for start in range(0, len(anchors), count):
            some = anchors[start : start + count]
            blocks += self._run_blocks(some, rows, is_last=start + count >= len(anchors))
            for anchor in some:
                self.memory.truncate(anchor.sequence, anchor.position)
        return blocks

    def rows(self, length: int) -> int:
        return self._first_draft_row + length

    def _masked(self, anchors: Sequence[HeadSpan], rows: int, outputs: int) -> list[Span]:
        masks = [self._mask] * (rows - 1)
        return [Span(*each[:2], [*each.tokens, *masks], outputs) for each in anchors]

    def _run_blocks(self, anchors: Sequence[HeadSpan], rows: int, is_last: bool) -> list[Block]:
        """Unless this is the last pass, the blocks get a copy of its outputs."""
        logits = self._run(self._masked(anchors, rows, outputs=rows))
        confidences = self._confidences(len(logits))
        logits = logits if is_last else logits.copy()

        def block(first: int) -> Block:
            def after(drafted: Sequence[int]) -> tuple[Logits, float | None]:
                row = first + len(drafted)
                return self._as_target(logits[row]), confidences[row]

            return after

        return [block(first) for first in range(self._first_draft_row, len(logits), rows)]

    def _confidences(self, count: int) -> Sequence[float | None]:
        return [None] * count

    def _as_target(self, logits: Logits) -> Logits:
        """Scales and caps logits as the target does, which llama.cpp leaves out here. The best
        token stays the same, but a sampled one agrees with the target's more often."""
        if self._cap:
            capped: Logits = self._cap * np.tanh(logits * (self._scale / self._cap))
            return capped
        return logits if self._scale == 1 else logits * self._scale


class DsparkHead(DflashHead):
    """Biases each row's logits by the best token of the row before it, inside llama.cpp's graph.
    Most of these heads also estimate each token's chance of acceptance."""

    name = "dspark"

    def _set_up(self) -> None:
        super()._set_up()
        llama_cpp.llama_set_embeddings_nextn(self._context, True, True)
        # Older files do not say in their metadata that they lack the estimator.
        tensors = GgufHeader.read_shards(self._config.path).tensors
        self._has_confidences = any(each.name == "conf_proj.weight" for each in tensors)

    def _drafts_from_anchor(self) -> bool:
        return metadata(self._model, "dflash.sample_from_anchor") != "false"

    def _confidences(self, count: int) -> Sequence[float | None]:
        if not self._has_confidences:
            return super()._confidences(count)
        return [float(value) for value in self._own_states(count)[:, 0]]


def block_size(model: llama_cpp.llama_model_p) -> int:
    """The rows of the blocks that it was trained on. The default is llama.cpp's."""
    return int(metadata(model, "dflash.block_size") or 16)
