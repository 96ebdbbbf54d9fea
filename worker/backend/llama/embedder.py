"""A llama.cpp model that embeds or reranks, behind the `Embedder` protocol."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType, dequantize

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader, TensorInfo
from common.model_file.kinds import POOLINGS
from common.model_file.vocabulary import take_llama_error
from worker.backend.embedder import Piece, Vectors
from worker.backend.llama import devices, kernels, loading
from worker.backend.llama.batch import Batch
from worker.backend.protocol import Span
from worker.config import ModelConfig

_MAX_SEQUENCES = 64
# A pass's mask is quadratic in its tokens. llama-server's users raise -ub only for long inputs.
_LARGEST_BATCH = 2048


def open_context(
    model: llama_cpp.llama_model_p, config: ModelConfig
) -> tuple[llama_cpp.llama_context_p, loading.Shape]:
    """Opens a context for inputs of up to `config.cells` tokens. It returns no logits."""
    embedding, batch_size = config.embedding, _batch_size(config)
    assert embedding is not None
    sequences = min(_MAX_SEQUENCES, batch_size + 1)  # one is kept for an input that is split
    batch_size = batch_size if embedding.can_split else max(config.cells, batch_size)
    batch_size += -batch_size % sequences  # or llama.cpp aborts as it sizes mean pooling
    # Short inputs run beside the one that is being split.
    cells = batch_size + (config.cells if embedding.can_split else 0)
    shape = loading.Shape(cells, batch_size, 0, sequences, batch_ids=0)
    params = loading.context_params(config, shape)
    params.n_seq_max, params.n_outputs_max = shape.sequences, batch_size
    params.embeddings, params.pooling_type = True, POOLINGS.index(embedding.pooling)
    if embedding.is_causal is not None:
        params.attention_type = (
            llama_cpp.LLAMA_ATTENTION_TYPE_CAUSAL
            if embedding.is_causal
            else llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL
        )
    return loading.init_context(model, params, config), shape


def _batch_size(config: ModelConfig) -> int:
    return min(config.batch_size, config.micro_batch_size, _LARGEST_BATCH)


class LlamaEmbedder:
    def __init__(self, config: ModelConfig, header: GgufHeader) -> None:
        assert config.embedding is not None
        self._pooling, self.can_split = config.embedding.pooling, config.embedding.can_split
        self.longest_input, self.batch_size = config.cells, _batch_size(config)
        self.device_names = devices.holding_layers(config)
        with ExitStack() as allocated:
            allocated.enter_context(kernels.multiplying_halves())
            model = loading.load_weights(config)
            allocated.callback(llama_cpp.llama_model_free, model)
            self._context, shape = open_context(model, config)
            allocated.callback(llama_cpp.llama_free, self._context)
            if config.adapters:
                loading.apply_adapters(model, self._context, config)
            self._pairs = None
            if self._pooling == "rank" and _has_token_types(header):
                file = allocated.enter_context(config.path.open("rb"))
                self._pairs = _PairEmbeddings(file.fileno(), header)
            self._allocated = allocated.pop_all()
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        # As in llama-server, a classifier's first class is the score.
        self.size: int = 1 if self._pooling == "rank" else llama_cpp.llama_model_n_embd_out(model)
        self.max_sequences = shape.sequences
        self._batch = Batch(shape.max_batch_size)
        self._memory = llama_cpp.llama_get_memory(self._context)
        is_encoder = llama_cpp.llama_model_has_encoder(model) or not self._memory
        self._run = llama_cpp.llama_encode if is_encoder else llama_cpp.llama_decode

    def embed(self, pieces: Sequence[Piece]) -> list[Vectors]:
        batch = self._batch.fill(
            [Span(each.sequence, each.position, each.tokens, len(each.tokens)) for each in pieces]
        )
        if self._pairs:
            rows = self._pairs.of(pieces)
            batch = llama_cpp.llama_batch.from_buffer_copy(batch)
            batch.token = None  # type: ignore[assignment]
            batch.embd = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))  # type: ignore[assignment]
        if status := self._run(self._context, batch):
            raise RuntimeError(f"llama.cpp's pass returned {status}: {take_llama_error()}")
        outputs = self._outputs(pieces)
        for piece in pieces:
            if piece.is_last and self._memory:
                llama_cpp.llama_memory_seq_rm(self._memory, piece.sequence, -1, -1)
        return outputs

    def _outputs(self, pieces: Sequence[Piece]) -> list[Vectors]:
        def copied(pointer: Any, rows: int) -> Vectors:
            return np.ctypeslib.as_array(pointer, (rows, self.size)).copy()

        if self._pooling != "none":
            pooled = (llama_cpp.llama_get_embeddings_seq(self._context, p.sequence) for p in pieces)
            return [copied(pointer, 1) for pointer in pooled]
        *starts, count = accumulate(len(piece.tokens) for piece in pieces)
        return np.split(copied(llama_cpp.llama_get_embeddings(self._context), count), starts)

    def clear(self) -> None:
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, True)

    def close(self) -> None:
        self._allocated.close()


def _has_token_types(header: GgufHeader) -> bool:
    """Whether the model was trained with a type of its own for a pair's second text. RoBERTa's
    tokenizers give none, even where the model has room for one."""
    tables = (each for each in header.tensors if each.name == "token_types.weight")
    has_two = any(table.shape[1:] >= (2,) for table in tables)
    return has_two and header.get("tokenizer.ggml.model") == "bert"


class _PairEmbeddings:
    """Looks up a pass's input embeddings in the model's file. llama.cpp adds the first token type
    to every token, so a document's tokens get the difference to the second type here."""

    def __init__(self, file: int, header: GgufHeader) -> None:
        tables = {each.name: each for each in header.tensors}
        if "token_embd.weight" not in tables:
            raise SetupError("a cross-encoder's first shard must have its token embeddings")
        self._file, self._tokens = file, tables["token_embd.weight"]
        first, second = self._rows(tables["token_types.weight"], [0, 1])
        self._difference = second - first

    def of(self, pieces: Sequence[Piece]) -> Vectors:
        rows = self._rows(self._tokens, [token for piece in pieces for token in piece.tokens])
        end = 0
        for piece in pieces:
            start, end = end, end + len(piece.tokens)
            if piece.query_length:
                rows[start + piece.query_length : end] += self._difference
        return rows

    def _rows(self, table: TensorInfo, indexes: Sequence[int]) -> Vectors:
        size = table.size // table.shape[-1]
        data = b"".join([os.pread(self._file, size, table.start + size * i) for i in indexes])
        blocks = np.frombuffer(data, np.uint8).reshape(len(indexes), size)
        return np.array(dequantize(blocks, GGMLQuantizationType(table.kind)), np.float32)
