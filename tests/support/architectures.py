"""Tiny GGUFs of random weights, one for each kind of KV cache or state that llama.cpp has."""

import gguf
import numpy as np

from tests.support.checkpoints import TOKENS

WINDOW = 16
_WIDTH, _HEADS, _KV_HEADS = 64, 4, 2


def _attention(head, *, has_norms=False):
    norms = {"attn_q_norm.weight": (head,), "attn_k_norm.weight": (head,)}
    return {
        "attn_q.weight": (_HEADS * head, _WIDTH),
        "attn_k.weight": (_KV_HEADS * head, _WIDTH),
        "attn_v.weight": (_KV_HEADS * head, _WIDTH),
        "attn_output.weight": (_WIDTH, _HEADS * head),
    } | (norms if has_norms else {})


_FEED_FORWARD = {
    "ffn_norm.weight": (_WIDTH,),
    **{f"ffn_{part}.weight": (_WIDTH, _WIDTH) for part in ("gate", "up", "down")},
}


def _llama(writer, layers, head):
    writer.add_head_count_kv(_KV_HEADS)
    return [_attention(head) | _FEED_FORWARD] * layers


def _experts(writer, layers, head):
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_expert_count(4)
    writer.add_expert_used_count(2)
    experts = {f"ffn_{part}_exps.weight": (4, _WIDTH, _WIDTH) for part in ("gate", "up", "down")}
    router = {"ffn_norm.weight": (_WIDTH,), "ffn_gate_inp.weight": (4, _WIDTH)}
    return [_attention(head) | router | experts] * layers


def _gemma3(writer, layers, head):
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_sliding_window_pattern(2)
    norms = {"post_attention_norm.weight": (_WIDTH,), "post_ffw_norm.weight": (_WIDTH,)}
    return [_attention(head, has_norms=True) | _FEED_FORWARD | norms] * layers


def _mamba(writer, layers, head):
    inner, state, rank, kernel = 2 * _WIDTH, 16, 4, 4
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    layer = {
        "ssm_in.weight": (2 * inner, _WIDTH),
        "ssm_conv1d.weight": (inner, kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, state),
        "ssm_d": (inner,),
        "ssm_out.weight": (_WIDTH, inner),
    }
    return [layer] * layers


def _lfm2(writer, layers, head):
    writer.add_head_count_kv([0, _KV_HEADS] * (layers // 2))
    writer.add_shortconv_l_cache(3)
    convolution = {
        "shortconv.conv.weight": (_WIDTH, 3),
        "shortconv.in_proj.weight": (3 * _WIDTH, _WIDTH),
        "shortconv.out_proj.weight": (_WIDTH, _WIDTH),
    }
    attention = _attention(head, has_norms=True)
    return [convolution | _FEED_FORWARD, attention | _FEED_FORWARD] * (layers // 2)


def _qwen35(writer, layers, head):
    state, groups, values, kernel = 16, 2, 4, 4
    inner, mixed = state * values, state * (2 * groups + values)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_full_attention_interval(2)
    writer.add_rope_dimension_count(16)
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(values)
    writer.add_ssm_group_count(groups)
    delta_net = {
        "attn_qkv.weight": (mixed, _WIDTH),
        "attn_gate.weight": (inner, _WIDTH),
        "ssm_conv1d.weight": (mixed, kernel),
        "ssm_dt.bias": (values,),
        "ssm_a": (values,),
        "ssm_beta.weight": (values, _WIDTH),
        "ssm_alpha.weight": (values, _WIDTH),
        "ssm_norm.weight": (state,),
        "ssm_out.weight": (_WIDTH, inner),
    }
    gated = _attention(head, has_norms=True) | {"attn_q.weight": (2 * _HEADS * head, _WIDTH)}
    rest = {name.replace("ffn_norm", "post_attention_norm"): s for name, s in _FEED_FORWARD.items()}
    return [delta_net | rest, gated | rest] * (layers // 2)


def _jamba(writer, layers, head):
    writer.add_head_count_kv([0, _KV_HEADS] * (layers // 2))
    norms = {f"ssm_{part}_norm.weight": (4 if part == "dt" else 16,) for part in ("dt", "b", "c")}
    mamba = _mamba(writer, 1, head)[0] | norms
    return [mamba | _FEED_FORWARD, _attention(head) | _FEED_FORWARD] * (layers // 2)


def _nemotron_h(writer, layers, head):
    inner, state, heads, kernel = 2 * _WIDTH, 16, 8, 4
    writer.add_head_count_kv([0, _KV_HEADS] * (layers // 2))
    writer.add_layer_norm_eps(1e-5)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(1)
    mamba2 = {
        "ssm_in.weight": (2 * (inner + state) + heads, _WIDTH),
        "ssm_conv1d.weight": (inner + 2 * state, kernel),
        "ssm_conv1d.bias": (inner + 2 * state,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_norm.weight": (1, inner),
        "ssm_out.weight": (_WIDTH, inner),
    }
    return [mamba2, _attention(head)] * (layers // 2)


KINDS = {
    "grouped-query": ("llama", _llama),
    "sliding-window": ("gemma3", _gemma3),
    "recurrent": ("mamba", _mamba),
    "hybrid": ("lfm2", _lfm2),
}
# A mixture of experts has the same KV cache as the first kind, so only some tests need it.
WITH_EXPERTS = KINDS | {"experts": ("llama", _experts)}
# More kinds of state. llama.cpp has rollback states for the hybrid and the first two of these.
_ALL_KINDS = WITH_EXPERTS | {
    "delta-net": ("qwen35", _qwen35),
    "mamba2-hybrid": ("nemotron_h", _nemotron_h),
    "mamba-hybrid": ("jamba", _jamba),
}


def write_gguf(path, kind, tokenizer_from, *, layers=2, head=16, yarn=None, window=None):
    """Writes a model with the tokenizer of another GGUF, and at least `TOKENS` token ids."""
    architecture, describe = _ALL_KINDS[kind]
    writer = gguf.GGUFWriter(path, architecture)
    fields = gguf.GGUFReader(tokenizer_from).fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    size = max(len(fields["tokenizer.ggml.tokens"].data), TOKENS)
    writer.add_context_length(32768)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(0 if kind == "mamba2-hybrid" else _WIDTH)
    writer.add_block_count(layers)
    writer.add_head_count(_HEADS)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(1e-5)
    if window or kind == "sliding-window":  # a hybrid may have one too
        writer.add_sliding_window(window or WINDOW)
    if yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn)
        writer.add_rope_scaling_orig_ctx_len(8192)

    last_norm = "token_embd_norm" if kind == "hybrid" else "output_norm"
    shapes = {"token_embd.weight": (size, _WIDTH), "output.weight": (size, _WIDTH)}
    shapes[f"{last_norm}.weight"] = (_WIDTH,)
    for number, layer in enumerate(describe(writer, layers, head)):
        for name, shape in (layer | {"attn_norm.weight": (_WIDTH,)}).items():
            shapes[f"blk.{number}.{name}"] = shape
    for seed, (name, shape) in enumerate(shapes.items()):
        values = np.random.default_rng(seed).normal(0, 1.5 / shape[-1] ** 0.5, shape)
        if name.endswith("ssm_a"):
            values = -0.1 * np.abs(values)  # the state fades, but slowly
        writer.add_tensor(name, (values + ("norm" in name)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
