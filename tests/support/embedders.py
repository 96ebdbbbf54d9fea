"""Tiny embedding models and rerankers of random weights, and BERT's arithmetic in NumPy."""

from string import ascii_lowercase

import gguf
import numpy as np
from gguf import TokenType

from tests.support.architectures import write_gguf

WIDTH, _HEADS, _LAYERS, CONTEXT = 64, 2, 2, 96
PAD, UNKNOWN, CLS, SEP = range(4)
_LETTERS = [*ascii_lowercase, "\u1112", "\u1161", "\u11ab"]  # the last three spell a Korean word
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"[].,", *_LETTERS, *(f"##{c}" for c in _LETTERS)]
RERANK_TEMPLATE = "<s>Query: {query}\nDocument: {document}</s>Relevant:"


def _random(shapes):
    return {
        name: np.random.default_rng(seed).normal(0, 1 / shape[-1] ** 0.5, shape).astype(np.float32)
        + name.endswith("norm.weight")
        for seed, (name, shape) in enumerate(shapes.items())
    }


def write_tensors(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def bert_weights(*, is_reranker=False):
    shapes = {
        "token_embd.weight": (len(PIECES), WIDTH),
        "token_types.weight": (2, WIDTH),
        "position_embd.weight": (CONTEXT, WIDTH),
    }
    layers = {"token_embd_norm": (WIDTH,)}
    for block in (f"blk.{number}" for number in range(_LAYERS)):
        matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
        layers |= {f"{block}.{name}": (WIDTH, WIDTH) for name in matrices}
        layers |= {f"{block}.{name}_output_norm": (WIDTH,) for name in ("attn", "layer")}
    if is_reranker:
        layers |= {"cls": (WIDTH, WIDTH), "cls.output": (1, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return _random(shapes)


def write_bert(path, weights, pooling=None):
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling.upper()])
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(2)
    spelt = [piece[2:] if piece[0] == "#" else f"\u2581{piece}" for piece in PIECES[4:]]
    writer.add_token_list(PIECES[:4] + spelt)
    writer.add_token_types([TokenType.CONTROL] * 4 + [TokenType.NORMAL] * len(spelt))
    writer.add_pad_token_id(PAD)
    writer.add_unk_token_id(UNKNOWN)
    writer.add_bos_token_id(CLS)
    writer.add_sep_token_id(SEP)
    writer.add_mask_token_id(PAD)
    write_tensors(writer, weights)
    return path


def spelled(text):
    """The tokens of lower-case words, which this vocabulary spells letter by letter."""
    words = [[word[0], *(f"##{letter}" for letter in word[1:])] for word in text.split()]
    return [PIECES.index(piece) for word in words for piece in word]


def bert_states(weights, tokens, second=()):
    """The last layer's states for a text's tokens, followed by a `second` text's."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    types, tokens = [0] * len(tokens) + [1] * len(second), [*tokens, *second]
    x = weights["token_embd.weight"][tokens] + weights["token_types.weight"][types]
    x = norm("token_embd_norm", x + weights["position_embd.weight"][: len(tokens)])
    for block in (f"blk.{number}" for number in range(_LAYERS)):
        q, k, v = (
            linear(f"{block}.attn_{part}", x).reshape(len(x), _HEADS, -1).swapaxes(0, 1)
            for part in "qkv"
        )
        scores = np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5)
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = norm(f"{block}.attn_output_norm", x + linear(f"{block}.attn_output", mixed))
        up = linear(f"{block}.ffn_up", x)
        gelu = up / 2 * (1 + np.tanh(0.7978846 * (up + 0.044715 * up**3)))
        x = norm(f"{block}.layer_output_norm", x + linear(f"{block}.ffn_down", gelu))
    return x


def bert_embedding(weights, text):
    mean = bert_states(weights, [CLS, *spelled(text), SEP]).mean(0)
    return mean / np.linalg.norm(mean)


def bert_score(weights, query, document):
    first = bert_states(weights, [CLS, *spelled(query), SEP], [*spelled(document), SEP])[0]
    pooled = np.tanh(weights["cls.weight"] @ first + weights["cls.bias"])
    return float((weights["cls.output.weight"] @ pooled + weights["cls.output.bias"])[0])


_QWEN3_NORMS = {f"blk.{n}.attn_{part}_norm.weight": (16,) for n in (0, 1) for part in "qk"}
# The generating model that each is made from, its architecture, its pooling, and more tensors.
RELATIVES = {
    "qwen3-embedding": ("grouped-query", "qwen3", "last", _QWEN3_NORMS),
    "qwen3-reranker": (
        *("grouped-query", "qwen3", "rank"),
        _QWEN3_NORMS | {"cls.output.weight": (2, WIDTH)},
    ),
    "embedding-gemma": (
        *("sliding-window", "gemma-embedding", "mean"),
        {"dense_2.weight": (96, WIDTH), "dense_3.weight": (WIDTH, 96)},
    ),
    "lfm2-embedding": ("hybrid", "lfm2", "last", {}),
}


def write_relative(path, name, tokenizer_from):
    """Writes one of the embedding models that are made from a generating one."""
    kind, architecture, pooling, more = RELATIVES[name]
    source = gguf.GGUFReader(write_gguf(path.with_suffix(".base"), kind, tokenizer_from))
    own, writer = (
        source.fields["general.architecture"].contents(),
        gguf.GGUFWriter(path, architecture),
    )
    for key, field in source.fields.items():
        if key.startswith(("tokenizer.", own)) and not key.endswith("add_eos_token"):
            writer.add_key_value(key.replace(own, architecture), field.contents(), *field.types[:2])
    writer.add_pooling_type(gguf.PoolingType[pooling.upper()])
    writer.add_add_eos_token(pooling == "last")
    if pooling == "rank":
        writer.add_classifier_output_labels(["yes", "no"])
        writer.add_string("tokenizer.chat_template.rerank", RERANK_TEMPLATE)
    if "dense_2.weight" in more:
        writer.add_dense_features_dims("dense_2", WIDTH, 96)
        writer.add_dense_features_dims("dense_3", 96, WIDTH)
    write_tensors(writer, {tensor.name: tensor.data for tensor in source.tensors} | _random(more))
    return path
