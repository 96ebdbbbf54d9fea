"""A llama.cpp model and its context, behind the `Model` protocol."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np

from common.model_file.vocabulary import recorded_log
from worker.backend.llama import devices, footprint, internals, kernels, loading, remote_graphs
from worker.backend.llama.batch import Batch, decode
from worker.backend.llama.memory import LlamaMemory
from worker.backend.llama.recurrent import ConsecutiveMemory, RecurrentMemory
from worker.backend.llama.windowed import WindowedHybridMemory, WindowedMemory
from worker.backend.protocol import Limits, Logits, Span
from worker.config import ModelConfig

_REQUANTIZED_SHARE = 0.001  # of a quantized cache's bytes may change when it is rewritten
# llama.cpp logs this if attention on every layer's device can read just a sequence's own cells.
_READS_OWN_CELLS = "over K/V rows enabled"


def setup_of(config: ModelConfig) -> str:
    """Describes all that the speed of a pass depends on, as the key of stored measurements."""
    file = config.path.stat()
    installed_at = Path(llama_cpp.__file__).stat().st_mtime_ns
    builds = kernels.build_id(), llama_cpp.llama_print_system_info(), installed_at
    return ascii((config, file.st_size, file.st_mtime_ns, devices.hardware(), builds))


class LlamaModel:
    def __init__(self, config: ModelConfig) -> None:
        self._allocated = ExitStack()
        try:
            self._load(config)
        except BaseException:
            self.close()
            raise

    def _load(self, config: ModelConfig) -> None:
        self._allocated.callback(remote_graphs.rebuild_graphs)
        self._model = loading.load_weights(config)
        self._allocated.callback(llama_cpp.llama_model_free, self._model)
        vocab = llama_cpp.llama_model_get_vocab(self._model)
        assert vocab is not None
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        self.trained_length: int = llama_cpp.llama_model_n_ctx_train(self._model)
        with recorded_log() as lines:
            self._context, shape = loading.open_context(self._model, config)
        self._allocated.callback(llama_cpp.llama_free, self._context)
        size = partial(footprint.compute_bytes, self._context)
        self._allocated.enter_context(remote_graphs.tracked(self._context, size))
        if config.adapters:
            loading.apply_adapters(self._model, self._context, config)
        self.opened = loading.Opened(self._model, self._context, shape, config.path)
        self.cells, self.max_batch_size, self.max_outputs = shape[:3]
        gpus = devices.for_layers(config)
        self.device_names = devices.holding_layers(config)
        # Even with -ngl 0, a GPU computes the large batches.
        self.gpu_slots = config.sequences if devices.used_by(config) else 0
        self._batch = Batch(self.max_batch_size)
        handle = llama_cpp.llama_get_memory(self._context)
        assert handle is not None
        is_dense = not any(_READS_OWN_CELLS in line for line in lines)
        self.memory = self._open_memory(handle, shape, is_dense)
        # Vulkan has no RoPE for BF16, so a shift of such keys would abort the process.
        lacks_rope = config.key_type == "bf16" and any(name.startswith("Vulkan") for name in gpus)
        if config.shifts_cells and not lacks_rope and self._can_shift(handle):
            self.memory.limits = self.memory.limits._replace(can_shift=True)
        if self.memory.limits.window_cells:
            self.memory.limits = self.memory.limits._replace(window_share=self._window_share())
        self.setup = setup_of(config)
        self.allocated = footprint.sizes_of(self._context, config)
        on_host = self.allocated[devices.HOST]
        self.mapped_bytes = int(on_host[footprint.MAPPED])
        self.host_kv_bytes = int(on_host[footprint.KV])
        self.repacked_bytes = int(on_host[footprint.REPACKED])

    def _open_memory(
        self, handle: llama_cpp.llama_memory_t, shape: loading.Shape, is_dense: bool
    ) -> LlamaMemory:
        # Some models name a window, and yet keep all their layers in one pool.
        window_cells = shape.window_cells if internals.windowed_part(handle) else 0
        kind: type[LlamaMemory]
        if loading.has_recurrent_state(self._model) or not self._can_truncate(handle):
            rollback = shape.rollback_states
            sequences = shape.batch_ids - shape.checkpoints - shape.spare_ids
            limits = Limits(sequences, rollback, can_shift=False, checkpoints=shape.checkpoints)
            kind = WindowedHybridMemory if window_cells else RecurrentMemory
            kind = ConsecutiveMemory if shape.spare_ids and not rollback else kind
        else:
            window = llama_cpp.llama_model_n_swa(self._model)
            limits = Limits(shape.sequences, None, window, False, window_cells)
            kind = WindowedMemory if shape.window_cells else LlamaMemory
        return kind(self._context, limits, is_dense)

    def _can_shift(self, handle: llama_cpp.llama_memory_t) -> bool:
        """Tests whether shifting one sequence leaves another intact. llama.cpp applies RoPE to
        every key, most by zero. Where RoPE also scales, as with YaRN, that corrupts them all."""
        memory = self.memory
        if memory.limits.is_recurrent or not llama_cpp.llama_memory_can_shift(handle):
            return False
        if self.cells < 3 or memory.limits.sequences < 2:
            return False
        self._run([Span(0, 0, [1], 0), Span(1, 0, [1], 0)])
        before = memory.save(0)
        memory.shift(1, 1)
        self._run([Span(1, 2, [1], 0)])
        changed = float(np.mean(before != memory.save(0)))
        for sequence in (0, 1):
            memory.truncate(sequence, 0)
        return changed < _REQUANTIZED_SHARE

    def _window_share(self) -> float:
        """Measures the windowed layers' share of a token's KV, from the sizes of its states."""
        self._run([Span(0, 0, [0], 0)])
        share = self.memory.state_size(0, is_partial=True) / self.memory.state_size(0)
        self.memory.truncate(0, 0)
        return share

    def _can_truncate(self, handle: llama_cpp.llama_memory_t) -> bool:
        """Tests whether a sequence can be rolled back. Some models that llama.cpp does not call
        recurrent have a recurrent state all the same."""
        if self.cells < 3:
            return True
        for position in range(3):  # a recurrent state rolls back within one pass at most
            self._run([Span(0, position, [0], 1)])
        can_truncate = llama_cpp.llama_memory_seq_rm(handle, 0, 1, -1)
        llama_cpp.llama_memory_seq_rm(handle, 0, -1, -1)
        return bool(can_truncate)

    def decode(self, spans: Sequence[Span]) -> Logits:
        self._run(self.memory.before_pass(spans))
        self.memory.after_pass(spans)
        shape = (sum(span.outputs for span in spans), self.vocabulary_size)
        if not shape[0]:
            return np.empty(shape, np.float32)
        logits: Logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
        return logits

    def _run(self, spans: Sequence[Span]) -> None:
        decode(self._context, self._batch.fill(spans))

    def close_first(self, close: Callable[[], None]) -> None:
        """Has something that uses this model closed just before it."""
        self._allocated.callback(close)

    def close(self) -> None:
        self._allocated.close()
