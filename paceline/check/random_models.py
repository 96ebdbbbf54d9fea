"""Writes a target and a draft model of random weights, with the shapes and types of real Q4_K_M
files, so that a pass costs what a real model's does.

Plain random weights would give logits that nearly tie, and nothing could predict them. So the
output layer is the embedding, moved by one row: the target lists the words of its vocabulary in
order, on any device and in any batch. In the draft model a set share of those rows is wrong.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from numpy.typing import NDArray

Tensor = NDArray[np.uint8] | NDArray[np.float32]

FIRST_WORD = 3 + 256  # after the special tokens and the bytes
_TOP_LOGIT = 32  # before the layers dilute the embedding; other logits stay within a few of zero
_BLOCK = 256  # weights in a block of a K-quant


class Shape(NamedTuple):
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    vocabulary: int


# A target and its draft model. The first are those of Llama 3.1 8B and Llama 3.2 1B.
SHAPES = {
    "8b": (Shape(32, 4096, 14336, 32, 8, 128256), Shape(16, 2048, 8192, 32, 8, 128256)),
    "tiny": (Shape(4, 512, 1024, 8, 2, 8192), Shape(1, 256, 512, 4, 2, 8192)),
}


def words(shape: Shape) -> list[str]:
    """Returns a, b, ... aa, ab, ... Every prefix is a word too, as SentencePiece's merges need."""
    letters = (itertools.product(ascii_lowercase, repeat=n) for n in itertools.count(1))
    spelt = map("".join, itertools.chain.from_iterable(letters))
    return list(itertools.islice(spelt, shape.vocabulary - FIRST_WORD))


def write_model(path: Path, shape: Shape, accuracy: float = 1.0) -> None:
    """`accuracy` is the share of words after which the model predicts the next one."""
    writer = gguf.GGUFWriter(path, "llama")
    _describe(writer, shape)
    tensors = list(_tensors(shape))
    for name, kind, size, _ in tensors:
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        count = math.prod(size) // block * block_bytes
        writer.add_tensor_info(name, size, np.dtype(np.float32), count, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(shape)
    embedding = _q6_k(random, (shape.vocabulary, shape.width), 1.0)
    writer.write_tensor_data(embedding)
    writer.write_tensor_data(embedding[_predecessors(random, shape.vocabulary, accuracy)])
    for _, kind, size, scale in tensors[2:]:
        writer.write_tensor_data(_MAKERS[kind](random, size, scale))
    writer.close()


def _describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_context_length(131072)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_freq_base(500000.0)
    writer.add_layer_norm_rms_eps(1e-5)

    special = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    tokens = special | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    tokens |= {f"\u2581{word}": TokenType.NORMAL for word in words(shape)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")


def _tensors(shape: Shape) -> Iterator[tuple[str, Type, tuple[int, ...], float]]:
    """Yields each tensor's name, type, size and scale: a matrix's deviation, or a norm's value."""
    width, inner = shape.width, shape.feed_forward
    kv_width = width // shape.heads * shape.kv_heads
    # All layers together add about as much to the residual stream as the embedding does.
    gain = 1.5 / math.sqrt(shape.layers)
    yield "token_embd.weight", Type.Q6_K, (shape.vocabulary, width), 1.0
    yield "output.weight", Type.Q6_K, (shape.vocabulary, width), 1.0
    yield "output_norm.weight", Type.F32, (width,), _TOP_LOGIT / width
    for layer in range(shape.layers):
        finer = Type.Q6_K if layer % 2 else Type.Q4_K  # as in half of a Q4_K_M file's layers
        for name in ("attn_norm", "ffn_norm"):
            yield f"blk.{layer}.{name}.weight", Type.F32, (width,), 1.0
        for name, kind, size, scale in (
            ("attn_q", Type.Q4_K, (width, width), 1.0),
            ("attn_k", Type.Q4_K, (kv_width, width), 1.0),
            ("attn_v", finer, (kv_width, width), 1.0),
            ("attn_output", Type.Q4_K, (width, width), gain),
            ("ffn_gate", Type.Q4_K, (inner, width), 1.0),
            ("ffn_up", Type.Q4_K, (inner, width), 1.0),
            ("ffn_down", finer, (width, inner), gain),
        ):
            yield f"blk.{layer}.{name}.weight", kind, size, scale / math.sqrt(size[1])


def _predecessors(random: np.random.Generator, size: int, accuracy: float) -> NDArray[np.int64]:
    """Returns, for each token, the one after which the model predicts it."""
    before = np.arange(size)
    before[FIRST_WORD:] = np.roll(before[FIRST_WORD:], 1)
    is_wrong = random.random(size - FIRST_WORD) > accuracy
    wrong = FIRST_WORD + random.permutation(np.flatnonzero(is_wrong))
    before[wrong] = before[np.roll(wrong, 1)]
    return before


def _random_blocks(
    random: np.random.Generator, size: tuple[int, ...], kind: Type
) -> NDArray[np.uint8]:
    """Returns random bytes, indexed by row, block and byte."""
    blocks = size[0], size[1] // _BLOCK, gguf.GGML_QUANT_SIZES[kind][1]
    return random.bit_generator.random_raw(math.prod(blocks) // 8).view(np.uint8).reshape(blocks)


def _q4_k(random: np.random.Generator, size: tuple[int, ...], deviation: float) -> Tensor:
    """A block is a step, an offset, twelve bytes that multiply those, and values from 0 to 15."""
    blocks = _random_blocks(random, size, Type.Q4_K)
    step = float(np.float16(deviation / np.arange(16).std()))
    blocks[..., :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)
    blocks[..., 4:16] = [1] * 8 + [0x11] * 4  # every multiplier is one
    return blocks


def _q6_k(random: np.random.Generator, size: tuple[int, ...], deviation: float) -> Tensor:
    """A block is values from -32 to 31, sixteen signed multipliers, and a step."""
    blocks = _random_blocks(random, size, Type.Q6_K)
    blocks[..., 192:208] = np.array([1, -1] * 8, np.int8).view(np.uint8)  # so the mean is zero
    blocks[..., 208:] = np.array([deviation / np.arange(64).std()], np.float16).view(np.uint8)
    return blocks


def _constant(random: np.random.Generator, size: tuple[int, ...], value: float) -> Tensor:
    return np.full(size, value, np.float32)


_MAKERS = {Type.Q4_K: _q4_k, Type.Q6_K: _q6_k, Type.F32: _constant}
