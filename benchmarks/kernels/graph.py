"""Runs single ggml operations on the CPU backend, by the same path as a model's pass."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from worker.backend.llama import kernels

Tensor = int  # its address
_MAX_TENSORS = 16384


class _Options(ctypes.Structure):
    _fields_ = [("bytes", c_size_t), ("memory", c_void_p), ("allocates_nothing", c_bool)]


def ggml(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Calls a function of ggml's. A plain integer is passed as 64 bits, which suits any."""
    function = llama_cpp.llama_cpp._lib[f"ggml_{name}"]
    function.restype = result
    return function(*(c_int64(each) if isinstance(each, int) else each for each in arguments))


def own_kernels() -> kernels.Kernels:
    loaded = kernels.load()
    if isinstance(loaded, str):
        raise RuntimeError(f"there are only llama.cpp's kernels: {loaded}")
    return loaded


def random_weights(
    kind: GGMLQuantizationType, shape: Sequence[int], seed: int = 0
) -> NDArray[np.uint8]:
    """Returns normally distributed weights, quantized to the bytes that a file would hold."""
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    weights, size = GGML_QUANT_SIZES[kind]
    data = np.empty((*shape[:-1], shape[-1] // weights * size), np.uint8)
    rows = values.size // shape[-1]
    ggml("quantize_chunk", kind, values.ctypes.data, data.ctypes.data, 0, rows, shape[-1], None)
    return data


class Graph:
    """Builds and runs ggml graphs, and owns their tensors. Shapes are in NumPy's order."""

    def __init__(self) -> None:
        own_kernels()
        self._backend = ggml("backend_cpu_init")
        self._contexts: list[int] = []
        self._buffers: list[int] = []
        self._operations = self._context(_MAX_TENSORS)

    def tensor(self, values: NDArray[Any], kind: GGMLQuantizationType | None = None) -> Tensor:
        """Makes a tensor of plain numbers, or of the bytes of a quantized type."""
        return self._filled(values, kind, [ggml("backend_cpu_buffer_type")])

    def weights(self, data: NDArray[np.uint8], kind: GGMLQuantizationType) -> Tensor:
        """Loads weights as llama.cpp does: into the first buffer type that can multiply them."""
        bind = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)
        name = b"ggml_backend_dev_get_extra_bufts"
        extra = bind(ggml("backend_reg_get_proc_address", ggml("backend_cpu_reg"), name))(None)
        types = list(iter(iter(extra).__next__, None))
        return self._filled(data, kind, [*types, ggml("backend_cpu_buffer_type")])

    def is_repacked(self, tensor: Tensor) -> bool:
        """Whether it lies in a buffer of Paceline's kernels."""
        buffer_type = ggml("backend_buffer_get_type", _buffer_of(tensor).value)
        return bool(buffer_type == own_kernels().buffer_type)

    def apply(self, operation: str, *arguments: Any) -> Tensor:
        numbers = (c_float(each) if isinstance(each, float) else each for each in arguments)
        return int(ggml(operation, self._operations, *numbers))

    def build(self, *results: Tensor) -> int:
        graph = int(ggml("new_graph", self._operations))
        for result in results:
            ggml("build_forward_expand", graph, result)
        self._buffers.append(ggml("backend_alloc_ctx_tensors", self._operations, self._backend))
        return graph

    def run(self, graph: int, threads: int) -> None:
        ggml("backend_cpu_set_n_threads", self._backend, threads)
        if status := ggml("backend_graph_compute", self._backend, graph, result=c_int):
            raise RuntimeError(f"ggml returned {status}")

    def compute(self, result: Tensor, threads: int) -> NDArray[np.float32]:
        """Computes a tensor, and returns it flat. Numbers that the operation leaves out are NaN."""
        graph = self.build(result)
        values = np.full(ggml("nelements", result, result=c_int64), np.nan, np.float32)
        ggml("backend_tensor_set", result, values.ctypes.data, 0, values.nbytes)
        self.run(graph, threads)
        ggml("backend_tensor_get", result, values.ctypes.data, 0, values.nbytes)
        return values

    def close(self) -> None:
        for buffer in self._buffers:
            ggml("backend_buffer_free", buffer)
        for context in self._contexts:
            ggml("free", context)
        ggml("backend_free", self._backend)

    def _context(self, tensors: int) -> int:
        size = tensors * ggml("tensor_overhead") + tensors // 64 * ggml("graph_overhead")
        self._contexts.append(ggml("init", _Options(size, None, True)))
        return self._contexts[-1]

    def _filled(
        self, values: NDArray[Any], kind: GGMLQuantizationType | None, buffer_types: list[int]
    ) -> Tensor:
        values = np.ascontiguousarray(values)
        if kind is None:
            kind = GGMLQuantizationType[f"{values.dtype.kind.upper()}{8 * values.itemsize}"]
        weights, size = GGML_QUANT_SIZES[kind]
        lengths = values.shape[-1] * values.itemsize // size * weights, *values.shape[-2::-1]
        context = self._context(1)
        tensor = int(ggml("new_tensor", context, kind, len(lengths), (c_int64 * 4)(*lengths)))
        chosen = next(
            each
            for each in buffer_types
            if each == buffer_types[-1] or self._supports_product(each, tensor, lengths)
        )
        self._buffers.append(ggml("backend_alloc_ctx_tensors_from_buft", context, chosen))
        ggml("backend_tensor_set", tensor, values.ctypes.data, 0, values.nbytes)
        return tensor

    def _supports_product(self, buffer_type: int, tensor: Tensor, lengths: Sequence[int]) -> bool:
        context, shape = self._context(2), (c_int64 * 4)(lengths[0], 1, *lengths[2:])
        tokens = ggml("new_tensor", context, GGMLQuantizationType.F32, len(lengths), shape)
        buffer = _buffer_of(tensor)
        buffer.value = ggml("backend_buft_alloc_buffer", buffer_type, 0)
        device = ggml("backend_get_device", self._backend)
        product = ggml("mul_mat", context, tensor, tokens)
        is_supported = ggml("backend_dev_supports_op", device, product, result=c_bool)
        ggml("backend_buffer_free", buffer.value)
        buffer.value = None
        return bool(is_supported)


def _buffer_of(tensor: Tensor) -> c_void_p:
    """A tensor's `buffer` field, for which ggml has no accessor."""
    return c_void_p.from_address(tensor + ctypes.sizeof(c_void_p))
