"""Tells llama.cpp where a model's tensors go, and how they are read."""

import ctypes
import functools
import logging
from typing import Any

import llama_cpp

from common.errors import SetupError
from worker.backend.llama import devices, kernels
from worker.config import ModelConfig

_SPLIT_MODES = {
    "none": llama_cpp.LLAMA_SPLIT_MODE_NONE,
    "layer": llama_cpp.LLAMA_SPLIT_MODE_LAYER,
    "row": llama_cpp.LLAMA_SPLIT_MODE_ROW,
    "tensor": llama_cpp.LLAMA_SPLIT_MODE_TENSOR,
}
# By whether weights are mapped, and whether they are locked.
_LOAD_MODES = {
    (True, False): llama_cpp.LLAMA_LOAD_MODE_AUTO,
    (True, True): llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
    (False, False): llama_cpp.LLAMA_LOAD_MODE_NONE,
    (False, True): llama_cpp.LLAMA_LOAD_MODE_MLOCK,
}

log = logging.getLogger(__name__)


class _Override(ctypes.Structure):
    _fields_ = [("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p)]


def place(params: llama_cpp.llama_model_params, config: ModelConfig) -> Any:
    """Writes a model's placement into `params`. Returns objects that must outlive the load."""
    placement, gpus = config.placement, devices.for_layers(config)
    # Left to choose, llama.cpp would open a context on every GPU, and not see the remote ones.
    handles = (ctypes.c_void_p * (len(gpus) + 1))(*gpus.values(), None)
    params.devices = ctypes.cast(handles, ctypes.c_void_p)  # type: ignore[assignment]
    params.n_gpu_layers = config.gpu_layers
    params.split_mode = _split_mode(config, gpus)
    # As in llama-server, a split means nothing with no GPU, or under -sm none.
    if config.tensor_split and gpus and placement.split_mode != "none":
        if len(config.tensor_split) > len(gpus):
            raise SetupError(
                f"-ts has {len(config.tensor_split)} parts, but the devices are: {', '.join(gpus)}"
            )
        limit = llama_cpp.llama_max_devices()
        params.tensor_split = (ctypes.c_float * limit)(*config.tensor_split[:limit])
    params.load_mode = _LOAD_MODES[kernels.is_mapped(placement), placement.is_locked]
    params.use_extra_bufts = placement.repacks
    # A GPU's host buffer comes before the kernels' in llama.cpp's list, and would take the tensors
    # that -cmoe or -ot send to the CPU. Without it they decode faster, but the GPU no longer
    # borrows them for a prefill.
    has_cpu_override = any(name.upper() == devices.HOST for _, name in placement.overrides)
    params.no_host = has_cpu_override and kernels.in_use(placement)
    # llama.cpp would load such a tensor, and then abort for want of a backend to compute with it.
    named = devices.select(name for _, name in placement.overrides if name.upper() != devices.HOST)
    if strays := [name for name in named if name not in gpus]:
        own = ", ".join([*gpus, devices.HOST])
        raise SetupError(f"-ot names {strays[0]}, but the model's devices are: {own}")
    overrides = [
        _Override(pattern.encode(), devices.buffer_type(name))
        for pattern, name in placement.overrides
    ]
    array = (_Override * (len(overrides) + 1))(*overrides)
    if overrides:
        params.tensor_buft_overrides = ctypes.cast(array, ctypes.c_void_p)  # type: ignore[assignment]
    return handles, overrides, array


def _split_mode(config: ModelConfig, gpus: dict[str, int]) -> int:
    """llama.cpp's number for the split mode. One GPU, or none, has nothing to split."""
    mode = config.placement.split_mode if len(gpus) > 1 else "none"
    if mode == "row" and not all(map(devices.can_split_rows, gpus.values())):
        _warn_of_rows()
        mode = "layer"
    return int(_SPLIT_MODES[mode])


@functools.cache
def _warn_of_rows() -> None:
    log.warning("these GPUs lack -sm row, so layers are split; -sm tensor has taken its place")
