"""Checks from their headers that a trained head fits a target.

llama.cpp reports a head's own missing or misshapen tensors when it loads the file. Most of what
depends on the target it only asserts, in the middle of a pass, and so that is checked here.
"""

from collections.abc import Iterator
from typing import Any

from gguf import GGMLQuantizationType

from common.model_file.gguf_header import GgufHeader
from common.model_file.heads import HeadKind, has_mtp_tensors, layer_count, mtp_layers
from worker.speculation import head_support

_EAGLE3_TAPS = 3
_RENAMED_SHARE = 0.01  # of a vocabulary: releases of one model rename their spare tokens
_WIDTH = "embedding_length"
_LILICORR_TABLES = "lilicorr.slot_embedding.weight", "lilicorr.rank_embedding.weight"


def misfit(target: GgufHeader, head: GgufHeader, kind: HeadKind) -> str | None:
    """Describes the first reason why the head cannot draft for the target. For MTP layers in the
    target's own file, `head` is `target`. Both must list the tensors of all shards."""
    of_kind = {"mtp": _mtp, "gemma4": _gemma4, "eagle3": _eagle3}.get(kind, _dflash)
    try:
        return next(of_kind(target, head), None) or next(_vocabulary(target, head), None)
    except (TypeError, IndexError):
        return "its metadata or the target's has a value of the wrong type or length"


def _mtp(target: GgufHeader, head: GgufHeader) -> Iterator[str]:
    family, count = head.architecture, len(mtp_layers(head))
    if family != target.architecture:
        yield f"it is for a {family} model, and the target is {target.architecture}"
    if not has_mtp_tensors(head):
        yield "the header names MTP layers, but their tensors have been stripped from the file"
    if family not in head_support.RUNS_MTP_LAYERS | head_support.RUNS_ONE_MTP_LAYER:
        yield f"llama.cpp cannot run the MTP layers of a {family} model"
    if count > 1 and family in head_support.RUNS_ONE_MTP_LAYER:
        yield f"it has {count} MTP layers, and llama.cpp runs only one in a {family} model"
    yield from _same_width(target, head.parameter(_WIDTH))
    for key in ("embedding_length_out", "hyper_connection.count"):
        yield from _same(key, head.parameter(key), target.parameter(key))


def _gemma4(target: GgufHeader, head: GgufHeader) -> Iterator[str]:
    """Its layers attend to the KV of the target's last two: a windowed one, and a full one."""
    if target.architecture != "gemma4":
        yield f"it is for a gemma4 model, and the target is {target.architecture}"
    yield from _same_width(target, head.parameter("embedding_length_out"))
    for key in ("key_length", "value_length", "key_length_swa", "value_length_swa"):
        yield from _same(key, *(each.parameter(f"attention.{key}") for each in (head, target)))
    last, windows = layer_count(target) - 1, "attention.sliding_window_pattern"
    if not _in_layer(target, windows, last - 1) or _in_layer(target, windows, last):
        yield "the target's last two layers are not a windowed one and a full one"
    for layer in range(head.parameter("block_count")):
        shared = last - bool(_in_layer(head, windows, layer))
        ours = _in_layer(head, "attention.head_count_kv", layer)
        yield from _same(
            "head_count_kv", ours, _in_layer(target, "attention.head_count_kv", shared)
        )


def _eagle3(target: GgufHeader, head: GgufHeader) -> Iterator[str]:
    yield from _taps(target, head, head_support.GIVES_FINAL_STATE)
    if (count := len(head.parameter("target_layers"))) != _EAGLE3_TAPS:
        yield f"it reads {count} layers, and an EAGLE-3 head reads {_EAGLE3_TAPS}"
    if (layers := head.parameter("block_count")) != 1:
        yield f"it has {layers} layers, and llama.cpp runs an EAGLE-3 head of one"
    yield from _same_width(target, head.parameter("target_hidden_size"))
    for name in ("token_embd.weight", "output.weight"):
        if not _has(head, name) and head.parameter(_WIDTH) != target.parameter(_WIDTH):
            yield f"it lacks {name}, and is not as wide as the target's"


