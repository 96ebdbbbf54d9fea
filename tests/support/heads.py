"""Tiny GGUFs of random weights for each kind of trained head, and the targets that they fit.

Every output layer favours the same four words, so a draft is often right by chance. Which of the
four it picks depends on all of its inputs, so a misplaced hidden state changes the drafts.
Keys and tensors are those that llama.cpp's converter writes. `head_fixtures.py` has
recorded llama-server's drafts on these files, so a change here needs a new recording.
"""

import zlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import TokenType

WIDTH, LAYERS, WINDOW, BLOCK = 64, 4, 16, 6
_HEAD, _HEADS, _KV_HEADS = 32, 4, 2
_TOKENS = {"<unk>": TokenType.UNKNOWN} | dict.fromkeys(("<s>", "</s>", "<mask>"), TokenType.CONTROL)
_TOKENS |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
_TOKENS |= {f"\u2581{word}": TokenType.NORMAL for word in "abcd"}
SIZE = len(_TOKENS)
BOS, MASK, WORDS = 1, 3, range(SIZE - 4, SIZE)
_REDUCED = np.arange(SIZE - 32, SIZE, dtype=np.int64)  # a draft vocabulary


class File(NamedTuple):
    architecture: str
    keys: dict  # a name that starts with "/" is not prefixed with the architecture
    tensors: dict  # a shape for random values, or the values


def _output(name, size=SIZE, width=WIDTH):
    """Returns an output layer. Two words have positive logits, their opposites negative ones, and
    all other tokens 0."""
    first, second = _random(name, (2, width)) * [[6], [1]]
    return np.vstack([np.zeros((size - 4, width)), first, -first, second, -second])


