"""ggml's functions for backends and devices, which llama-cpp-python does not bind."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import llama_cpp

CPU, GPU, INTEGRATED_GPU, ACCELERATOR, META = range(5)  # enum ggml_backend_dev_type

AbortCallback = ctypes.CFUNCTYPE(None, c_char_p)


class Properties(ctypes.Structure):
    """`ggml_backend_dev_props`, with room for capabilities that later versions may add."""

    _fields_ = [
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("bus_id", c_char_p),
        ("capabilities", c_bool * 64),
    ]


def bind(name: str, result: Any, *parameters: Any) -> Any:
    """Binds a ggml function. llama-cpp-python's wheel has several copies of each library, so the
    function is looked up through libllama, in the copy that libllama uses."""
    return ctypes.CFUNCTYPE(result, *parameters)((name, llama_cpp.llama_cpp._lib))


device_count = bind("ggml_backend_dev_count", c_size_t)
device_at = bind("ggml_backend_dev_get", c_void_p, c_size_t)
device_name = bind("ggml_backend_dev_name", c_char_p, c_void_p)
device_description = bind("ggml_backend_dev_description", c_char_p, c_void_p)
device_type = bind("ggml_backend_dev_type", c_int, c_void_p)
device_registry = bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
device_buffer_type = bind("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
open_backend = bind("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)
free_backend = bind("ggml_backend_free", None, c_void_p)
registry_named = bind("ggml_backend_reg_by_name", c_void_p, c_char_p)
registry_function = bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
registry_size = bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
registry_device = bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
host_buffer_type = bind("ggml_backend_cpu_buffer_type", c_void_p)
buffer_type_device = bind("ggml_backend_buft_get_device", c_void_p, c_void_p)
buffer_type_is_host = bind("ggml_backend_buft_is_host", c_bool, c_void_p)
set_abort_callback = bind("ggml_set_abort_callback", c_void_p, AbortCallback)
_get_properties = bind("ggml_backend_dev_get_props", None, c_void_p, c_void_p)


def properties(device: int) -> Properties:
    """Asks a device for its memory and its bus id. On CUDA, this opens a context on that GPU,
    which takes some hundred MiB of it for as long as the process lives."""
    result = Properties()
    _get_properties(device, ctypes.byref(result))
    return result
