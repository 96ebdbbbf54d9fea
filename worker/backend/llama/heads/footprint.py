"""Sizes a trained head by a dry run beside its target."""

from contextlib import ExitStack
from dataclasses import dataclass

import llama_cpp

from worker.backend.llama import devices, footprint, kernels
from worker.backend.llama.footprint import COMPUTE, WEIGHTS, Bytes
from worker.backend.llama.heads.kinds import HEAD_CLASSES
from worker.backend.llama.loading import Load, Opened
from worker.config import HeadConfig

# A batch's hidden states stay in the target's compute buffer, are read into its output buffer, and
# are copied from there for the head.
_STATE_COPIES = 3


@dataclass(frozen=True)
class DryHead:
    config: HeadConfig
    max_length: int  # of a draft

    def dry_run(self, opened: Opened, load: Load) -> dict[str, Bytes]:
        """Returns what the head adds to this target, whose weights include its own MTP layers."""
        own, kind = self.config.model, HEAD_CLASSES[self.config.kind]
        with ExitStack() as allocated, kernels.loading(own.placement, own.threads):
            head = kind.open(own, opened, self.max_length, allocated, load)
            sizes = footprint.total(head, own)
        if own.path == opened.path:
            for parts in sizes.values():
                parts[WEIGHTS] = 0
        taps = llama_cpp.llama_model_target_layer_ids_n(head.model)
        width = taps * llama_cpp.llama_model_n_embd(opened.model)
        width = width or llama_cpp.llama_model_n_embd_out(opened.model)
        sizes[devices.HOST][COMPUTE] += _STATE_COPIES * 4 * width * opened.shape.max_batch_size
        return sizes
