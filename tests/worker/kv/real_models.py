"""Tiny llama.cpp models for tests of the cache, and a check of every row of their logits."""

from itertools import count

import numpy as np

from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span
from worker.costs.curve import CostCurve
from worker.kv.pool import KvPool
from worker.slots.slot import WorkerVocabulary

# With these, logits do not depend on the shape of a batch beyond rounding.
EXACT = {"key_type": "f32", "value_type": "f32", "flash_attention": "off", "threads": 1}
STATES = {"caches_prompts": True, "shifts_cells": True, "rollback_states": 3}
VOCABULARY = WorkerVocabulary(lambda token: b"x", frozenset())


class Model(LlamaModel):
    """With set costs and a clock that stands still, so that a seed decides every step."""

    clock = staticmethod(lambda: 0.0)
    curve = property(lambda self: CostCurve({1: 0.1, 64: 2.0}, self.max_batch_size))


def check_logits(monkeypatch, models, reference, stride=1):
    """Checks these models' logits against a prefill of the whole text into an empty cache.
    It takes each sequence's first logits, and those of every `stride`th pass."""
    run, passes, seen = KvPool.run, count(), set()

    def checked(pool, feeds):
        outputs = run(pool, feeds)
        is_due = next(passes) % stride == 0
        for feed, logits in zip(feeds, outputs, strict=True):
            if feed.outputs and pool.model in models and (is_due or feed.sequence not in seen):
                seen.add(feed.sequence)
                reference.memory.truncate(1, 0)
                expected = reference.decode([Span(1, 0, feed.sequence.tokens, feed.outputs)])
                assert np.abs(logits - expected).max() < 2e-3
        return outputs

    monkeypatch.setattr(KvPool, "run", checked)
