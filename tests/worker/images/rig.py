"""An engine on a tiny model with a real projector, and libmtmd's own helper as the reference."""

import ctypes
import dataclasses

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from msgspec.structs import replace

from tests.support import heads
from tests.support.checkpoints import model_config
from tests.support.processes import metric_total
from tests.support.scripted import Driver, engine_parts, job
from tests.worker.kv.real_models import EXACT, VOCABULARY, Model
from worker.backend.llama.projector import LlamaProjector
from worker.backend.protocol import Span
from worker.config import Caching, HeadConfig, ProjectorConfig
from worker.engine.assembly import build_engine
from worker.engine.image_prefill import Vision
from worker.head_startup import load_head

CACHING = Caching(is_on=True, host_bytes=2**24)
_ROUNDING = 0.01  # Gemma's GELU goes through a table of F16 values


def text(count, first=40):
    return [first + 7 * index % 200 for index in range(count)]


def asking(name, prompt, *images, max_tokens=6, **options):
    """Returns a greedy job with logprobs, which show a misplaced cell even if no token changes."""
    return replace(job(name, prompt, max_tokens, **options), images=list(images), logprobs=0)


class Rig(Driver):
    def __init__(
        self, files, cleanup, *, cells=512, batch=512, encoded_bytes=2**20, head=None, **options
    ):
        """`head` is a trained head's kind and path."""
        options = {"caching": CACHING, "vocabulary": VOCABULARY} | options
        states = {"caches_prompts": True, "rollback_states": 3, "checkpoints": 1}
        config = model_config(files.model, cells=cells, micro_batch_size=batch, **EXACT, **states)
        config = dataclasses.replace(config, loads_mtp=bool(head) and head[1] == files.model)
        model = self.target = Model(config)
        cleanup.callback(self.target.close)
        self.projector = LlamaProjector(ProjectorConfig(path=files.projector), config, self.target)
        cleanup.callback(self.projector.close)
        vision = Vision(self.projector, cells, encoded_bytes)
        if head:
            own = dataclasses.replace(config, path=head[1])
            model = load_head(HeadConfig(kind=head[0], model=own), self.target, 3)
            model.curve, model.clock = self.target.curve, self.target.clock
        self.parts = dataclasses.replace(engine_parts(model, **options), vision=vision)
        super().__init__(build_engine(self.parts))

    def count(self, name, **labels):
        return metric_total(self.parts.metrics.text(), f"{name}_total", **labels)


class Reference:
    """Evaluates each prompt afresh, with `mtmd_helper_eval_chunks` for its images."""

    def __init__(self, files, cleanup):
        self._model = Model(model_config(files.model, cells=1024, **EXACT))
        cleanup.callback(self._model.close)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.flash_attn_type = 1, llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = mtmd.mtmd_init_from_file(
            bytes(files.projector), self._model.opened.model, params
        )
        cleanup.callback(mtmd.mtmd_free, self._context)

    def check(self, request, result):
        """Asserts that each token of a reply is the reference's, with the same logprob."""
        self._model.memory.clear()
        position, start = 0, 0
        for image in request.images:
            if between := request.prompt[start : image.at]:
                self._model.decode([Span(0, position, between, 0)])
            position, start = self._evaluate(image, position + len(between)), image.at
        rest = request.prompt[start:] + request.written + result.ids[:-1]
        logits = self._model.decode([Span(0, position, rest, len(result.ids))])
        expected = logits.max(1) - np.log(np.exp(logits, dtype=float).sum(1))
        found = [each.logprob for each in result.logprobs]
        assert np.abs(logits.max(1) - logits[range(len(found)), result.ids]).max() < _ROUNDING
        assert np.abs(expected - found).max() < _ROUNDING, request.id
        assert set(result.ids) <= set(heads.WORDS)

    def _evaluate(self, image, position):
        pixels = ctypes.cast(image.pixels(), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(image.width, image.height, pixels)
        marker, chunks = mtmd.mtmd_default_marker(), mtmd.mtmd_input_chunks_init()
        prompt = mtmd.mtmd_input_text(marker, len(marker), False, True)
        assert not mtmd.mtmd_tokenize(
            self._context, chunks, prompt, (ctypes.c_void_p * 1)(bitmap), 1
        )
        after, context = llama_cpp.llama_pos(position), self._model.opened.context
        assert not mtmd.mtmd_helper_eval_chunks(
            self._context, context, chunks, position, 0, 512, False, after
        )
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return after.value