def _random(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
    if name.endswith("norm.weight") or len(shape) == 1:
        return 0.1 * values + name.endswith("weight")
    return values if "token_embd" in name else values * 1.5 / shape[-1] ** 0.5


def _norms(*names, width=WIDTH):
    return {f"{name}.weight": (width,) for name in names}


def _attention(inputs=WIDTH, width=WIDTH, *, is_gated=False):
    return _norms("attn_norm", width=width) | {
        "attn_q.weight": (_HEADS * _HEAD * (1 + is_gated), inputs),
        "attn_k.weight": (_KV_HEADS * _HEAD, inputs),
        "attn_v.weight": (_KV_HEADS * _HEAD, inputs),
        "attn_output.weight": (width, _HEADS * _HEAD),
    }


def _feed_forward(width=WIDTH, norm="ffn_norm"):
    matrices = {f"ffn_{part}.weight": (width, width) for part in ("gate", "up", "down")}
    return _norms(norm, width=width) | matrices


_QK_NORMS = _norms("attn_q_norm", "attn_k_norm", width=_HEAD)
_QWEN3_LAYER = _attention() | _QK_NORMS | _feed_forward()
_NEXTN = _norms("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
_NEXTN |= {"nextn.eh_proj.weight": (WIDTH, 2 * WIDTH)}
_ENDS = {"token_embd.weight": (SIZE, WIDTH), "output.weight": _output("target")}


def _blocks(layers, first=0):
    numbered = enumerate(layers, first)
    return {f"blk.{n}.{name}": shape for n, layer in numbered for name, shape in layer.items()}


def _file(architecture, layers, keys=None, tensors=_ENDS, width=WIDTH):
    shared = {
        "block_count": len(layers),
        "context_length": 4096,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": _HEADS,
        "attention.head_count_kv": _KV_HEADS,
        "attention.key_length": _HEAD,
        "attention.value_length": _HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    tensors = tensors | _norms("output_norm", width=width) | _blocks(layers)
    return File(architecture, shared | (keys or {}), tensors)


def _windows(*pattern):
    return {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": list(pattern)}


def llama():
    return _file("llama", [_attention() | _feed_forward()] * LAYERS)


def qwen2():
    """An architecture whose layers llama.cpp cannot tap."""
    return llama()._replace(architecture="qwen2")


def qwen3():
    return _file("qwen3", [_QWEN3_LAYER] * LAYERS)


def qwen35(*, has_head=False):
    """A hybrid: three layers of gated delta nets, and one of attention."""
    state, groups, values, kernel = 16, 2, 4, 4
    inner, mixed = state * values, state * (2 * groups + values)
    feed_forward = _feed_forward(norm="post_attention_norm")
    delta_net = _norms("attn_norm") | {
        "attn_qkv.weight": (mixed, WIDTH),
        "attn_gate.weight": (inner, WIDTH),
        "ssm_conv1d.weight": (mixed, kernel),
        "ssm_dt.bias": (values,),
        "ssm_a": np.full(values, -0.2),
        "ssm_beta.weight": (values, WIDTH),
        "ssm_alpha.weight": (values, WIDTH),
        "ssm_norm.weight": (state,),
        "ssm_out.weight": (WIDTH, inner),
    }
    attention = _attention(is_gated=True) | _QK_NORMS | feed_forward
    layers = [delta_net | feed_forward] * (LAYERS - 1) + [attention]
    keys = {
        "rope.dimension_count": _HEAD // 2,
        "rope.dimension_sections": [3, 3, 2, 0],
        "ssm.conv_kernel": kernel,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": values,
        "ssm.group_count": groups,
        "full_attention_interval": LAYERS,
    }
    if has_head:
        return _file("qwen35", [*layers, attention | _NEXTN], keys | {"nextn_predict_layers": 1})
    return _file("qwen35", layers, keys)


def mellum():
    """Plain attention with one MTP layer. Both experts are used, so that no router can tie."""
    experts = {f"ffn_{part}_exps.weight": (2, WIDTH, WIDTH) for part in ("gate", "up", "down")}
    layer = _attention() | _QK_NORMS | _norms("ffn_norm") | experts
    layer |= {"ffn_gate_inp.weight": (2, WIDTH)}
    keys = {"expert_count": 2, "expert_used_count": 2, "expert_feed_forward_length": WIDTH}
    return _file("mellum", [layer, layer, layer | _NEXTN], keys | {"nextn_predict_layers": 1})


def step35():
    """Sliding windows, and an MTP layer for each of three draft positions."""
    keys = {"expert_feed_forward_length": WIDTH, "nextn_predict_layers": 3}
    layers = [_QWEN3_LAYER] * 2 + [_QWEN3_LAYER | _NEXTN] * 3
    return _file("step35", layers, keys | _windows(False, True, True, True, True))


def _gemma4_layer(width):
    norms = _norms("post_attention_norm", "post_ffw_norm", "layer_output_scale", width=width)
    # Gemma 4 does not scale its attention scores, and leaves that to this norm.
    scales = {"attn_q_norm.weight": np.full(_HEAD, 0.3), "layer_output_scale.weight": (1,)}
    return _attention(width, width) | _QK_NORMS | _feed_forward(width) | norms | scales


_GEMMA4_ROPE = {"rope_freqs.weight": np.ones(_HEAD // 2)}
_GEMMA4_KEYS = {
    "embedding_length_per_layer_input": 0,
    "attention.key_length_swa": _HEAD,
    "attention.value_length_swa": _HEAD,
}


def gemma4(shared_layers=0):
    """The last `shared_layers` have no cells of their own, as in the smaller Gemma 4 models."""
    keys = _GEMMA4_KEYS | _windows(True, False, True, False)
    keys |= {"attention.shared_kv_layers": shared_layers}
    embedding = {"token_embd.weight": _random("token_embd", (SIZE, WIDTH)) / WIDTH**0.5}
    return _file("gemma4", [_gemma4_layer(WIDTH)] * LAYERS, keys, _ENDS | embedding | _GEMMA4_ROPE)


def gemma4_assistant():
    """Gemma 4's MTP head. It has no keys or values, and attends to the target's."""
    width = WIDTH // 2
    own = _gemma4_layer(width).items()
    layer = {name: shape for name, shape in own if not name.startswith(("attn_k", "attn_v"))}
    keys = {"embedding_length_out": WIDTH, "nextn_predict_layers": 2} | _windows(True, False)
    tensors = _GEMMA4_ROPE | {
        "token_embd.weight": _output("assistant", width=width),
        "nextn.pre_projection.weight": (width, 2 * WIDTH),
        "nextn.post_projection.weight": (WIDTH, width),
    }
    return _file("gemma4-assistant", [layer] * 2, _GEMMA4_KEYS | keys, tensors, width)


def _reduced_vocabulary(width=WIDTH):
    return {"d2t": _REDUCED, "output.weight": _output("reduced", len(_REDUCED), width)}


def eagle3(taps=(1, 2, 3), *, is_reduced=False):
    """With `is_reduced` it is narrower than the target, and borrows none of its tensors."""
    width = WIDTH // 2 if is_reduced else WIDTH
    layer = _attention(2 * width, width) | _norms("attn_norm_2", width=width) | _feed_forward(width)
    keys = {"target_layers": list(taps), "target_hidden_size": WIDTH}
    keys |= {"norm_before_residual": is_reduced, "norm_before_fc": is_reduced}
    tensors = {"fc.weight": (width, 3 * WIDTH)}
    if is_reduced:
        tensors |= _reduced_vocabulary(width) | _norms("enc.output_norm", width=3 * WIDTH)
        tensors |= {"token_embd.weight": (SIZE, width)}
    return _file("eagle3", [layer], keys, tensors, width)


def dflash(keys=None, tensors=None, layer=None):
    taps = [3, 1]  # not ascending, so that their order matters
    shared = {"target_layers": taps, "block_size": BLOCK, "/tokenizer.ggml.mask_token_id": MASK}
    shared |= {"rope.freq_base": 10.0}  # so that a cell's exact position matters
    fusion = {"fc.weight": (WIDTH, len(taps) * WIDTH)} | _norms("enc.output_norm")
    # Masks differ only in what they attend to, so attention is sharper and louder than elsewhere.
    loud = {"attn_q_norm.weight": np.full(_HEAD, 2.0)}
    loud |= {"attn_output.weight": 3 * _random("dflash", (WIDTH, _HEADS * _HEAD))}
    layers = [_QWEN3_LAYER | loud | (layer or {})] * 2
    return _file("dflash", layers, shared | (keys or {}), fusion | (tensors or {}))


def windowed_dflash():
    """For a target with M-RoPE, and with a sliding window of its own."""
    return dflash({"rope.dimension_sections": [_HEAD // 2, 0, 0, 0]} | _windows(True, False))


def dspark(*, is_reduced=False):
    """With `is_reduced` it has a reduced vocabulary and no confidences, and its first row drafts
    nothing, as in SpecForge's exports."""
    rank, size = 32, len(_REDUCED) if is_reduced else SIZE
    keys = {"sample_from_anchor": not is_reduced, "has_confidence_head": not is_reduced}
    markov = {"markov_w1.weight": (SIZE, rank), "markov_w2.weight": _output("markov", size, rank)}
    confidence = {"conf_proj.weight": (1, WIDTH + rank), "conf_proj.bias": (1,)}
    return dflash(keys, markov | (_reduced_vocabulary() if is_reduced else confidence))


def dflash2():
    rank, kernel, group = 32, 2, 4
    keys = {"conv_kernel_size": kernel, "conv_group_size": group}
    keys |= {"selector_rank": rank, "selector_top_k": 2}
    tensors = {"selector_hidden.weight": (rank, WIDTH)}
    for name in ("selector_predecessor.weight", "selector_successor.weight"):
        tensors[name] = 4 * _random(name, (SIZE, rank))
    layer = {}
    for part in ("attn", "ffn"):
        layer[f"{part}_conv_base"] = np.tile([[1.0], [0.3]], (2, 1, WIDTH))
        name = f"{part}_conv_proj.weight"
        layer[name] = 0.1 * _random(name, (2 * kernel * WIDTH // group, WIDTH))
    return dflash(keys, tensors, layer)


def lilicorr():
    top, heads, slots = 2, 2, BLOCK - 1
    sizes = dict.fromkeys(("hidden_size", "factor_dim", "mlp_hidden_size"), WIDTH)
    keys = sizes | {"candidate_topk": top, "num_heads": heads, "num_layers": 1}
    keys |= {"vector_eps": 1e-6, "logit_scale": 8.0}

    def linear(name, inputs=WIDTH, outputs=WIDTH):
        return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}

    own = _norms("output_norm", "anchor_norm") | linear("factor_input_proj", 3 * WIDTH)
    own |= linear("layers.0.attn.in_proj", outputs=3 * WIDTH)
    for name in ("pass_hidden_proj", "context_proj", "out_head", "in_head", "anchor_out_head"):
        own |= linear(name)
    own |= {"slot_embedding.weight": (slots, WIDTH), "rank_embedding.weight": (top, WIDTH)}
    own |= {"attention_bias.bias": (heads, slots * top, slots * top)}
    scorer = _norms("attn_norm", "ffn_norm") | linear("attn_output")
    scorer |= linear("ffn_up") | linear("ffn_down")
    features = {"ffn_norm.weight": (5,), "ffn_norm.bias": (5,)}
    features |= linear("ffn_up", 5) | linear("ffn_down")
    tensors = {f"lilicorr.{name}": shape for name, shape in own.items()}
    keys = {f"/lilicorr.{name}": value for name, value in keys.items()}
    return dflash(keys, tensors | _blocks([scorer, features], first=2))


def changed(file, keys=None, tensors=None):
    """Returns a `File` with other keys or tensors. One that is None is left out."""
    both = (file.keys | (keys or {}), file.tensors | (tensors or {}))
    kept = ({name: value for name, value in each.items() if value is not None} for each in both)
    return File(file.architecture, *kept)


def mtp_alone(file):
    """Returns a model without its trunk, as the converter writes an mtp-*.gguf."""
    trunk = range(file.keys["block_count"] - file.keys["nextn_predict_layers"])
    prefixes = tuple(f"blk.{layer}." for layer in trunk)
    return changed(file, tensors={name: None for name in file.tensors if name.startswith(prefixes)})


def write(path, file, *, is_quantized=False, more_tokens=None):
    """Writes a `File`, in F32 or with its matrices in Q8_0."""
    writer = gguf.GGUFWriter(path, file.architecture)
    for name, value in file.keys.items():
        key = name[1:] if name.startswith("/") else f"{file.architecture}.{name}"
        kind = gguf.GGUFValueType.get_type(value)
        is_count = kind == gguf.GGUFValueType.INT32
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    writer.add_tokenizer_model("llama")
    tokens = _TOKENS | (more_tokens or {})
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(2)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")
    for name, given in file.tensors.items():
        values = _random(file.architecture + name, given) if isinstance(given, tuple) else given
        if values.dtype == np.float64:
            values = values.astype(np.float32)
        is_matrix = values.ndim == 2 and values.shape[1] % 32 == 0 and "_embedding" not in name
        if is_quantized and is_matrix:
            q8_0 = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(values, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


# By name: llama-server's --spec-type, the target, and the head if it has a file of its own.
PAIRS = {
    "mtp": ("draft-mtp", mellum, None),
    "mtp-hybrid": ("draft-mtp", partial(qwen35, has_head=True), None),
    "mtp-chained": ("draft-mtp", step35, None),
    "gemma4": ("draft-mtp", gemma4, gemma4_assistant),
    "gemma4-shared": ("draft-mtp", partial(gemma4, 2), gemma4_assistant),
    "eagle3": ("draft-eagle3", llama, eagle3),
    "eagle3-reduced": ("draft-eagle3", gemma4, partial(eagle3, is_reduced=True)),
    "eagle3-hybrid": ("draft-eagle3", qwen35, partial(eagle3, (1, 2, LAYERS))),
    "dflash": ("draft-dflash", qwen3, dflash),
    "dflash-hybrid": ("draft-dflash", qwen35, windowed_dflash),
    "dspark": ("draft-dspark", qwen3, dspark),
    "dspark-reduced": ("draft-dspark", llama, partial(dspark, is_reduced=True)),
    "dflash2": ("draft-dflash2", qwen3, dflash2),
    "lilicorr": ("draft-lilicorr", qwen3, lilicorr),
}


class Pair(NamedTuple):
    spec_type: str
    target: Path
    head: Path | None  # None if it is in the target's file


def write_pair(folder, name, **options):
    spec_type, target, head = PAIRS[name]
    return Pair(
        spec_type,
        write(folder / f"{name}-target.gguf", target(), **options),
        head and write(folder / f"{name}-head.gguf", head(), **options),
    )
