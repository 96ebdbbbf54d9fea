"""A llama.cpp model and its context, behind the `Model` protocol."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from common.errors import SetupError
from common.vocabulary import take_llama_error
from worker.config import ModelConfig
from worker.llama import devices
from worker.model import Logits, Span

_FLASH_ATTENTION = {
    "auto": llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    "on": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "off": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


class LlamaModel:
    def __init__(self, config: ModelConfig) -> None:
        gpus = devices.select(config.devices)
        self._model = _load_weights(config, gpus)
        vocab = llama_cpp.llama_model_get_vocab(self._model)
        assert vocab is not None
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        self.trained_length: int = llama_cpp.llama_model_n_ctx_train(self._model)
        self.cells = config.cells or self.trained_length
        # A pass stays within one micro-batch. llama.cpp would split a larger one, and a
        # sliding-window cache may then drop cells that a rollback still needs.
        self.max_rows = min(config.batch_size, config.micro_batch_size, self.cells)
        self.max_outputs = min(config.max_outputs, self.max_rows)
        # A recurrent state has no cells to drop, so a rejected token could not be taken back.
        self.can_roll_back = not (
            llama_cpp.llama_model_is_recurrent(self._model)
            or llama_cpp.llama_model_is_hybrid(self._model)
        )
        self.device_names = list(gpus) if gpus and config.gpu_layers else ["CPU"]
        self._context = self._open_context(config)
        memory = llama_cpp.llama_get_memory(self._context)
        if memory is None or not llama_cpp.llama_model_has_decoder(self._model):
            raise SetupError(f"{config.path} is not a model that generates text")
        self._memory = memory
        self._batch = _Batch(self.max_rows)
        # All that the speed of a pass depends on.
        file = config.path.stat()
        build = llama_cpp.llama_print_system_info(), Path(llama_cpp.__file__).stat().st_mtime_ns
        self.setup = ascii((config, file.st_size, file.st_mtime_ns, devices.hardware(), build))

    def _open_context(self, config: ModelConfig) -> llama_cpp.llama_context_p:
        if config.sequences > self.max_rows:
            raise SetupError(
                f"-np {config.sequences} needs a row and a cell for each slot, but the smallest "
                f"of -c, -b and -ub is {self.max_rows}"
            )
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = self.cells
        params.n_batch = params.n_ubatch = self.max_rows
        params.n_outputs_max = self.max_outputs
        params.n_seq_max = config.sequences
        params.n_threads = params.n_threads_batch = config.threads
        params.flash_attn_type = _FLASH_ATTENTION[config.flash_attention]
        params.type_k = GGMLQuantizationType[config.key_type.upper()]
        params.type_v = GGMLQuantizationType[config.value_type.upper()]
        # Without this, a batch of unequal spans takes several passes over the weights.
        params.kv_unified = True
        context: llama_cpp.llama_context_p | None
        context = llama_cpp.llama_init_from_model(self._model, params)
        if context is None:
            raise SetupError(
                f"cannot make a KV pool of {self.cells} cells for {config.path}: "
                f"{take_llama_error()}"
            )
        return context

    def decode(self, spans: Sequence[Span]) -> Logits:
        status = llama_cpp.llama_decode(self._context, self._batch.fill(spans))
        if status != 0:
            raise RuntimeError(f"llama_decode returned {status}: {take_llama_error()}")
        # A GPU pass is asynchronous. Waiting here keeps the timing of a pass honest.
        llama_cpp.llama_synchronize(self._context)
        shape = (sum(span.outputs for span in spans), self.vocabulary_size)
        if not shape[0]:
            return np.empty(shape, np.float32)
        logits: Logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
        return logits

    def truncate(self, sequence: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1):
            raise RuntimeError(f"llama.cpp cannot cut sequence {sequence} to {length} tokens")

    def length(self, sequence: int) -> int:
        """A sequence's length by llama.cpp's own account."""
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)


def _load_weights(config: ModelConfig, gpus: dict[str, int]) -> llama_cpp.llama_model_p:
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = config.gpu_layers
    handles = (ctypes.c_void_p * (len(gpus) + 1))(*gpus.values(), None)
    if config.devices is not None:
        params.devices = ctypes.cast(handles, ctypes.c_void_p)
    if config.tensor_split is not None:
        # As in llama-server, a split means nothing to a build with no GPU.
        if gpus and len(config.tensor_split) > len(gpus):
            raise SetupError(
                f"-ts has {len(config.tensor_split)} parts, but the devices are: {', '.join(gpus)}"
            )
        limit = llama_cpp.llama_max_devices()
        params.tensor_split = (ctypes.c_float * limit)(*config.tensor_split[:limit])
    model: llama_cpp.llama_model_p | None
    model = llama_cpp.llama_model_load_from_file(os.fsencode(config.path), params)
    if model is None:
        raise SetupError(f"cannot load {config.path}: {take_llama_error()}")
    return model


class _Batch:
    """A `llama_batch` over NumPy arrays, so that a span is written by slices."""

    def __init__(self, rows: int) -> None:
        self._tokens = np.zeros(rows, np.int32)
        self._positions = np.zeros(rows, np.int32)
        self._sequences = np.zeros(rows, np.int32)
        self._wants_logits = np.zeros(rows, np.int8)
        self._ones = np.ones(rows, np.int32)
        self._steps = np.arange(rows, dtype=np.int32)
        # llama.cpp takes a list of sequence ids for each row. Each list here has one entry.
        self._lists = self._sequences.ctypes.data + 4 * np.arange(rows, dtype=np.uintp)
        int32_pointer = ctypes.POINTER(ctypes.c_int32)
        self._struct = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(int32_pointer),
            pos=self._positions.ctypes.data_as(int32_pointer),
            n_seq_id=self._ones.ctypes.data_as(int32_pointer),
            seq_id=self._lists.ctypes.data_as(ctypes.POINTER(int32_pointer)),
            logits=self._wants_logits.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(self, spans: Sequence[Span]) -> llama_cpp.llama_batch:
        end = 0
        for span in spans:
            start, end = end, end + len(span.tokens)
            self._tokens[start:end] = span.tokens
            self._positions[start:end] = self._steps[: end - start] + span.position
            self._sequences[start:end] = span.sequence
            self._wants_logits[start:end] = 0
            self._wants_logits[end - span.outputs : end] = 1
        self._struct.n_tokens = end
        return self._struct
