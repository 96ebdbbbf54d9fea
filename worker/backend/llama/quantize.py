"""Quantizes a GGUF file with llama.cpp."""

import ctypes
import os
from pathlib import Path

import llama_cpp

from common.errors import SetupError
from common.model_file.vocabulary import take_llama_error

# The types that need no importance matrix.
QUANTS = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)


def quantize(source: Path, destination: Path, quant: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    extent = "ALL" if quant == "F32" else "MOSTLY"
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{extent}_{quant}")
    paths = os.fsencode(source), os.fsencode(destination)
    if llama_cpp.llama_model_quantize(*paths, ctypes.pointer(params)) != 0:
        raise SetupError(f"cannot quantize to {quant}: {take_llama_error()}")
