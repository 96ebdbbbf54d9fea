"""Reaches into a context's KV cache, for what llama.cpp's C API lacks: the windowed layers' cells
or the recurrent states on their own, and the number of cells that a pass attends to.

A memory is a C++ object that may hold others. The C API works on those parts as on the whole.
"""

import ctypes
from collections.abc import Mapping

import llama_cpp

Handle = llama_cpp.llama_memory_t

_PLAIN = "llama_kv_cache"
# By class: the getter that leads towards the cells of the windowed layers, or of the others.
_TO_WINDOWED = {
    "llama_kv_cache_iswa": "get_swa",
    "llama_kv_cache_dsa_iswa": "get_swa",
    "llama_memory_hybrid_iswa": "get_mem_attn",
}
_TO_FULL = {
    "llama_kv_cache_iswa": "get_base",
    "llama_kv_cache_msa": "get_base",
    "llama_kv_cache_dsa": "get_mla",
    "llama_kv_cache_dsa_iswa": "get_dsa",
    "llama_memory_hybrid": "get_mem_attn",
    "llama_memory_hybrid_iswa": "get_mem_attn",
}
_TO_RECURRENT = {"llama_memory_hybrid": "get_mem_recr"}
_BASE_CLASSES = {"llama_memory_hybrid_idx": "llama_memory_hybrid"}
_library = llama_cpp.llama_cpp._lib
_get_n_kv = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p)(
    ("_ZNK14llama_kv_cache8get_n_kvERKNS_9slot_infoE", _library)
)
# A `slot_info` for stream 0, which is the only one of a unified cache. It has two 32-bit numbers,
# a vector of streams and a vector of cells. A vector is its start, its end and its capacity's end.
_stream = ctypes.c_int32(0)
_start = ctypes.addressof(_stream)
_SLOT_INFO = (ctypes.c_uint64 * 7)(0, _start, _start + 4, _start + 4)


def windowed_part(memory: Handle) -> Handle | None:
    """The cells of the sliding-window layers, if those have a pool of their own."""
    return _part(memory, _TO_WINDOWED) if _class_of(memory) in _TO_WINDOWED else None


def full_part(memory: Handle) -> Handle | None:
    """The cells of the layers that attend to the whole context, if there is one pool of them."""
    return _part(memory, _TO_FULL)


def recurrent_part(memory: Handle) -> Handle | None:
    """The recurrent states, unless a sliding window has to be kept with them."""
    return _part(memory, _TO_RECURRENT, "llama_memory_recurrent")


def used_range(part: Handle) -> int:
    """The number of cells up to the highest that is in use, rounded up as for a pass."""
    return int(_get_n_kv(part, _SLOT_INFO))


def _part(memory: Handle, getters: Mapping[str, str], wanted: str = _PLAIN) -> Handle | None:
    while getter := getters.get(name := _class_of(memory)):
        symbol = f"_ZNK{len(name)}{name}{len(getter)}{getter}Ev"
        memory = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)((symbol, _library))(memory)
    return memory if name == wanted else None


def _class_of(instance: int) -> str:
    """Reads a class's name from its `type_info`, which the word before its virtual table names."""

    def word(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    type_info = word(word(instance) - 8)
    name = word(type_info + 8) & (2**63 - 1)  # libc++ on Arm keeps a flag in the top bit
    own = ctypes.string_at(name).decode().lstrip("0123456789")
    return _BASE_CLASSES.get(own, own)
