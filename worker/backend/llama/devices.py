"""The devices that this build of llama.cpp can put layers on."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp

from common.errors import SetupError

HOST = "CPU"
_GPU_TYPES = (1, 2)  # GGML_BACKEND_DEVICE_TYPE_GPU and _IGPU


def _bind(name: str, result: Any, *parameters: Any) -> Any:
    """Binds a ggml function that llama-cpp-python does not. Its wheel has several copies of each
    library, so the function is looked up through libllama, in the copy that libllama uses."""
    return ctypes.CFUNCTYPE(result, *parameters)((name, llama_cpp.llama_cpp._lib))


_count = _bind("ggml_backend_dev_count", ctypes.c_size_t)
_get = _bind("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
_name = _bind("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)
_description = _bind("ggml_backend_dev_description", ctypes.c_char_p, ctypes.c_void_p)
_type = _bind("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)
_memory = _bind("ggml_backend_dev_memory", None, *[ctypes.c_void_p] * 3)
_device_of = _bind("ggml_backend_buft_get_device", ctypes.c_void_p, ctypes.c_void_p)
_buffer_type = _bind("ggml_backend_dev_buffer_type", ctypes.c_void_p, ctypes.c_void_p)
_host_buffer_type = _bind("ggml_backend_cpu_buffer_type", ctypes.c_void_p)
_is_host = _bind("ggml_backend_buft_is_host", ctypes.c_bool, ctypes.c_void_p)


def gpus() -> dict[str, int]:
    """Each GPU's handle, by name."""
    llama_cpp.llama_backend_init()
    handles = (_get(index) for index in range(_count()))
    return {_name(handle).decode(): handle for handle in handles if _type(handle) in _GPU_TYPES}


def free_bytes() -> dict[str, int]:
    """The free memory of each GPU that reports it."""
    sizes = {}
    for name, handle in gpus().items():
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        _memory(handle, ctypes.byref(free), ctypes.byref(total))
        if total.value:
            sizes[name] = free.value
    return sizes


def buffer_type(device: str) -> int:
    """The handle of ggml's default buffer type for a GPU, or for the CPU."""
    if device.upper() == HOST:
        return int(_host_buffer_type())
    return int(_buffer_type(*select([device]).values()))


def describe_gpus() -> list[str]:
    free = free_bytes()
    makes = {name: _description(handle).decode(errors="replace") for name, handle in gpus().items()}
    return [f"{name}: {makes[name]} ({free.get(name, 0) // 2**20} MiB free)" for name in makes]


def place_of(buffer_type: int) -> tuple[str, bool]:
    """The device whose memory a buffer type takes, and whether weights in it stay in their
    file's mapping. Those that a CPU kernel repacks do not."""
    if _is_host(buffer_type):
        return HOST, True
    device = _device_of(buffer_type)
    return _name(device).decode() if device and _type(device) in _GPU_TYPES else HOST, False


def hardware() -> list[str]:
    """The make and model of every device, the CPU included."""
    return [_description(_get(index)).decode(errors="replace") for index in range(_count())]


def select(names: Sequence[str] | None) -> dict[str, int]:
    """The named GPUs in the order given, or all of them for None."""
    present = gpus()
    if names is None:
        return present
    spelling = {name.lower(): name for name in present}
    for name in names:
        if name.lower() not in spelling:
            choices = ", ".join([*present, "none (the CPU)"])
            raise SetupError(f"there is no device {name!r}; this build has: {choices}")
    return {spelling[name.lower()]: present[spelling[name.lower()]] for name in names}
