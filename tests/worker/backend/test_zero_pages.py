"""A KV pool on the host takes RAM only as it is used, and still starts as zeros."""

import ctypes
from contextlib import closing

import psutil

from tests.support.architectures import write_gguf
from tests.support.checkpoints import model_config
from worker.backend.llama import ggml
from worker.backend.llama.model import LlamaModel
from worker.backend.llama.zero_pages import cleared_lazily
from worker.backend.protocol import Span

_POINTER = ctypes.c_void_p
allocate = ggml.bind("ggml_backend_buft_alloc_buffer", _POINTER, _POINTER, ctypes.c_size_t)
base = ggml.bind("ggml_backend_buffer_get_base", _POINTER, _POINTER)
clear = ggml.bind("ggml_backend_buffer_clear", None, _POINTER, ctypes.c_uint8)
free = ggml.bind("ggml_backend_buffer_free", None, _POINTER)


def test_a_large_pool_is_not_resident_until_it_is_used(tiny_model, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "grouped-query", tiny_model, layers=28, head=128)
    before = psutil.Process().memory_info().rss
    with closing(LlamaModel(model_config(path, cells=32768))) as model:
        model.decode([Span(0, 0, list(range(50)), 1)])
        assert model.host_kv_bytes >= 896 * 2**20
        assert psutil.Process().memory_info().rss - before < model.host_kv_bytes / 3


def test_clearing_sets_every_byte_of_a_buffer_and_none_beside_it():
    sizes = (100, 4096, 3 * 4096 + 100, 5 * 4096 + 1, 2**22 + 7)
    with cleared_lazily():
        buffers = {allocate(ggml.host_buffer_type(), size): size for size in sizes}
    values = dict.fromkeys(buffers, 255)
    for buffer in buffers:
        clear(buffer, 255)
    for cleared in buffers:
        clear(cleared, 0)
        values[cleared] = 0
        for buffer, size in buffers.items():
            assert ctypes.string_at(base(buffer), size) == bytes([values[buffer]]) * size
    for buffer in buffers:
        free(buffer)
