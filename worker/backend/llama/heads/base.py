"""What every head on llama.cpp has: a context beside the target's, and batches with states."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from worker.backend.head import States
from worker.backend.llama import batch, footprint, loading, remote_graphs
from worker.backend.llama.loading import Load, Opened, Shape
from worker.backend.llama.memory import LlamaMemory
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import CELL_STEP, Limits, Logits, Span
from worker.config import ModelConfig


class LlamaHead:
    """A subclass adds the methods of `ChainHead` or `BlockHead`."""

    name: str

    def __init__(self, config: ModelConfig, target: LlamaModel, max_length: int) -> None:
        """`max_length` is the longest draft that will be asked for. Close it before its target."""
        self.max_length, self._target, self._config = max_length, target, config
        with ExitStack() as allocated, remote_graphs.without_graph_reuse():
            allocated.callback(remote_graphs.rebuild_graphs)
            self._model, self._context, shape, _ = self.open(
                config, target.opened, max_length, allocated
            )
            size = partial(footprint.compute_bytes, self._context)
            allocated.enter_context(remote_graphs.tracked(self._context, size, reuses_graphs=False))
            self.max_batch_size = shape.max_batch_size
            self._batch = batch.Batch(shape.max_batch_size)
            window = llama_cpp.llama_model_n_swa(self._model)
            limits = Limits(shape.sequences, None, window, self._can_shift())
            self.memory: LlamaMemory | None = LlamaMemory(self._context, limits, is_dense=False)
            self._set_up()
            self.allocated = footprint.sizes_of(self._context, config)
            self._allocated = allocated.pop_all()

    @classmethod
    def open(
        cls,
        config: ModelConfig,
        target: Opened,
        max_length: int,
        allocated: ExitStack,
        load: Load | None = None,
    ) -> Opened:
        """Loads the head's weights and makes its context. `allocated` frees them. A dry run gives
        its own way to `load` weights, and keeps those."""
        model = cls._weights(config, target, allocated, load)
        shape = cls._shape(model, config, target.shape, max_length)
        params = loading.context_params(config, shape)
        params.ctx_other = target.context
        cls._adjust(params)
        context = loading.init_context(model, params, config)
        allocated.callback(llama_cpp.llama_free, context)
        return Opened(model, context, shape, config.path)

    @classmethod
    def _weights(
        cls, config: ModelConfig, target: Opened, allocated: ExitStack, load: Load | None
    ) -> llama_cpp.llama_model_p:
        config = replace(config, loads_mtp=True)
        if load:
            return load(config)
        model = loading.load_weights(config)
        allocated.callback(llama_cpp.llama_model_free, model)
        return model

    @classmethod
    def _shape(
        cls, model: llama_cpp.llama_model_p, config: ModelConfig, target: Shape, max_length: int
    ) -> Shape:
        """A head has a cell for each of the target's, and for its own drafts."""
        slots = config.sequences
        cells = target.cells + target.sequences + slots * (max_length + 1)
        batch_size = max(min(target.max_batch_size, config.micro_batch_size), target.sequences)
        return Shape(cells + -cells % CELL_STEP, batch_size, max(slots, 2), *[target.sequences] * 2)

    @classmethod
    def _adjust(cls, params: llama_cpp.llama_context_params) -> None:
        """Sets what this kind of head needs in its context's parameters."""

    def _set_up(self) -> None:
        """Is called once the context exists. It may raise a `SetupError`."""

    def _can_shift(self) -> bool:
        memory = llama_cpp.llama_get_memory(self._context)
        assert memory is not None
        return self._target.memory.limits.can_shift and llama_cpp.llama_memory_can_shift(memory)

    def _run(self, spans: Sequence[Span], states: States | None = None) -> Logits:
        """Runs one pass, with a row of `states` beside each token."""
        filled = self._batch.fill(spans)
        filled.embd = pointer_to(states)
        self._decode(filled, spans)
        outputs = sum([span.outputs for span in spans])
        logits = llama_cpp.llama_get_logits(self._context) if outputs else None
        return rows_at(logits, outputs, self._target.vocabulary_size)

    def _decode(self, filled: llama_cpp.llama_batch, spans: Sequence[Span]) -> None:
        batch.decode(self._context, filled)
        if self.memory:
            self.memory.after_pass(spans)

    def close(self) -> None:
        self._allocated.close()


def rows_at(data: "ctypes._Pointer[ctypes.c_float] | None", count: int, width: int) -> States:
    """Returns a view of llama.cpp's output, which the next pass overwrites."""
    if not count:
        return np.empty((0, width), np.float32)
    if not data:
        raise RuntimeError("llama.cpp gave no hidden states")
    rows: States = np.ctypeslib.as_array(data, (count, width))
    return rows


def pointer_to(array: NDArray[Any] | None) -> Any:
    if array is None:
        return None
    return array.ctypes.data_as(ctypes.POINTER(np.ctypeslib.as_ctypes_type(array.dtype)))


def metadata(model: llama_cpp.llama_model_p, key: str) -> str:
    """Returns a short value of the file's as llama.cpp prints it, or "" if it is missing."""
    text = ctypes.create_string_buffer(64)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), text, len(text))
    return text.value.decode()
