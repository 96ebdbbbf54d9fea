"""Compares the next-token distributions of Paceline's kernels with those of llama.cpp's.

Rounding activations to bytes makes any change of order visible in the logits. So the yardstick is
how far llama.cpp differs from itself, between passes of one token and of many.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from benchmarks.kernels.graph import own_kernels
from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import Vocabulary
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span
from worker.config import ModelConfig

_TOKENS, _BATCH = 2000, 250

LogProbabilities = NDArray[np.float32]


def run(config: ModelConfig, instruction_set: str, text: str) -> None:
    tokens = Vocabulary(GgufHeader.read(config.path)).tokenize(text, parse_control=False)[:_TOKENS]
    stock = log_probabilities(config, None, tokens, _BATCH)
    print(f"Mean KL divergence from llama.cpp's batched passes, over {len(tokens)} tokens:")
    for choice, batch in ((None, 1), (instruction_set, _BATCH), (instruction_set, 4)):
        other = log_probabilities(config, choice, tokens, batch)
        perplexity = np.exp(-other[np.arange(len(tokens) - 1), tokens[1:]].mean())
        print(
            f"{choice or 'llama.cpp':12} {batch:3} tokens a pass: {divergence(stock, other):.6f}, "
            f"at a perplexity of {perplexity:.3f}",
            flush=True,
        )


def log_probabilities(
    config: ModelConfig, choice: str | None, tokens: Sequence[int], batch: int
) -> LogProbabilities:
    own_kernels().use(choice)
    rows = []
    with closing(LlamaModel(replace(config, max_outputs=batch))) as model:
        for start in range(0, len(tokens), batch):
            chunk = tokens[start : start + batch]
            logits = model.decode([Span(0, start, chunk, len(chunk))])
            logits = logits - logits.max(axis=1, keepdims=True)
            rows.append(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))
    return np.concatenate(rows)


def divergence(base: LogProbabilities, other: LogProbabilities) -> float:
    return float((np.exp(base) * (base - other)).sum(axis=1, dtype=np.float64).mean())