def _dflash(target: GgufHeader, head: GgufHeader) -> Iterator[str]:
    yield from _taps(target, head, head_support.TAPS_LAST_OUTPUT)
    yield from _same_width(target, head.parameter(_WIDTH))
    if not 0 <= head.get("tokenizer.ggml.mask_token_id", -1) < token_count(head):
        yield "it names no mask token"
    block = head.parameter("block_size")
    if block is None and _has(head, "markov_w1.weight"):
        yield "it names no block size"
    if block is not None and block < 2:
        yield f"its block size of {block} leaves no room for a draft"
    for tensor in head.tensors:
        if tensor.name in _LILICORR_TABLES and tensor.kind != GGMLQuantizationType.F32:
            yield f"its {tensor.name} has been quantized, and llama.cpp needs it in F32"


def _taps(target: GgufHeader, head: GgufHeader, with_last: frozenset[str]) -> Iterator[str]:
    """`with_last` has the architectures that also give this head their last layer's output."""
    family, count = target.architecture, layer_count(target)
    if family not in head_support.TAPS_LAYERS:
        yield f"it reads the target's layers, which llama.cpp cannot tap in a {family} model"
    if not (layers := head.parameter("target_layers")):
        yield "it names no layers of the target to read"
    last = count if family in with_last else count - 1
    for layer in layers:
        if not 0 <= layer <= last:
            yield f"it reads layer {layer}, and the target offers layers 0 to {last}"


def _vocabulary(target: GgufHeader, head: GgufHeader) -> Iterator[str]:
    """No padding is allowed, since a head may use the target's embeddings and output layer."""
    if head is target:
        return
    if (ours := token_count(head)) != (theirs := token_count(target)):
        yield f"it has {ours:,} tokens, and the target {theirs:,}"
    yield from _same_tokens(target, head)
    for tensor in head.tensors:
        if tensor.name == "token_embd.weight" and tensor.shape[-1] < theirs:
            yield f"it has embeddings for {tensor.shape[-1]:,} of {theirs:,} tokens"
        if tensor.name == "d2t" and tensor.kind != GGMLQuantizationType.I64:
            yield "its map of tokens, d2t, is not of type I64"
        if tensor.name == "d2t" and not _has(head, "output.weight"):
            yield "it has a reduced vocabulary, and lacks output.weight"


def _same_tokens(target: GgufHeader, head: GgufHeader) -> Iterator[str]:
    """A head never tokenizes, so its tokenizer's type may differ. llama.cpp's converter does write
    another type for an EAGLE-3 head than for its Gemma 4."""
    ours, theirs = (each.get("tokenizer.ggml.tokens", []) for each in (head, target))
    renamed = [at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]
    if len(renamed) > _RENAMED_SHARE * len(theirs):
        at = renamed[0]
        yield (
            f"its vocabulary differs in {len(renamed):,} tokens: "
            f"token {at} is {ours[at]!r}, and the target's {theirs[at]!r}"
        )


def _same_width(target: GgufHeader, width: int | None) -> Iterator[str]:
    if width != (actual := target.parameter(_WIDTH)):
        yield f"it is for a hidden size of {width}, and the target's is {actual}"


def _same(key: str, ours: object, theirs: object) -> Iterator[str]:
    if ours != theirs:
        yield f"its {key} is {ours}, and the target's {theirs}"


def _in_layer(header: GgufHeader, key: str, layer: int) -> Any:
    """Returns a parameter that is either one value or one for each layer."""
    value = header.parameter(key)
    return value[layer] if isinstance(value, list) else value


def token_count(header: GgufHeader) -> int:
    return len(header.get("tokenizer.ggml.tokens", ())) or int(header.parameter("vocab_size", 0))


def _has(header: GgufHeader, name: str) -> bool:
    return any(tensor.name == name for tensor in header.tensors)
