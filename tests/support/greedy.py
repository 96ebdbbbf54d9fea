"""Checks a greedy reply against the CPU."""

from contextlib import closing

import numpy as np

from tests.support.checkpoints import model_config
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span

# Logits of a Q8_0 model move by a few tenths with the kernels and the shape of the batch.
NEAR_TIE = 0.5


def cpu_model(path, **options):
    return closing(LlamaModel(model_config(path, devices=(), threads=1, **options)))


def assert_greedy(model, prompt, reply):
    """Checks that each token of the reply is the model's first choice there, or nearly tied with
    it. Unlike a comparison of two replies, this goes on after the first difference."""
    logits = model.decode([Span(0, 0, [*prompt, *reply[:-1]], len(reply))])
    behind = logits.max(axis=1) - logits[np.arange(len(reply)), reply]
    model.memory.truncate(0, 0)
    assert behind.max() < NEAR_TIE, behind
    assert np.mean(behind == 0) > 0.7, behind
