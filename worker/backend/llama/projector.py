"""A projector in libmtmd, behind the `Projector` protocol."""

import ctypes
import itertools
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from common.errors import SetupError
from common.model_file.vocabulary import log_llama_errors, take_llama_error
from common.protocol.images import Image
from worker.backend import bitmaps
from worker.backend.llama import devices, mtmd, remote_graphs
from worker.backend.llama.batch import EmbeddingsBatch, decode
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span
from worker.backend.time_slices import TimeSliced
from worker.backend.vision import Embeddings, Encoding, Grid, ImageError, Layout, Tile
from worker.config import ModelConfig, ProjectorConfig

# An encoding can be parked after every so many operations of its graph: about half a layer.
_NODES_PER_PAUSE = 16
# A small image and a large one, which between them have every marker.
_PROBES = [Image(at=1, hash="", width=side, height=side) for side in (64, 2048)]

T = TypeVar("T")

log = logging.getLogger(__name__)


class LlamaProjector:
    def __init__(self, config: ProjectorConfig, target: ModelConfig, model: LlamaModel) -> None:
        self._mtmd, self._model = mtmd.library(), model
        self._micro_batch_size = llama_cpp.llama_n_ubatch(model.opened.context)
        self._width = llama_cpp.llama_model_n_embd_inp(model.opened.model)
        self.device = mtmd.device_of(config, target)
        self._nodes = itertools.count(1)
        self._may_go_on: Callable[[], bool] = lambda: True
        self._encoding: Encoding | None = None
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._between_nodes)

        params = mtmd.params_for(self._within_batch(config, target), target)
        params.cb_eval = self._callback
        log_llama_errors()
        path = os.fsencode(config.path)
        self._context = self._mtmd.mtmd_init_from_file(path, model.opened.model, params)
        remote_graphs.rebuild_graphs()
        problem = self._problem() if self._context else take_llama_error()
        if problem:
            self.close()
            raise SetupError(
                f"the projector {config.path} does not fit {target.path}: {problem}", config.path
            )

    def lay_out(self, images: Sequence[Image]) -> list[Layout]:
        with mtmd.chunks_of(self._context, images) as chunks:
            layouts = _split(chunks, self._filler, self._tile)
        for tile in (part for layout in layouts for part in layout if isinstance(part, Tile)):
            if not tile.is_causal and tile.cells > self._micro_batch_size:
                raise ImageError(
                    f"it needs one pass of {tile.cells} tokens, and the smallest of -c, -b and -ub "
                    f"is {self._micro_batch_size}"
                )
        return layouts

    def encode(self, images: Sequence[Image], tiles: Collection[int]) -> Encoding:
        self._encoding = TimeSliced(partial(self._encode, images, tiles))
        return self._encoding

    def decode(self, span: Span, tile: Tile, first: int, embeddings: Embeddings) -> None:
        memory, context = self._model.memory, self._model.opened.context
        (own,) = memory.before_pass([span])
        if tile.grid:
            places = tile.grid.offsets + (span.position - first) * tile.grid.moves
            positions = places[:, first : first + len(embeddings)]
        else:
            positions = span.position + np.arange(len(embeddings), dtype=np.int32)
        batch = EmbeddingsBatch(own.sequence, embeddings, positions)
        llama_cpp.llama_set_causal_attn(context, tile.is_causal)
        decode(context, batch.struct)
        llama_cpp.llama_set_causal_attn(context, True)
        memory.after_pass([span])

    def close(self) -> None:
        if self._encoding:
            self._encoding.close()
        self._mtmd.mtmd_free(self._context)
        self._context = None
        remote_graphs.rebuild_graphs()

    def _within_batch(self, config: ProjectorConfig, target: ModelConfig) -> ProjectorConfig:
        """Lowers an image's tokens to what one pass takes, if they must all be in one."""
        needs, most = mtmd.needs_of(config, target), self._micro_batch_size
        if needs.is_causal or needs.max_tokens <= most:
            return config
        log.info("images get %d tokens and not %d, unless -ub is raised", most, needs.max_tokens)
        least = config.min_tokens and min(config.min_tokens, most)
        return replace(config, min_tokens=least, max_tokens=most)

    def _problem(self) -> str | None:
        if not self._mtmd.mtmd_support_vision(self._context):
            return "it has no vision encoder"
        self._has_grids = self._mtmd.mtmd_decode_use_mrope(self._context)
        if self._has_grids and llama_cpp.llama_model_n_swa(self._model.opened.model):
            return "Paceline cannot place images in a model with both M-RoPE and a sliding window"
        vocab = llama_cpp.llama_model_get_vocab(self._model.opened.model)
        assert vocab is not None
        tokens = (llama_cpp.llama_token * 4)()
        count = llama_cpp.llama_tokenize(vocab, mtmd.FILLER, 1, tokens, 4, False, False)
        self._filler = list(tokens[:count])
        try:
            layouts = self.lay_out(_PROBES)
        except ImageError as error:
            return f"for an image, {error}"
        if any(isinstance(part, int) and part < 0 for layout in layouts for part in layout):
            return "the model's vocabulary lacks the tokens that mark an image"
        return None

    def _tile(self, chunk: int) -> Tile:
        cells = self._mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if not cells:
            raise ImageError("the projector gives it no tokens")
        grid = None
        if self._has_grids:
            offsets, next_offsets = (self._positions(chunk, cells, start) for start in (0, 1))
            grid = Grid(offsets, next_offsets - offsets)
        is_causal = not self._mtmd.mtmd_decode_use_non_causal(self._context, chunk)
        return Tile(cells, self._mtmd.mtmd_input_chunk_get_n_pos(chunk), is_causal, grid)

    def _positions(self, chunk: int, cells: int, start: int) -> NDArray[np.int32]:
        found = (self._mtmd.mtmd_decoder_pos * cells)()
        tokens = self._mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        self._mtmd.mtmd_helper_image_get_decoder_pos(tokens, start, found)
        # libmtmd gives t, x, y and z, and a batch takes t, y, x and z.
        return np.frombuffer(found, np.int32).reshape(cells, 4).T[[0, 2, 1, 3]]

    def _encode(
        self, images: Sequence[Image], tiles: Collection[int], may_go_on: Callable[[], bool]
    ) -> Iterator[Embeddings]:
        self._may_go_on = may_go_on
        with mtmd.chunks_of(self._context, images, bitmaps.pixels_of(images[-1])) as chunks:
            layout = _split(chunks, self._filler, ctypes.c_void_p)[-1]
            handles = [part.value for part in layout if not isinstance(part, int)]
            for chunk in (handles[index] for index in sorted(tiles)):
                status = self._mtmd.mtmd_encode_chunk(self._context, chunk)
                remote_graphs.rebuild_graphs()
                if status:
                    raise ImageError(f"the projector cannot encode it: {take_llama_error()}")
                shape = self._mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width
                output = self._mtmd.mtmd_get_output_embd(self._context)
                yield np.ctypeslib.as_array(output, shape).copy()

    def _between_nodes(self, _node: int, is_asking: bool, _data: int) -> bool:
        """ggml asks about each operation whether to call back after it, and then whether to go on.
        A GPU's graph has several parts, and giving up one would leave the next with garbage."""
        if is_asking:
            return next(self._nodes) % _NODES_PER_PAUSE == 0
        remote_graphs.rebuild_graphs()  # this image may have needed a larger buffer
        return self._may_go_on() or self.device != devices.HOST


def _split(chunks: list[int], filler: list[int], tile: Callable[[int], T]) -> list[list[int | T]]:
    """Returns each image's markers and tiles, which lie between runs of filler."""
    parts: list[int | T] = []
    for chunk in chunks:
        parts += tokens if (tokens := mtmd.tokens_of(chunk)) else [tile(chunk)]
    images: list[list[int | T]] = [[]]
    at = 0
    while at < len(parts):
        is_filler = parts[at : at + len(filler)] == filler
        if is_filler:
            images.append([])
        else:
            images[-1].append(parts[at])
        at += len(filler) if is_filler else 1
    return [image for image in images if image]
