"""Multi-token prediction: a layer of the target's own architecture, trained along with it."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate

import llama_cpp
import numpy as np

from common.errors import SetupError
from worker.backend.head import HeadSpan, States
from worker.backend.llama.heads.base import LlamaHead, rows_at
from worker.backend.llama.loading import Load, Opened
from worker.backend.llama.memory import LlamaMemory
from worker.backend.protocol import Logits, Span
from worker.config import ModelConfig


class MtpHead(LlamaHead):
    name = "mtp"

    @classmethod
    def _weights(
        cls, config: ModelConfig, target: Opened, allocated: ExitStack, load: Load | None
    ) -> llama_cpp.llama_model_p:
        if config.path == target.path:
            return target.model
        return super()._weights(config, target, allocated, load)

    @classmethod
    def _adjust(cls, params: llama_cpp.llama_context_params) -> None:
        params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP

    def _set_up(self) -> None:
        self._width = llama_cpp.llama_model_n_embd_out(self._model)
        if self._width != (width := llama_cpp.llama_model_n_embd_out(self._target.opened.model)):
            raise SetupError(f"it reads states of {self._width} values, and the target has {width}")
        llama_cpp.llama_set_embeddings_nextn(self._context, True, True)
        self._gives_all_rows = False
        if self.memory and self._ignores_outputs(self.memory):
            self._gives_all_rows = True
            llama_cpp.llama_set_embeddings_nextn(self._context, True, False)

    def _ignores_outputs(self, memory: LlamaMemory) -> bool:
        """Tests whether its graph gives a state for every row, as Qwen3.5's does. Asked for those
        of the outputs, llama.cpp would then return the batch's first rows."""
        states = np.random.default_rng(0).standard_normal((2, self._width), np.float32)
        results = []
        for outputs in (1, 2) if self.max_batch_size > 1 else ():
            span = HeadSpan(0, 0, [0, 0], states, outputs)
            results.append(MtpHead.decode(self, [span])[1].copy())
            memory.truncate(0, 0)
        return bool(results) and not np.square(results[1] - results[0]).sum(axis=1).argmin()

    def tap(self, is_on: bool) -> None:
        llama_cpp.llama_set_embeddings_nextn(self._target.opened.context, is_on, False)

    def target_states(self, spans: Sequence[Span]) -> States:
        states = llama_cpp.llama_get_embeddings_nextn(self._target.opened.context)
        return rows_at(states, sum([len(span.tokens) for span in spans]), self._width).copy()

    def decode(self, spans: Sequence[HeadSpan]) -> tuple[Logits, States]:
        plain = [Span(each.sequence, each.position, each.tokens, each.outputs) for each in spans]
        logits = self._run(plain, np.concatenate([each.states for each in spans]))
        states = llama_cpp.llama_get_embeddings_nextn(self._context)
        if not (self._gives_all_rows and len(logits)):
            return logits, rows_at(states, len(logits), self._width)
        ends = list(accumulate(len(span.tokens) for span in spans))
        wanted = [end - 1 for end, span in zip(ends, spans, strict=True) if span.outputs]
        return logits, rows_at(states, ends[-1], self._width)[wanted]
