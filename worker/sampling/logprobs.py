"""The log-probabilities of a token and of the likeliest ones, from a row of logits."""

from collections.abc import Callable

import numpy as np

from common.protocol.messages import Logprob
from worker.backend.protocol import Logits
from worker.sampling.truncation import top

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def logprob_of(token: int, logits: Logits, top_n: int, piece: Callable[[int], bytes]) -> Logprob:
    highest = float(logits.max())
    total = highest + float(np.log(np.exp(logits - highest).sum(dtype=np.float64)))

    def entry(token: int, others: list[Logprob]) -> Logprob:
        return Logprob(token, piece(token), max(_IMPOSSIBLE, float(logits[token]) - total), others)

    best = top(logits, top_n).tolist() if top_n else []
    best.sort(key=lambda each: (-logits[each], each))
    return entry(token, [entry(each, []) for each in best])
