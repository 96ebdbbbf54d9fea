"""Tells llama.cpp where a model's tensors go, and how they are read."""

import ctypes
from typing import Any

import llama_cpp

from common.errors import SetupError
from worker.backend.llama import devices, kernels
from worker.config import Placement

_SPLIT_MODES = {
    "none": llama_cpp.LLAMA_SPLIT_MODE_NONE,
    "layer": llama_cpp.LLAMA_SPLIT_MODE_LAYER,
    "row": llama_cpp.LLAMA_SPLIT_MODE_ROW,
}
# By whether weights are mapped, and whether they are locked.
_LOAD_MODES = {
    (True, False): llama_cpp.LLAMA_LOAD_MODE_AUTO,
    (True, True): llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
    (False, False): llama_cpp.LLAMA_LOAD_MODE_NONE,
    (False, True): llama_cpp.LLAMA_LOAD_MODE_MLOCK,
}


class _Override(ctypes.Structure):
    _fields_ = [("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p)]


def place(params: llama_cpp.llama_model_params, placement: Placement, gpu_count: int) -> Any:
    """Writes a placement into `params`. Returns objects that must stay alive during the load."""
    if gpu_count and placement.main_gpu >= gpu_count:
        raise SetupError(f"-mg {placement.main_gpu} counts from 0, and there are {gpu_count} GPUs")
    params.split_mode, params.main_gpu = _SPLIT_MODES[placement.split_mode], placement.main_gpu
    params.load_mode = _LOAD_MODES[kernels.is_mapped(placement), placement.is_locked]
    params.use_extra_bufts = placement.repacks
    # A GPU's host buffer comes before the kernels' in llama.cpp's list, and would take the tensors
    # that -cmoe or -ot send to the CPU. Without it they decode faster, but the GPU no longer
    # borrows them for a prefill.
    has_cpu_override = any(name.upper() == devices.HOST for _, name in placement.overrides)
    params.no_host = has_cpu_override and kernels.in_use(placement)
    overrides = [
        _Override(pattern.encode(), devices.buffer_type(name))
        for pattern, name in placement.overrides
    ]
    array = (_Override * (len(overrides) + 1))(*overrides)
    if overrides:
        params.tensor_buft_overrides = ctypes.cast(array, ctypes.c_void_p)  # type: ignore[assignment]
    return overrides, array
