"""Asks llama.cpp what a model would allocate on each device, without allocating it."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from worker.backend.llama import devices, kernels, loading
from worker.config import ModelConfig

# Bytes by use: weights that are memory-mapped, copied as they are, or repacked by Paceline's
# kernels; the KV cache; and compute buffers.
Bytes = NDArray[np.int64]
MAPPED, COPIED, REPACKED, KV, COMPUTE = range(5)

CELL_STEP = 256  # llama.cpp rounds a pool up to this
# Even a dry run allocates metadata for each cell, so sizes for more cells are extrapolated.
_MAX_DRY_CELLS = 2**18


class _Map(ctypes.Structure):
    """Room for a C++ `std::map`."""

    _fields_ = [("words", ctypes.c_size_t * 6)]


# llama.cpp has no C function for this, and the log of a dry run shows sizes of zero.
_breakdown = ctypes.CFUNCTYPE(_Map, ctypes.c_void_p)(
    ("_Z26llama_get_memory_breakdownPK13llama_context", llama_cpp.llama_cpp._lib)
)


class Footprints:
    """Sizes models by dry runs. It keeps each model open, as loading a vocabulary is slow."""

    def __init__(self) -> None:
        self._models: dict[object, llama_cpp.llama_model_p] = {}
        self._measured: dict[ModelConfig, dict[str, Bytes]] = {}

    def of(self, config: ModelConfig) -> dict[str, Bytes]:
        """Returns what the model would allocate, by device. `config.cells` must not be 0."""
        if config.cells <= _MAX_DRY_CELLS:
            sizes = self._measure(config)
        else:
            sizes = self._extrapolate(config, _MAX_DRY_CELLS // 2)
        if not loading.has_recurrent_state(self._model(config)):
            # What llama.cpp reports as KV for zero cells is tables, which count as compute.
            for device, parts in self._extrapolate(replace(config, cells=0), CELL_STEP).items():
                sizes[device][[KV, COMPUTE]] += -parts[KV], parts[KV]
        return sizes

    def trained_length(self, config: ModelConfig) -> int:
        return int(llama_cpp.llama_model_n_ctx_train(self._model(config)))

    def layers(self, config: ModelConfig) -> int:
        """The number of layers as -ngl counts them, which includes the output layer."""
        return int(llama_cpp.llama_model_n_layer(self._model(config))) + 1

    def close(self) -> None:
        while self._models:
            llama_cpp.llama_model_free(self._models.popitem()[1])

    def _model(self, config: ModelConfig) -> llama_cpp.llama_model_p:
        key = config.path, config.gpu_layers, config.devices, config.tensor_split, config.placement
        if key not in self._models:
            self._models[key] = loading.load_weights(config, is_dry=True)
        return self._models[key]

    def _extrapolate(self, config: ModelConfig, unit: int) -> dict[str, Bytes]:
        low, high = (self._measure(replace(config, cells=n * unit)) for n in (1, 2))
        steps = config.cells / unit - 1
        return {d: (low[d] + steps * (high[d] - low[d])).astype(np.int64) for d in high}

    def _measure(self, config: ModelConfig) -> dict[str, Bytes]:
        if config not in self._measured:
            self._measured[config] = self._dry_run(config)
        return {device: parts.copy() for device, parts in self._measured[config].items()}

    def _dry_run(self, config: ModelConfig) -> dict[str, Bytes]:
        model = self._model(config)
        context, shape = loading.open_context(model, config)
        sizes = sizes_of(context, config)
        llama_cpp.llama_free(context)
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        logits = 4 * shape.logit_rows * llama_cpp.llama_vocab_n_tokens(vocab)
        sizes[devices.HOST][COMPUTE] += logits
        return dict(sizes)


def sizes_of(context: llama_cpp.llama_context_p, config: ModelConfig) -> dict[str, Bytes]:
    """What a context and its model have allocated, or would have, by device."""
    sizes = defaultdict[str, Bytes](lambda: np.zeros(COMPUTE + 1, np.int64))
    for buffer_type, weights, kv, compute in _entries(_breakdown(context)):
        if shares := devices.tensor_shares(buffer_type, config):
            # A dry run gives the sum of the weights and KV, and the compute buffer that each has.
            for gpu, share in shares.items():
                sizes[gpu][[COPIED, KV, COMPUTE]] += int(share * weights), int(share * kv), compute
            continue
        device, is_plain = devices.place_of(buffer_type)
        if is_plain:
            kind = MAPPED if kernels.is_mapped(config.placement) else COPIED
        else:
            kind = REPACKED if kernels.owns(buffer_type) else COPIED
        sizes[device][[kind, KV, COMPUTE]] += weights, kv, compute
    return sizes


def _entries(breakdown: _Map) -> Iterator[list[int]]:
    """Yields a `std::map`'s entries. In libstdc++ and libc++, a node has four words and then its
    entry. The map's third word tells them apart: the root's address, or the number of entries."""
    words = breakdown.words
    is_libstdcxx = words[2] > 4096
    nodes, children = ([words[2]], slice(2, 4)) if is_libstdcxx else ([words[1]], slice(2))
    while nodes:
        if address := nodes.pop():
            node = list((ctypes.c_size_t * 8).from_address(address))
            nodes += node[children]
            yield node[4:]
