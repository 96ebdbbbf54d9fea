"""Picks a token from a row of logits, for the target and for a draft model alike.

The order is llama-server's: bias, penalties, top-k, top-p, min-p, and temperature last. The pick
is the argmax of `logit + temperature * noise`, which with Gumbel noise is an exact sample from
the softmax. It depends only on the logits and the tokens before, never on earlier calls.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from common.messages import Sampling
from worker.model import Logits
from worker.noise import gumbel

_Ids = NDArray[np.intp]

# A score this far below the best has under a hundred-thousandth of its weight.
_NEGLIGIBLE = 12.0


class Sampler:
    def __init__(self, sampling: Sampling, prompt_length: int, banned: Collection[int] = ()):
        self._sampling = sampling
        self._prompt_length = prompt_length
        bias = sampling.logit_bias | dict.fromkeys([*sampling.banned, *banned], -math.inf)
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._counts_reply = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._checks_recent = sampling.repeat_penalty != 1 and sampling.repeat_last_n > 0

    def pick(self, logits: Logits, tokens: Sequence[int]) -> int:
        """The token that follows `tokens`, which are the prompt and the reply so far."""
        candidates, scores = self._score(logits, tokens, ())
        best = int(scores.argmax())
        if not math.isfinite(scores[best]):
            raise ValueError("the model gave no token a finite score")
        return best if candidates is None else int(candidates[best])

    def guess(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> tuple[int, float]:
        """A drafter's pick after `tokens` and `proposed`, and its confidence: how clearly that
        pick leads once the noise is in, which is what decides whether the target agrees."""
        candidates, scores = self._score(logits, tokens, proposed)
        best = int(scores.argmax())
        token = best if candidates is None else int(candidates[best])
        if not math.isfinite(scores[best]):
            return token, 0.0
        rivals = scores[scores >= scores[best] - _NEGLIGIBLE]
        return token, float(1 / np.exp(rivals - scores[best]).sum())

    def _score(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> tuple[_Ids | None, NDArray[np.floating]]:
        """The candidates (None for all tokens) and their scores."""
        sampling = self._sampling
        logits = self._adjust(logits, tokens, proposed)
        if sampling.temperature == 0 or not math.isfinite(logits.max()):
            return None, logits
        candidates = _truncate(logits, sampling)
        noise = gumbel(sampling.seed, len(tokens) + len(proposed), candidates)
        return candidates, logits[candidates] + sampling.temperature * noise

    def _adjust(self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]) -> Logits:
        if not (self._biased.size or self._counts_reply or self._checks_recent):
            return logits
        sampling, logits = self._sampling, logits.copy()
        # A draft model may lack the last ids of the target's vocabulary.
        known = self._biased < len(logits)
        logits[self._biased[known]] += self._bias[known]
        if self._checks_recent:
            window = -sampling.repeat_last_n
            recent, _ = _count([*tokens[window:], *proposed][window:], len(logits))
            penalty, values = sampling.repeat_penalty, logits[recent]
            logits[recent] = np.where(values > 0, values / penalty, values * penalty)
        if self._counts_reply:
            seen, counts = _count([*tokens[self._prompt_length :], *proposed], len(logits))
            logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return logits


def _count(tokens: list[int], vocabulary_size: int) -> tuple[_Ids, _Ids]:
    ids = np.array(tokens, np.intp)
    return np.unique(ids[ids < vocabulary_size], return_counts=True)


def _truncate(logits: Logits, sampling: Sampling) -> _Ids:
    """The tokens that survive top-k, top-p and min-p. The best one always does."""
    if 0 < sampling.top_k < len(logits):
        candidates = np.argpartition(logits, -sampling.top_k)[-sampling.top_k :]
        logits = logits[candidates]
    else:
        candidates = np.arange(len(logits))
    if sampling.top_p == 1 and sampling.min_p == 0:
        return candidates
    weights = np.exp(logits - logits.max())
    total = float(weights.sum())
    # Tokens under this floor hold less than 1 - top_p between them, so they need no sorting.
    floor = max(sampling.min_p, min((1 - sampling.top_p) * total / len(weights), 1.0))
    kept = np.flatnonzero(weights >= floor)
    if sampling.top_p < 1:
        kept = kept[np.lexsort((candidates[kept], -weights[kept]))]
        mass = np.cumsum(weights[kept], dtype=np.float64)
        kept = kept[: np.searchsorted(mass, sampling.top_p * total) + 1]
    return candidates[kept]
