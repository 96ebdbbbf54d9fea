"""Checks that a model computes numbers: at start-up, and after a request got none from it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.errors import DamagedModelError
from worker.backend.protocol import Logits, Model, Span

_PROBE_TOKENS = 4


def is_usable(row: Logits) -> bool:
    """Whether a row has a finite best logit, and no NaN. Some models mask tokens with -inf."""
    return bool(np.isfinite(row.max()))


def probe_tokens(vocabulary_size: int, count: int) -> list[int]:
    """Avoids the first and the last ids, whose embeddings were often never trained."""
    return [vocabulary_size * (at + 1) // (2 * count) for at in range(count)]


def check_output(model: Model, path: Path | None = None, more: Sequence[int] = ()) -> None:
    """Runs a few fixed tokens, and then `more`, through a model whose KV cache is empty."""
    count = min(_PROBE_TOKENS, model.max_batch_size, model.cells)
    tokens = probe_tokens(model.vocabulary_size, count)
    tokens += [token for token in more if 0 <= token < model.vocabulary_size]
    for start in range(0, len(tokens), count):
        is_sound = is_usable(model.decode([Span(0, 0, tokens[start : start + count], 1)])[0])
        model.memory.truncate(0, 0)
        if not is_sound:
            raise DamagedModelError(
                f"{path or 'the model'} gives logits that are not finite: "
                "its weights are damaged, or its device fails",
                path,
            )
