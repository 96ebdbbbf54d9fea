"""Asks llama.cpp what a model would allocate on each device, without allocating it."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from worker.backend.llama import cpp_map, devices, embedder, kernels, loading, mtmd
from worker.backend.protocol import CELL_STEP
from worker.config import EXPERTS, ModelConfig, ProjectorConfig

# Bytes by use: weights that are memory-mapped, copied as they are, or repacked by Paceline's
# kernels; the KV cache; and compute buffers.
Bytes = NDArray[np.int64]
MAPPED, COPIED, REPACKED, KV, COMPUTE = range(5)
WEIGHTS = slice(KV)

# Even a dry run allocates metadata for each cell, so sizes for more cells are extrapolated.
_MAX_DRY_CELLS = 2**18


class Layers(NamedTuple):
    """Bytes by layer, as -ngl counts them: the last is the output layer."""

    weights: tuple[int, ...]
    experts: tuple[int, ...]  # the part of those that -ncmoe would move


# llama.cpp has no C function for this, and the log of a dry run shows sizes of zero.
_breakdown = ctypes.CFUNCTYPE(cpp_map.Map, ctypes.c_void_p)(
    ("_Z26llama_get_memory_breakdownPK13llama_context", llama_cpp.llama_cpp._lib)
)


class Beside(Hashable, Protocol):
    """Something that can be sized only beside a model's context, as a trained head."""

    def dry_run(self, opened: loading.Opened, load: loading.Load) -> dict[str, Bytes]:
        """`opened` is the model. `load` makes a dry load of other weights."""


