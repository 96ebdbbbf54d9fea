"""Turns a `ModelConfig` into llama.cpp's model and context: for real, or only to size them."""

import ctypes
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import llama_cpp
from gguf import GGMLQuantizationType

from common.errors import SetupError
from common.model_file.vocabulary import log_llama_errors, take_llama_error
from worker.backend.llama import kernels
from worker.backend.llama.memory import MAX_SEQUENCES
from worker.backend.llama.pipeline import can_pipeline
from worker.backend.llama.placement import place
from worker.backend.llama.windowed import MAX_WINDOWED_SEQUENCES
from worker.backend.llama.zero_pages import cleared_lazily
from worker.backend.protocol import CELL_STEP, rollback_margin
from worker.config import ModelConfig

# Each running or cached sequence takes an id. An id costs a row of logits, and in a recurrent or
# hybrid model a whole state.
_DEFAULT_SEQUENCES, _SPARE_STATES = 64, 2
_FLASH_ATTENTION = {
    "auto": llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    "on": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "off": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}

Metadata = ctypes.Array[llama_cpp.llama_model_kv_override]
Load = Callable[[ModelConfig], llama_cpp.llama_model_p]


class Shape(NamedTuple):
    cells: int
    max_batch_size: int
    max_outputs: int
    sequences: int
    batch_ids: int  # the sequence ids that a batch may use
    window_cells: int = 0  # of the windowed layers' own pool, or 0 if they have the whole pool
    # Of the batch ids, those that are no sequence's: see recurrent.py.
    checkpoints: int = 0
    spare_ids: int = 0
    rollback_states: int = 0  # as many as were asked for, or none if the architecture has none

    @property
    def logit_rows(self) -> int:
        """The size of the logits buffer. llama.cpp keeps at least a row for each batch id."""
        return max(self.max_outputs, self.batch_ids)


class Opened(NamedTuple):
    """A model's weights, with a context on them."""

    model: llama_cpp.llama_model_p
    context: llama_cpp.llama_context_p
    shape: Shape
    path: Path


def load_weights(
    config: ModelConfig, *, is_dry: bool = False, metadata: Metadata | None = None
) -> llama_cpp.llama_model_p:
    """Loads a model. With `is_dry`, neither it nor its contexts read or allocate any tensor.
    `metadata` overrides values of the file's."""
    params = llama_cpp.llama_model_default_params()
    params.load_mtp = config.loads_mtp
    if metadata:
        params.kv_overrides = metadata
    _kept_alive = place(params, config)
    if is_dry:
        params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
    model: llama_cpp.llama_model_p | None
    with kernels.loading(config.placement, config.threads):
        model = llama_cpp.llama_model_load_from_file(os.fsencode(config.path), params)
    if model is None:
        raise SetupError(f"cannot load {config.path}: {take_llama_error()}", config.path)
    return model


def has_recurrent_state(model: llama_cpp.llama_model_p) -> bool:
    return bool(llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model))


def open_context(
    model: llama_cpp.llama_model_p, config: ModelConfig
) -> tuple[llama_cpp.llama_context_p, Shape]:
    cells = config.cells or llama_cpp.llama_model_n_ctx_train(model)
    # Most passes stay within one micro-batch. llama.cpp would split a larger one, and a
    # sliding-window cache may then drop cells that a rollback still needs.
    max_batch_size = min(config.batch_size, config.micro_batch_size, cells)
    sequences = max(min(_wanted_sequences(model, config), max_batch_size), config.sequences)
    max_outputs = min(config.max_outputs, max_batch_size)
    shape = Shape(cells, max_batch_size, max_outputs, sequences, batch_ids=sequences)
    if has_recurrent_state(model):
        shape = _with_state_ids(shape, model, config)
    shape = _with_window_pool(shape, model, config)
    if config.sequences > max_batch_size:
        raise SetupError(
            f"-np {config.sequences} needs a token in the batch and a cell for each slot, but the "
            f"smallest of -c, -b and -ub is {max_batch_size}"
        )
    params = context_params(config, shape)
    if has_recurrent_state(model):
        # llama.cpp aborts unless a micro-batch is longer than a token and its longest draft.
        params.n_rs_seq = max(min(config.rollback_states, max_batch_size - 2), 0)
    if can_pipeline(model, config):  # only a prefill is then larger than a micro-batch
        params.n_batch = min(config.batch_size, cells)
        shape = shape._replace(max_batch_size=params.n_batch)
    context = init_context(model, params, config)
    shape = shape._replace(rollback_states=llama_cpp.llama_n_rs_seq(context))
    if 0 < shape.checkpoints == config.checkpoints < config.sequences and not shape.rollback_states:
        llama_cpp.llama_free(context)  # only a context tells that an architecture has none
        return open_context(model, replace(config, checkpoints=config.sequences))
    return context, shape


