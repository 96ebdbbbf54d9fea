"""Loads Paceline's CPU kernels into llama.cpp. Without them, llama.cpp runs its own."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile

import llama_cpp

from worker.backend.kernels import build
from worker.backend.llama import devices
from worker.config import Placement

# The kernels declare ggml's structures as this version has them.
_LLAMA_CPP_VERSION = "0.3.38"


class Kernels:
    """The library, registered with llama.cpp. Its settings apply to the whole process."""

    def __init__(self, library: ctypes.CDLL, instruction_sets: list[str]) -> None:
        self.library = library
        self.instruction_sets = instruction_sets  # that this CPU has, the quickest first
        self.instruction_set: str | None = None
        self.takes_halves = False  # see `multiplying_halves`
        self.use(instruction_sets[0])
        library.paceline_buffer_type.restype = ctypes.c_void_p
        self.buffer_type: int = library.paceline_buffer_type()

    def use(self, instruction_set: str | None) -> None:
        """Selects an instruction set. None leaves attention and later models to llama.cpp."""
        self.instruction_set = instruction_set
        self.library.paceline_use(instruction_set and instruction_set.encode(), self.takes_halves)


@functools.cache
def load() -> Kernels | str:
    """The kernels, or the reason that there are none. The first call must precede the loading of
    any model, since llama.cpp reads its list of buffer types only once."""
    if not build.is_supported():
        return "Paceline's are for Linux on x86-64"
    if llama_cpp.__version__ != _LLAMA_CPP_VERSION:
        return f"Paceline's need llama-cpp-python {_LLAMA_CPP_VERSION}"
    if not build.LIBRARY.exists():
        return "Paceline's were not built; install it again with GCC 12 or Clang 14, or newer"
    try:
        return _register(ctypes.CDLL(str(build.LIBRARY)))
    except (OSError, AttributeError) as error:
        return f"Paceline's cannot be loaded: {error}"


def _register(library: ctypes.CDLL) -> Kernels | str:
    name_at, register = library.paceline_instruction_set, library.paceline_register
    name_at.restype = register.restype = ctypes.c_char_p
    names = [name.decode() for name in takewhile(bool, map(name_at, count()))]
    if not names:
        return "Paceline's need a CPU with AVX2"
    if missing := register(ctypes.c_void_p(llama_cpp.llama_cpp._lib._handle)):
        return f"this build of llama.cpp lacks {missing.decode()}, which Paceline's need"
    return Kernels(library, names)


def in_use(placement: Placement) -> bool:
    return placement.repacks and isinstance(load(), Kernels)


def owns(buffer_type: int) -> bool:
    kernels = load()
    return isinstance(kernels, Kernels) and buffer_type == kernels.buffer_type


def is_mapped(placement: Placement) -> bool:
    """Whether a model's file is mapped. A locked mapping would keep all of it resident beside the
    repacked weights, so that one is read instead."""
    return placement.is_mapped and not (placement.is_locked and in_use(placement))


@contextmanager
def loading(placement: Placement, threads: int) -> Iterator[None]:
    """Tells the kernels how to repack and read the model that is loaded inside the block."""
    if isinstance(kernels := load(), str):
        yield
        return
    name = kernels.instruction_set if placement.repacks else None
    kernels.library.paceline_use(name and name.encode(), kernels.takes_halves)
    kernels.library.paceline_prepare_loading(threads, is_mapped(placement), placement.is_locked)
    try:
        yield
    finally:
        kernels.library.paceline_prepare_loading(1, False, False)


@contextmanager
def multiplying_halves() -> Iterator[None]:
    """Gives the kernels the F16 products of the models that are loaded and run inside the block.
    That pays in passes of many tokens, as an embedding model's are, and not in decoding."""
    if isinstance(kernels := load(), str):
        yield
        return
    kernels.takes_halves = True
    try:
        yield
    finally:
        kernels.takes_halves = False
        kernels.use(kernels.instruction_set)


def describe(placement: Placement, repacked_bytes: int, *, has_halves: bool = False) -> str:
    """One line that names the kernels with which a model will run on the CPU."""
    kernels = load()
    if not placement.repacks:
        return "CPU kernels: llama.cpp's, with no repacking (--no-repack)"
    if isinstance(kernels, str):
        return f"CPU kernels: llama.cpp's, which are slower; {kernels}"
    line = f"CPU kernels: Paceline's, for {kernels.instruction_set}"
    if not (repacked_bytes or has_halves):
        return f"{line}, in attention only; the weights are on a GPU or on llama.cpp's kernels"
    if placement.overrides and devices.gpus():
        return f"{line}; with --no-repack a GPU would prefill for the tensors on the CPU too"
    return line


def build_id() -> tuple[str | None, int] | None:
    """Returns a value that changes whenever the kernels' speed may have changed."""
    kernels = load()
    if isinstance(kernels, str):
        return None
    return kernels.instruction_set, build.LIBRARY.stat().st_mtime_ns
