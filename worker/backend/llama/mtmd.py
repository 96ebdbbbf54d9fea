"""Opens a projector with libmtmd, for real or only to size it, and asks it for images' chunks."""

import ctypes
import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import llama_cpp

from common.errors import SetupError
from common.model_file.vocabulary import log_callback, log_llama_errors, take_llama_error
from common.protocol.images import Image
from worker.backend import bitmaps
from worker.backend.llama import cpp_map, devices
from worker.backend.vision import ImageError
from worker.config import ModelConfig, ProjectorConfig

# Stands for the text before an image. No projector has it among its markers.
FILLER = b"~"
# One projector aligns an image to a multiple of this many cells, so the filler keeps that phase.
_ALIGNMENT = 4


class Needs(NamedTuple):
    sizes: dict[str, int]  # of the weights and compute buffers, in bytes by device
    max_tokens: int  # for an image, or -1 if the projector sets no limit
    is_causal: bool


class _Usage(ctypes.Structure):
    _fields_ = [
        ("sizes", cpp_map.Map),
        ("max_tokens", ctypes.c_int),
        ("is_non_causal", ctypes.c_bool),
    ]


@functools.cache
def library() -> Any:
    """Loads libmtmd on first use, since a build of llama.cpp may be without it."""
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError) as error:
        raise SetupError(f"this build of llama.cpp has no libmtmd: {error}") from None
    mtmd_cpp.mtmd_log_set(log_callback, ctypes.c_void_p(0))
    return mtmd_cpp


def device_of(config: ProjectorConfig, target: ModelConfig) -> str:
    """The projector runs on the target's first GPU, even if that has none of its layers."""
    return next(iter(devices.for_layers(target) if config.offloads else ()), devices.HOST)


def params_for(config: ProjectorConfig, target: ModelConfig) -> Any:
    params, device = library().mtmd_context_params_default(), device_of(config, target)
    params.use_gpu = device != devices.HOST
    params.device = devices.select([device])[device] if params.use_gpu else None
    params.print_timings = False
    params.n_threads = target.batch_threads or target.threads
    if target.flash_attention == "off":
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    params.image_min_tokens = config.min_tokens or -1
    params.image_max_tokens = config.max_tokens or -1
    return params


def needs_of(config: ProjectorConfig, target: ModelConfig) -> Needs:
    """Sizes a projector by a dry run."""
    params = params_for(config, target)
    cpu = devices.cpu()  # this starts the backends, which the dry run needs
    # libmtmd has no C function for this.
    measure = ctypes.CFUNCTYPE(_Usage, ctypes.c_char_p, type(params))(
        ("_Z21mtmd_get_memory_usagePKc19mtmd_context_params", library()._libmtmd)
    )
    log_llama_errors()
    usage = measure(os.fsencode(config.path), params)
    sizes = Counter[str]()
    for device, size in cpp_map.entries(usage.sizes, 2):
        is_host = device in (0, cpu)  # the host's plain buffers have no device
        sizes[devices.HOST if is_host else device_of(config, target)] += size
    if not sizes:
        cause = take_llama_error()
        raise SetupError(f"cannot load the projector {config.path}: {cause}", config.path)
    return Needs(sizes, usage.max_tokens, not usage.is_non_causal)


@contextmanager
def chunks_of(
    context: int, images: Sequence[Image], last_pixels: bytes | None = None
) -> Iterator[list[int]]:
    """Yields the chunks of a prompt's images, each after some filler. Only the last image's can be
    encoded, and only if its pixels are given. The others count, since some models number images."""
    mtmd, parts, start = library(), [], 0
    filler = ctypes.pointer(mtmd.mtmd_input_text(FILLER, len(FILLER), False, False))
    with ExitStack() as allocated:
        for number, image in enumerate(images, 1):
            pixels = last_pixels if number == len(images) else None
            data = ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
            bitmap = mtmd.mtmd_bitmap_init(*bitmaps.size_of(image), data)
            allocated.callback(mtmd.mtmd_bitmap_free, bitmap)
            parts += [mtmd.mtmd_input_part(filler, None)] * (
                (image.at - start - 1) % _ALIGNMENT + 1
            )
            parts.append(mtmd.mtmd_input_part(None, bitmap))
            start = image.at
        chunks = mtmd.mtmd_input_chunks_init()
        allocated.callback(mtmd.mtmd_input_chunks_free, chunks)
        pointers = (ctypes.POINTER(mtmd.mtmd_input_part) * len(parts))(*map(ctypes.pointer, parts))
        if mtmd.mtmd_tokenize_from_parts(context, chunks, pointers, len(parts), False):
            raise ImageError(take_llama_error())
        count = mtmd.mtmd_input_chunks_size(chunks)
        yield [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)]


def tokens_of(chunk: int) -> list[int]:
    """Returns the tokens of a text chunk, and none for a tile."""
    count = ctypes.c_size_t()
    tokens = library().mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
    return list(tokens[: count.value]) if count.value else []
