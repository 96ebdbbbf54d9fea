"""GGUFs with the shapes of well-known models, for dry runs. Their weights are a hole in a sparse
file, and their tokens are blank, so each takes some kilobytes of disk."""

import math
import os

import gguf
import numpy as np

_QUANTIZED = gguf.GGMLQuantizationType.Q4_K


def _attention(width, heads, kv_heads, head, *, has_norms=True, gates=1):
    norms = {"attn_q_norm.weight": (head,), "attn_k_norm.weight": (head,)}
    return {
        "attn_q.weight": (gates * heads * head, width),
        "attn_k.weight": (kv_heads * head, width),
        "attn_v.weight": (kv_heads * head, width),
        "attn_output.weight": (width, heads * head),
    } | (norms if has_norms else {})


def _feed_forward(width, inner, *experts):
    suffix = "_exps.weight" if experts else ".weight"
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"ffn_{part}{suffix}": (*experts, *shape) for part, shape in shapes.items()}


def _norms(width, *names):
    return {f"{name}_norm.weight": (width,) for name in names}


def _describe(writer, width, inner, heads, kv_heads, head, trained):
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_context_length(trained)


def _llama(layers, width, inner, heads, kv_heads, head):
    def describe(writer):
        _describe(writer, width, inner, heads, kv_heads, head, 131072)
        attention = _attention(width, heads, kv_heads, head, has_norms=False)
        return [attention | _feed_forward(width, inner) | _norms(width, "attn", "ffn")] * layers

    return describe


def _qwen3_30b_a3b(writer):
    _describe(writer, 2048, 6144, 32, 4, 128, 262144)
    writer.add_expert_count(128)
    writer.add_expert_used_count(8)
    writer.add_expert_feed_forward_length(768)
    experts = _feed_forward(2048, 768, 128) | {"ffn_gate_inp.weight": (128, 2048)}
    return [_attention(2048, 32, 4, 128) | experts | _norms(2048, "attn", "ffn")] * 48


def _gemma3_27b(writer):
    _describe(writer, 5376, 21504, 32, 16, 128, 131072)
    writer.add_sliding_window(1024)
    norms = _norms(5376, "attn", "ffn", "post_attention", "post_ffw")
    return [_attention(5376, 32, 16, 128) | _feed_forward(5376, 21504) | norms] * 62


def _qwen35_27b(writer):
    width, inner, heads, groups, state = 5120, 17408, 48, 16, 128
    _describe(writer, width, inner, 24, 4, 256, 262144)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(heads * state)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(groups)
    channels = (2 * groups + heads) * state
    delta_net = {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (heads * state, width),
        "ssm_conv1d.weight": (channels, 4),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta.weight": (heads, width),
        "ssm_alpha.weight": (heads, width),
        "ssm_norm.weight": (state,),
        "ssm_out.weight": (width, heads * state),
    }
    rest = _feed_forward(width, inner) | _norms(width, "attn", "post_attention")
    return [*[delta_net | rest] * 3, _attention(width, 24, 4, 256, gates=2) | rest] * 16


# Each has an architecture, a number of tokens, and whether the output is tied to the embeddings.
SHAPES = {
    "llama-1b": ("llama", 128256, True, _llama(16, 2048, 8192, 32, 8, 64)),
    "llama-8b": ("llama", 128256, False, _llama(32, 4096, 14336, 32, 8, 128)),
    "llama-70b": ("llama", 128256, False, _llama(80, 8192, 28672, 64, 8, 128)),
    "qwen3-30b-a3b": ("qwen3moe", 151936, False, _qwen3_30b_a3b),
    "gemma3-27b": ("gemma3", 262144, True, _gemma3_27b),
    "qwen3.5-27b": ("qwen35", 248320, False, _qwen35_27b),
}


def write_hollow_gguf(path, shape_name):
    architecture, tokens, is_tied, describe = SHAPES[shape_name]
    writer = gguf.GGUFWriter(path, architecture)
    layers = describe(writer)
    writer.add_block_count(len(layers))
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(tokens)
    (width,) = layers[0]["attn_norm.weight"]
    shapes = {"token_embd.weight": (tokens, width), "output_norm.weight": (width,)}
    shapes |= {} if is_tied else {"output.weight": (tokens, width)}
    shapes |= {f"blk.{n}.{name}": s for n, layer in enumerate(layers) for name, s in layer.items()}
    total = 0
    for name, shape in shapes.items():
        is_matrix = len(shape) > 1 and shape[-1] % 256 == 0
        kind = _QUANTIZED if is_matrix else gguf.GGMLQuantizationType.F32
        elements, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // elements * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
        total += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total)
    return path
