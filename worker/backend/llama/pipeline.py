"""Decides whether a batch may have several micro-batches, which llama.cpp pipelines across GPUs."""

import llama_cpp

from worker.backend.llama import devices
from worker.config import ModelConfig


def can_pipeline(model: llama_cpp.llama_model_p, config: ModelConfig) -> bool:
    """Returns whether one GPU can start a micro-batch while the next GPU finishes the last one.

    llama.cpp does that only if all layers and the KV cache are split by layer over several GPUs,
    with no overrides. A sliding window or a recurrent state rules it out here, since a later
    micro-batch may overwrite what a rollback needs."""
    has_all_layers = not 0 <= config.gpu_layers <= llama_cpp.llama_model_n_layer(model)
    return (
        len(devices.for_layers(config)) > 1
        and has_all_layers
        and config.offloads_kv
        and config.placement.split_mode == "layer"
        and not config.placement.overrides
        and not llama_cpp.llama_model_n_swa(model)
        and not llama_cpp.llama_model_is_recurrent(model)
        and not llama_cpp.llama_model_is_hybrid(model)
    )