class Footprints:
    """Sizes models by dry runs, and remembers the results."""

    def __init__(self) -> None:
        self._models: dict[tuple[object, ...], llama_cpp.llama_model_p] = {}
        self._measured: dict[tuple[ModelConfig, Beside | None], dict[str, Bytes]] = {}
        self._projectors: dict[tuple[ProjectorConfig, str], dict[str, Bytes]] = {}
        self._headers: dict[Path, GgufHeader] = {}

    @property
    def dry_runs(self) -> int:
        return len(self._measured)

    def measure(self, config: ModelConfig, beside: Beside | None = None) -> dict[str, Bytes]:
        """Returns what the model would allocate by device, or else what `beside` would add.
        `config.cells` must not be 0."""
        if config.cells <= _MAX_DRY_CELLS:
            return self._measure(config, beside)
        return self._extrapolate(config, _MAX_DRY_CELLS // 2, beside)

    def of(self, config: ModelConfig) -> dict[str, Bytes]:
        """Like `measure`, for a table that people read. It takes two more dry runs."""
        sizes = self.measure(config)
        if not self.is_recurrent(config):
            # What llama.cpp reports as KV for zero cells is tables, which count as compute.
            linear = replace(config, cells=0, swa_full=True)  # a window's own pool does not grow
            for device, parts in self._extrapolate(linear, CELL_STEP).items():
                sizes[device][[KV, COMPUTE]] += -parts[KV], parts[KV]
        return sizes

    def projector(self, config: ProjectorConfig, target: ModelConfig) -> dict[str, Bytes]:
        if (key := (config, mtmd.device_of(config, target))) not in self._projectors:
            self._projectors[key] = _projector_sizes(config, target)
        return {device: parts.copy() for device, parts in self._projectors[key].items()}

    def trained_length(self, config: ModelConfig) -> int:
        return int(llama_cpp.llama_model_n_ctx_train(self._model(config)))

    def is_recurrent(self, config: ModelConfig) -> bool:
        return loading.has_recurrent_state(self._model(config))

    def shape(self, config: ModelConfig) -> loading.Shape:
        """What a context would have room for, with no more cells than a dry run takes."""
        config = replace(config, cells=min(config.cells, _MAX_DRY_CELLS))
        with kernels.loading(config.placement, config.threads):
            context, shape = loading.open_context(self._model(config), config)
        llama_cpp.llama_free(context)
        return shape

    def layers(self, config: ModelConfig) -> Layers:
        """The weights that follow their layer to a GPU, which those that -ot places do not."""
        if config.path not in self._headers:
            self._headers[config.path] = GgufHeader.read_shards(config.path)
        header = self._headers[config.path]
        sizes = {tensor.name: tensor.size for tensor in header.tensors}
        # Layers for multi-token prediction come last. -ngl counts them, loaded or not.
        trunk = llama_cpp.llama_model_n_layer(self._model(config))
        count = max(header.parameter("block_count", 0), trunk)
        loaded = count if config.loads_mtp else trunk
        weights, experts = [0] * (count + 1), [0] * (count + 1)
        placed = [re.compile(pattern) for pattern, _ in config.placement.overrides]
        output = "output.weight" if "output.weight" in sizes else "token_embd.weight"
        for name, size in sizes.items():
            block = re.match(r"blk\.(\d+)\.", name)
            if any(pattern.search(name) for pattern in placed):
                continue
            if name == output:
                weights[-1] += size
            elif block and (layer := int(block[1])) < loaded:
                weights[layer] += size
                experts[layer] += size * bool(re.search(EXPERTS, name))
        return Layers(tuple(weights), tuple(experts))

    def close(self) -> None:
        while self._models:
            llama_cpp.llama_model_free(self._models.popitem()[1])

    def _model(self, config: ModelConfig) -> llama_cpp.llama_model_p:
        key = config.path, config.loads_mtp, *config.weights_placement.values()
        if key not in self._models:
            known = (model for other, model in self._models.items() if other[0] == config.path)
            overrides = _without_vocabulary(earlier) if (earlier := next(known, None)) else None
            self._models[key] = loading.load_weights(config, is_dry=True, metadata=overrides)
        return self._models[key]

    def _extrapolate(
        self, config: ModelConfig, unit: int, beside: Beside | None = None
    ) -> dict[str, Bytes]:
        low, high = (self._measure(replace(config, cells=n * unit), beside) for n in (1, 2))
        steps = config.cells / unit - 1
        return {d: (low[d] + steps * (high[d] - low[d])).astype(np.int64) for d in high}

    def _measure(self, config: ModelConfig, beside: Beside | None) -> dict[str, Bytes]:
        if (key := (config, beside)) not in self._measured:
            self._measured[key] = self._dry_run(config, beside)
        return {device: parts.copy() for device, parts in self._measured[key].items()}

    def _dry_run(self, config: ModelConfig, beside: Beside | None) -> dict[str, Bytes]:
        model = self._model(config)
        open_context = embedder.open_context if config.embedding else loading.open_context
        # The kernels are on or off for the whole process, and another dry load may have switched.
        with kernels.loading(config.placement, config.threads):
            opened = loading.Opened(model, *open_context(model, config), config.path)
        try:
            return beside.dry_run(opened, self._model) if beside else total(opened, config)
        finally:
            llama_cpp.llama_free(opened.context)


def total(opened: loading.Opened, config: ModelConfig) -> dict[str, Bytes]:
    """Like `sizes_of`, with the buffer of logits that llama.cpp leaves out of its account."""
    sizes, vocab = sizes_of(opened.context, config), llama_cpp.llama_model_get_vocab(opened.model)
    assert vocab is not None
    logits = opened.shape.logit_rows * llama_cpp.llama_vocab_n_tokens(vocab)
    sizes[devices.HOST][COMPUTE] += 4 * logits
    return dict(sizes)


def _projector_sizes(config: ProjectorConfig, target: ModelConfig) -> dict[str, Bytes]:
    """The cache of encoded tiles counts as compute. A projector that no flag has named takes
    nothing if it cannot be loaded, since the worker then does without it."""
    sizes = defaultdict[str, Bytes](lambda: np.zeros(COMPUTE + 1, np.int64))
    try:
        totals = mtmd.needs_of(config, target).sizes
    except SetupError:
        if config.is_named:
            raise
        return {}
    sizes[devices.HOST][COMPUTE] = config.cache_bytes
    for device, total in totals.items():
        sizes[device][COMPUTE] += total
    device = mtmd.device_of(config, target)
    weights = sum(tensor.size for tensor in GgufHeader.read(config.path).tensors)
    weights = min(weights, totals[device])
    sizes[device][[COPIED, COMPUTE]] += weights, -weights
    return dict(sizes)


def _without_vocabulary(model: llama_cpp.llama_model_p) -> loading.Metadata:
    """Overrides that give the model's file blank tokens. Building its tokenizer would take most of
    each dry load."""
    architecture = ctypes.create_string_buffer(64)
    llama_cpp.llama_model_meta_val_str(model, b"general.architecture", architecture, 64)
    vocab = llama_cpp.llama_model_get_vocab(model)
    assert vocab is not None
    overrides = (llama_cpp.llama_model_kv_override * 3)()  # an empty key ends the list
    kind, size, _ = overrides
    kind.tag, kind.key = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR, b"tokenizer.ggml.model"
    kind.value.val_str = b"none"  # type: ignore[union-attr]
    size.tag, size.key = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, architecture.value + b".vocab_size"
    size.value.val_i64 = llama_cpp.llama_vocab_n_tokens(vocab)  # type: ignore[union-attr]
    return overrides


def sizes_of(context: llama_cpp.llama_context_p, config: ModelConfig) -> dict[str, Bytes]:
    """What a context and its model have allocated, or would have, by device."""
    sizes = defaultdict[str, Bytes](lambda: np.zeros(COMPUTE + 1, np.int64))
    for buffer_type, weights, kv, compute in cpp_map.entries(_breakdown(context), 4):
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


def compute_bytes(context: llama_cpp.llama_context_p) -> int:
    """The size of a context's compute buffers, on all devices."""
    return sum([compute for *_, compute in cpp_map.entries(_breakdown(context), 4)])
