"""Tiny random Llama checkpoints, and a plain NumPy forward pass that checks their conversion."""

import functools
import io
import json
import pydoc_data.topics

import numpy as np
import sentencepiece

from worker.config import ModelConfig

TOKENS = 600
TAGS = ["<start_of_turn>", "<end_of_turn>", "</think>", "<table>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
    "<end_of_turn>\n{% endfor %}<start_of_turn>assistant\n"
)


@functools.cache
def sentencepiece_model(size=TOKENS, kind="bpe", tags=tuple(TAGS)):
    """Returns a tokenizer that is trained as Llama 2's was, on the text of Python's own help."""
    model = io.BytesIO()
    lines = "".join(pydoc_data.topics.topics.values()).splitlines()[:3000]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=kind,
        vocab_size=size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=list(tags),
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_safetensors(path, tensors, kind="F32"):
    header, data = {}, b""
    for name, values in tensors.items():
        stored = {
            "F32": values,
            "F16": values.astype(np.float16),
            "BF16": (values.view(np.uint32) >> 16).astype(np.uint16),
        }[kind].tobytes()
        offsets = [len(data), len(data) + len(stored)]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": offsets}
        data += stored
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_checkpoint(folder, *, kind="F32", shards=1, tokenizer=None, **overrides):
    """Writes a checkpoint. Returns its config and its weights, which every `kind` holds exactly."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": TOKENS,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | overrides
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], 128), "model.norm.weight": (128,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], 128)
    for layer in range(2):
        for name, shape in {
            "input_layernorm": (128,),
            "post_attention_layernorm": (128,),
            "self_attn.q_proj": (128, 128),
            "self_attn.k_proj": (64, 128),
            "self_attn.v_proj": (64, 128),
            "self_attn.o_proj": (128, 128),
            "mlp.gate_proj": (256, 128),
            "mlp.up_proj": (256, 128),
            "mlp.down_proj": (128, 256),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if config.get("attention_bias") and name.startswith("self_attn"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        steps = np.random.default_rng(seed).integers(-12, 13, shape)
        weights[name] = (steps / 64 + ("norm" in name)).astype(np.float32)

    folder.mkdir(parents=True, exist_ok=True)
    files = (
        [f"part-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: files[index % shards] for index, name in enumerate(weights)}
    for file in files:
        write_safetensors(
            folder / file, {n: w for n, w in weights.items() if places[n] == file}, kind
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.model").write_bytes(tokenizer or sentencepiece_model())
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return config, weights


def forward(config, weights, tokens):
    """Returns the logits of every position, as the checkpoint's own framework defines them."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, count = config["hidden_size"] // heads, len(tokens)
    angles = np.outer(np.arange(count), _frequencies(config, size))
    angles = np.concatenate([angles, angles], -1).astype(np.float32)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def split(x):
        return x.reshape(count, -1, size).swapaxes(0, 1)

    def rotate(x):
        turned = np.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1)
        return x * np.cos(angles) + turned * np.sin(angles)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm.weight")
        q, k, v = (split(linear(h, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        k, v = (np.repeat(part, heads // kv_heads, 0) for part in (rotate(k), v))
        scores = rotate(q) @ k.swapaxes(1, 2) / size**0.5
        scores = np.where(np.tri(count, dtype=bool), scores, -np.inf)
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (attention / attention.sum(-1, keepdims=True)) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm.weight")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        silu = gate * (1 + np.tanh(gate / 2)) / 2
        x = x + linear(silu * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    output = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    return norm(x, "model.norm.weight") @ output.T


def _frequencies(config, size):
    scaling = config.get("rope_scaling") or {}
    frequencies = []
    for pair in range(size // 2):
        frequency = config["rope_theta"] ** (-2 * pair / size)
        if scaling.get("rope_type") == "linear":
            frequency /= scaling["factor"]
        elif scaling:
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            turns = scaling["original_max_position_embeddings"] * frequency / (2 * np.pi)
            blend = min(max((turns - low) / (high - low), 0), 1)
            frequency *= blend + (1 - blend) / scaling["factor"]
        frequencies.append(frequency)
    return frequencies


def model_config(path, **overrides):
    defaults = {
        "cells": 512,
        "sequences": 4,
        "max_outputs": 128,
        "batch_size": 512,
        "micro_batch_size": 512,
        "threads": 2,
        "flash_attention": "auto",
        "key_type": "f16",
        "value_type": "f16",
        "gpu_layers": -1,
        "devices": None,
        "tensor_split": None,
    }
    return ModelConfig(path=path, **defaults | overrides)
