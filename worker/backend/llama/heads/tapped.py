"""Heads that read the inputs of some of the target's layers: EAGLE-3 and the DFlash family."""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from common.model_file.vocabulary import take_llama_error
from worker.backend.head import States
from worker.backend.llama.heads.base import LlamaHead, pointer_to, rows_at
from worker.backend.llama.loading import Shape
from worker.backend.protocol import Span

# llama.cpp computes these heads' logits for every row of a pass, wanted or not, and reserves
# memory for them. So their batches are small: 128 rows of 150,000 logits take 73 MiB.
_BATCH_SIZE = 128


class TappedHead(LlamaHead):
    """`head_pairing` must have checked the target, since a tap that it lacks aborts the process."""

    def _set_up(self) -> None:
        layers = llama_cpp.llama_model_target_layer_ids(self._model)
        self._layers: list[int] = layers[: llama_cpp.llama_model_target_layer_ids_n(self._model)]
        self._width = llama_cpp.llama_model_n_embd(self._model)
        self._target_width = llama_cpp.llama_model_n_embd(self._target.opened.model)

    def tap(self, is_on: bool) -> None:
        context = self._target.opened.context
        for layer in self._layers:
            if self._is_final_state(layer):
                llama_cpp.llama_set_embeddings_nextn(context, is_on, False)
            else:
                llama_cpp.llama_set_embeddings_layer_inp(context, layer, is_on)

    def target_states(self, spans: Sequence[Span]) -> States:
        """Each row joins the layers in the order in which the head names them."""
        context, count = self._target.opened.context, sum([len(span.tokens) for span in spans])
        outputs = [
            llama_cpp.llama_get_embeddings_nextn(context)
            if self._is_final_state(layer)
            else llama_cpp.llama_get_embeddings_layer_inp(context, layer)
            for layer in self._layers
        ]
        return np.hstack([rows_at(each, count, self._target_width) for each in outputs])

    def _is_final_state(self, layer: int) -> bool:
        """Whether this layer's id stands for the state that an MTP head would read."""
        return False

    def _encode(self, states: States) -> States:
        """Projects the target's states to the head's width, in a pass that writes no cells."""
        outputs = np.ones(len(states), np.int8)
        batch = llama_cpp.llama_batch(
            n_tokens=len(states), embd=pointer_to(states), logits=pointer_to(outputs)
        )
        if status := llama_cpp.llama_encode(self._context, batch):
            raise RuntimeError(f"llama_encode returned {status}: {take_llama_error()}")
        return self._own_states(len(states))

    def _own_states(self, count: int) -> States:
        return rows_at(llama_cpp.llama_get_embeddings_nextn(self._context), count, self._width)


def with_all_outputs(shape: Shape, least_rows: int = 0) -> Shape:
    """Returns a shape in which every row of a batch can have logits."""
    size = max(min(shape.max_batch_size, _BATCH_SIZE), shape.batch_ids, least_rows)
    return shape._replace(max_batch_size=size, max_outputs=size)