def context_params(config: ModelConfig, shape: Shape) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_ctx = shape.cells
    params.n_batch = params.n_ubatch = shape.max_batch_size
    params.n_seq_max = shape.batch_ids
    params.n_outputs_max = shape.logit_rows
    params.n_threads = config.threads
    params.n_threads_batch = config.batch_threads or config.threads
    params.offload_kqv = config.offloads_kv
    for name, value in config.rope:
        setattr(params, name, value)
    params.flash_attn_type = _FLASH_ATTENTION[config.flash_attention]
    params.type_k = GGMLQuantizationType[config.key_type.upper()]
    params.type_v = GGMLQuantizationType[config.value_type.upper()]
    # Without this, a batch of unequal spans takes several passes over the weights.
    params.kv_unified = True
    params.swa_full = not shape.window_cells
    return params


def init_context(
    model: llama_cpp.llama_model_p, params: llama_cpp.llama_context_params, config: ModelConfig
) -> llama_cpp.llama_context_p:
    log_llama_errors()  # or an earlier one would pass for the cause of a failure
    with cleared_lazily():
        context: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(model, params)
    if context is None:
        raise SetupError(
            f"cannot make a KV pool of {params.n_ctx} cells for {config.path}: "
            f"{take_llama_error()}",
            config.path,
        )
    can_generate = llama_cpp.llama_get_memory(context) and llama_cpp.llama_model_has_decoder(model)
    if not (can_generate or config.embedding):
        llama_cpp.llama_free(context)
        raise SetupError(f"{config.path} is not a model that generates text", config.path)
    return context


def apply_adapters(
    model: llama_cpp.llama_model_p, context: llama_cpp.llama_context_p, config: ModelConfig
) -> None:
    """Loads and applies the LoRA adapters. llama.cpp frees them with the model."""
    adapters = []
    for path, _ in config.adapters:
        adapters.append(llama_cpp.llama_adapter_lora_init(model, os.fsencode(path)))
        if not adapters[-1]:
            raise SetupError(f"cannot apply the adapter {path}: {take_llama_error()}", path)
    handles = (llama_cpp.llama_adapter_lora_p_ctypes * len(adapters))(*adapters)
    scales = (ctypes.c_float * len(adapters))(*(scale for _, scale in config.adapters))
    llama_cpp.llama_set_adapters_lora(context, handles, len(adapters), scales)


def _with_state_ids(shape: Shape, model: llama_cpp.llama_model_p, config: ModelConfig) -> Shape:
    """Adds the ids that a recurrent model uses beside its sequences'. Where ids are short, the
    prompt cache goes without."""
    slots, most = config.sequences, min(shape.max_batch_size, MAX_SEQUENCES)
    spare = int(llama_cpp.llama_model_is_recurrent(model) and 1 < slots < most)
    checkpoints = max(min(config.checkpoints, most - slots - spare), 0)
    sequences = max(min(shape.sequences, most - spare - checkpoints), slots)
    ids = sequences + checkpoints + spare
    return shape._replace(
        sequences=sequences, batch_ids=ids, checkpoints=checkpoints, spare_ids=spare
    )


def _with_window_pool(shape: Shape, model: llama_cpp.llama_model_p, config: ModelConfig) -> Shape:
    """Gives sliding-window layers a pool of their own, if that is smaller than the whole one.
    llama.cpp makes it a window for each batch id, plus a batch, and cannot shift its cells."""
    window, slots = llama_cpp.llama_model_n_swa(model), config.sequences
    if not window or config.swa_full or config.shifts_cells:
        return shape
    small = shape
    if not has_recurrent_state(model):
        ids = slots + math.ceil(slots * rollback_margin(window) / window)
        if ids > min(MAX_WINDOWED_SEQUENCES, shape.max_batch_size):
            return shape
        sequences = min(max(shape.sequences, ids), MAX_WINDOWED_SEQUENCES)
        small = shape._replace(sequences=sequences, batch_ids=ids)
    cells = math.ceil((window * small.batch_ids + shape.max_batch_size) / CELL_STEP) * CELL_STEP
    return small._replace(window_cells=cells) if cells < shape.cells else shape


def _wanted_sequences(model: llama_cpp.llama_model_p, config: ModelConfig) -> int:
    slots = config.sequences
    if not config.caches_prompts:
        return slots
    if has_recurrent_state(model):
        snapshots = slots + _SPARE_STATES if config.snapshots is None else config.snapshots
        return min(slots + snapshots, MAX_SEQUENCES)
    # With a sliding window, half of the ids are shadow ids: see LlamaMemory.
    most = MAX_SEQUENCES // 2 if llama_cpp.llama_model_n_swa(model) else MAX_SEQUENCES
    return min(max(2 * slots, _DEFAULT_SEQUENCES), most)
