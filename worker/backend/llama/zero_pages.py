"""Lets a KV pool in the host's memory take RAM only as its cells are used.

llama.cpp zeroes a new pool by writing to all of it, which takes seconds and makes every page
resident. Linux gives zeros for a page that was discarded, so discarding does the same for free.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_uint8, c_void_p

from worker.backend.llama import ggml

_Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Clear = ctypes.CFUNCTYPE(None, c_void_p, c_uint8)
# Places in ggml's tables of functions, with which a buffer type and a buffer begin.
_ALLOCATE, _CLEAR = 1, 9

_base = ggml.bind("ggml_backend_buffer_get_base", c_void_p, c_void_p)
_size = ggml.bind("ggml_backend_buffer_get_size", c_size_t, c_void_p)
_madvise = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("madvise", ctypes.CDLL(None)))


def _entry(table: int, index: int) -> c_void_p:
    return c_void_p.from_address(table + index * ctypes.sizeof(c_void_p))


def _discard(buffer: int, value: int) -> None:
    start, size = _base(buffer), _size(buffer)
    end = start + size
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE  # of its whole pages
    if value or first >= last or _madvise(first, last - first, mmap.MADV_DONTNEED):
        ctypes.memset(start, value, size)
    else:
        ctypes.memset(start, 0, first - start)
        ctypes.memset(last, 0, end - last)


_clear = _Clear(_discard)


@contextmanager
def cleared_lazily() -> Iterator[None]:
    """Host buffers that llama.cpp allocates inside the block are cleared by discarding pages."""
    entry = _entry(ggml.host_buffer_type(), _ALLOCATE)
    own = entry.value
    assert own

    def allocate(buffer_type: int, size: int) -> int | None:
        buffer: int | None = _Allocate(own)(buffer_type, size)
        if buffer:
            _entry(buffer, _CLEAR).value = ctypes.cast(_clear, c_void_p).value
        return buffer

    callback = _Allocate(allocate)
    if sys.platform == "linux":  # elsewhere, a discarded page may keep what it held
        entry.value = ctypes.cast(callback, c_void_p).value
    try:
        yield
    finally:
        entry.value = own
