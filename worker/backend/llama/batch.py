"""Builds llama.cpp's batches, and runs them."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from common.model_file.vocabulary import take_llama_error
from worker.backend.llama import remote_graphs
from worker.backend.protocol import Span


class Batch:
    """A `llama_batch` over NumPy arrays, so that a span is written by slices."""

    def __init__(self, size: int) -> None:
        self._tokens = np.zeros(size, np.int32)
        self._positions = np.zeros(size, np.int32)
        self._sequences = np.zeros(size, np.int32)
        self._wants_logits = np.zeros(size, np.int8)
        self._ones = np.ones(size, np.int32)
        self._steps = np.arange(size, dtype=np.int32)
        # llama.cpp takes a list of sequence ids for each token. Each list here has one entry.
        self._lists = self._sequences.ctypes.data + 4 * np.arange(size, dtype=np.uintp)
        int32_pointer = ctypes.POINTER(ctypes.c_int32)
        self._struct = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(int32_pointer),
            pos=self._positions.ctypes.data_as(int32_pointer),
            n_seq_id=self._ones.ctypes.data_as(int32_pointer),
            seq_id=self._lists.ctypes.data_as(ctypes.POINTER(int32_pointer)),
            logits=self._wants_logits.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(self, spans: Sequence[Span]) -> llama_cpp.llama_batch:
        end = 0
        for span in spans:
            start, end = end, end + len(span.tokens)
            self._tokens[start:end] = span.tokens
            self._positions[start:end] = self._steps[: end - start] + span.position
            self._sequences[start:end] = span.sequence
            self._wants_logits[start:end] = 0
            self._wants_logits[end - span.outputs : end] = 1
        self._struct.n_tokens = end
        return self._struct


class EmbeddingsBatch(Batch):
    """One sequence's input embeddings, in place of tokens. None of them gives logits."""

    def __init__(
        self, sequence: int, embeddings: NDArray[np.float32], positions: NDArray[np.int32]
    ) -> None:
        """Under M-RoPE, `positions` has four rows."""
        super().__init__(len(embeddings))
        self._sequences[:] = sequence
        self._embeddings = np.ascontiguousarray(embeddings, np.float32)
        self._positions = np.ascontiguousarray(positions, np.int32)
        self.struct = self._struct
        self.struct.n_tokens, self.struct.token = len(embeddings), None  # type: ignore[assignment]
        self.struct.embd = self._embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))  # type: ignore[assignment]
        self.struct.pos = self._positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))  # type: ignore[assignment]


def decode(context: llama_cpp.llama_context_p, batch: llama_cpp.llama_batch) -> None:
    status = llama_cpp.llama_decode(context, batch)
    remote_graphs.after_pass(context)
    if status != 0:
        raise RuntimeError(f"llama_decode returned {status}: {take_llama_error()}")
    # A GPU pass is asynchronous. Waiting here keeps the timing of a pass honest.
    llama_cpp.llama_synchronize(context)
