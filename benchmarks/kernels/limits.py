"""The speed at which this machine's cores can read memory, and multiply bytes."""

import ctypes
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from worker.backend.kernels import build

_WAYS_TO_READ = ((1, 0), (1, 4096), (2, 2048), (4, 0), (4, 1024))  # runs, and bytes of prefetch
_ROUNDS = 3_000_000


class Limits:
    def __init__(self, instruction_set: str, threads: int, size: int) -> None:
        flags = build.INSTRUCTION_SETS[instruction_set].split()
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            source = Path(__file__).with_suffix(".cpp")
            build.run_compiler([str(source), *flags, "-shared", "-o", file.name])
            self._library = ctypes.CDLL(file.name)
        self._library.multiply.restype = ctypes.c_double
        self._library.read_memory.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 2
        self._pool = ThreadPoolExecutor(threads)
        # NumPy asks for huge pages, as the kernels do.
        self._parts = [np.ones(size // threads, np.uint8) for _ in range(threads)]

    def bytes_a_second(self) -> float:
        """Measures the memory bandwidth, as the best of several access patterns."""
        return max(self._read(*way) for way in _WAYS_TO_READ)

    def multiply_adds_a_second(self) -> float:
        start = time.perf_counter()
        done: float = sum(self._pool.map(self._library.multiply, [_ROUNDS] * len(self._parts)))
        return done / (time.perf_counter() - start)

    def _read(self, runs: int, ahead: int) -> float:
        start, read = time.perf_counter(), self._library.read_memory
        list(self._pool.map(lambda p: read(p.ctypes.data, p.size, runs, ahead), self._parts))
        return sum(part.size for part in self._parts) / (time.perf_counter() - start)
