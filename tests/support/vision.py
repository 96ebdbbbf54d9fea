"""Tiny random models with projectors, one for each way in which an image enters a model.

A reply is a string of the words a, b, c and d, and depends on the images.
"""

import hashlib
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
from gguf import TokenType

from common.protocol.images import Image
from tests.support import heads

_WIDTH, _PATCH, _SIDE = 32, 4, 32
_MARKERS = (
    *("\n\n", "<fake_token_around_image>", "<global-img>", "<start_of_image>", "<end_of_image>"),
    *("<|vision_start|>", "<|vision_end|>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
)


def _linear(name, outputs=_WIDTH, inputs=_WIDTH):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _norm(name, width=_WIDTH):
    return {f"{name}.weight": np.ones(width), f"{name}.bias": np.zeros(width)}


def _projector(kind, keys, tensors, attention=None, width=heads.WIDTH):
    layer = attention or _linear("attn_q") | _linear("attn_k") | _linear("attn_v")
    layer |= _linear("attn_out") | _norm("ln1") | _norm("ln2")
    layer |= _linear("ffn_up", 2 * _WIDTH) | _linear("ffn_down", _WIDTH, 2 * _WIDTH)
    shared = {
        "projector_type": kind,
        "has_vision_encoder": True,
        "use_gelu": True,
        "vision.embedding_length": _WIDTH,
        "vision.feed_forward_length": 2 * _WIDTH,
        "vision.block_count": 2,
        "vision.projection_dim": width,
        "vision.attention.head_count": 2,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.image_size": _SIDE,
        "vision.patch_size": _PATCH,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.5] * 3,
    }
    tensors = (
        tensors
        | _norm("v.post_ln")
        | {
            "v.patch_embd.weight": (_WIDTH, 3, _PATCH, _PATCH),
            "v.patch_embd.bias": (_WIDTH,),
            "v.position_embd.weight": ((_SIDE // _PATCH) ** 2, _WIDTH),
        }
    )
    tensors |= {f"v.blk.{n}.{name}": each for n in range(2) for name, each in layer.items()}
    return heads.File("clip", shared | keys, tensors)


def idefics3(width=heads.WIDTH):
    """SmolVLM's kind. A square image is four tiles and an overview, of 16 cells each."""
    keys = {"vision.projector.scale_factor": 2, "vision.preproc_image_size": 2 * _SIDE}
    return _projector("idefics3", keys, {"mm.model.fc.weight": (width, 4 * _WIDTH)}, width=width)


def gemma3():
    """Any image is 16 cells, which all attend to each other."""
    tensors = {"mm.input_projection.weight": (_WIDTH, heads.WIDTH)}
    tensors |= {"mm.soft_emb_norm.weight": (_WIDTH,)}
    return _projector("gemma3", {"vision.projector.scale_factor": 2}, tensors)


def qwen3vl(*, has_deepstack=False):
    """An image has a cell for each 8x8 pixels, from 8 up to 256 cells, and M-RoPE positions."""
    keys = {"vision.image_max_pixels": 128 * 128}
    merged = 4 * _WIDTH
    tensors = _linear("mm.0", merged, merged) | _linear("mm.2", heads.WIDTH, merged)
    tensors |= {"v.patch_embd.weight.1": (_WIDTH, 3, _PATCH, _PATCH)}
    if has_deepstack:
        tensors |= _norm("v.deepstack.0.norm", merged)
        tensors |= _linear("v.deepstack.0.fc1", merged, merged)
        tensors |= _linear("v.deepstack.0.fc2", heads.WIDTH, merged)
    return _projector("qwen3vl_merger", keys, tensors, _linear("attn_qkv", 3 * _WIDTH))


def _qwen3vl_model():
    keys = {"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 1}
    return heads.changed(heads.qwen3(), keys)._replace(architecture="qwen3vl")


KINDS = {
    "tiled": (heads.llama, idefics3),
    "non-causal": (heads.gemma4, gemma3),  # with a sliding window
    "m-rope": (_qwen3vl_model, lambda: qwen3vl(has_deepstack=True)),
    "m-rope-hybrid": (heads.qwen35, qwen3vl),
}


class VisionFiles(NamedTuple):
    model: Path
    projector: Path


def write_model(path, file):
    """Writes one of `heads`' models. The markers of images follow its own tokens."""
    tensors = {}
    for name in {"token_embd.weight", "output.weight"} & file.tensors.keys():
        given = file.tensors[name]
        is_shape = isinstance(given, tuple)
        more = (len(_MARKERS), heads.WIDTH)
        tensors[name] = (given[0] + more[0], more[1]) if is_shape else np.r_[given, np.zeros(more)]
    markers = dict.fromkeys(_MARKERS, TokenType.CONTROL)
    return heads.write(path, heads.changed(file, tensors=tensors), more_tokens=markers)


def write_vision_model(folder, kind="tiled"):
    """Writes a model and its projector, with names by which the one finds the other."""
    model, projector = KINDS[kind]
    return VisionFiles(
        write_model(folder / f"{kind}.gguf", model()),
        heads.write(folder / f"mmproj-{kind}.gguf", projector()),
    )


def noise_png(seed, width=64, height=64):
    """Returns a PNG of a few random blocks of colour."""
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    picture = PIL.Image.fromarray(blocks).resize((width, height), PIL.Image.Resampling.NEAREST)
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def image(seed, at, width=64, height=64):
    data = noise_png(seed, width, height)
    digest = hashlib.sha256(data).hexdigest()
    return Image(at=at, hash=digest, width=width, height=height, data=data)
