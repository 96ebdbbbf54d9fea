"""Picks a token from a row of logits, for the target and for a draft model alike.

The order is llama-server's: grammar, bias, penalties, top-k, top-p, min-p, and temperature last.
The pick is the argmax of `logit + temperature * noise`, which with Gumbel noise is an exact sample
from the softmax. It depends only on the logits and the tokens before, never on earlier calls.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from common.protocol.messages import Sampling
from worker.backend.protocol import Logits
from worker.sampling.grammar import Constraint, GrammarError
from worker.sampling.noise import Gumbel, Ids
from worker.sampling.truncation import argmax, sample_without_top_k, top, truncate

# A draft token's confidence is a softmax over the top k. Without a top-k it is over this many
# tokens, and at temperature 0 over those whose logits are within this margin of the best.
_CONFIDENCE_TOKENS = 32
_CONFIDENCE_MARGIN = 10
_MASKED = np.float32(-np.inf)


class Sampler:
    def __init__(self, sampling: Sampling, prompt_length: int, banned: Collection[int] = ()):
        self.sampling = sampling = replace(sampling, banned=[*sampling.banned, *banned])
        self.constraint: Constraint | None = None
        self._prompt_length = prompt_length
        bias = sampling.logit_bias | dict.fromkeys(sampling.banned, -math.inf)
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._penalizes_counts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._penalizes_repeats = sampling.repeat_penalty != 1 and sampling.repeat_last_n > 0

    def pick(self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int] = ()) -> int:
        """Samples the token after `tokens` (the prompt and the reply) and the draft `proposed`."""
        sampling, logits = self.sampling, self._adjust(logits, tokens, proposed)
        best = argmax(logits)
        if not math.isfinite(logits[best]):
            if self.constraint:
                raise GrammarError("every token that it allows here is banned")
            raise ValueError("no token has a finite score after the bans, bias and penalties")
        if sampling.temperature == 0:
            return best
        noise = Gumbel(sampling.seed, len(tokens) + len(proposed))
        if not 0 < sampling.top_k < len(logits):
            return sample_without_top_k(logits, best, sampling, noise)
        ids = truncate(logits, top(logits, sampling.top_k), sampling)
        if len(ids) == 1:
            return int(ids[0])
        return int(ids[(logits[ids] + sampling.temperature * noise.of(ids)).argmax()])

    def draft(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> tuple[int, float]:
        """Samples a draft token as `pick` would, and returns it with its confidence. That is its
        softmax share after the noise is added, since the target will add the same noise."""
        ids, scores = self._candidates(logits, tokens, proposed)
        first = scores.argmax()
        if not math.isfinite(scores[first]):
            return int(ids[first]), 0.0
        return int(ids[first]), float(1 / np.exp(scores - scores[first]).sum())

    def top_drafts(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int], count: int
    ) -> list[tuple[int, float]]:
        """Returns the `count` best draft tokens with their confidences, the best first."""
        ids, scores = self._candidates(logits, tokens, proposed)
        best = np.argsort(-scores)[:count]
        if not math.isfinite(scores[best[0]]):
            return [(int(ids[best[0]]), 0.0)]
        weights = np.exp(scores - scores[best[0]])
        shares = weights[best] / weights.sum()
        return list(zip(ids[best].tolist(), shares.tolist(), strict=True))

    def _candidates(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> tuple[Ids, NDArray[np.float64]]:
        sampling, logits = self.sampling, self._adjust(logits, tokens, proposed)
        best = argmax(logits)
        if not math.isfinite(logits[best]):
            return np.array([best]), np.array([-math.inf])
        if sampling.temperature == 0:
            ids = (logits >= logits[best] - _CONFIDENCE_MARGIN).nonzero()[0]
            scores = logits[ids].astype(np.float64)
        else:
            noise = Gumbel(sampling.seed, len(tokens) + len(proposed))
            has_top_k = 0 < sampling.top_k < len(logits)
            count = sampling.top_k if has_top_k else _CONFIDENCE_TOKENS
            ids = truncate(logits, top(logits, count), sampling)
            if not has_top_k:
                ids = np.union1d(ids, sample_without_top_k(logits, best, sampling, noise))
            scores = logits[ids] + sampling.temperature * noise.of(ids)
        return ids, scores

    def _adjust(self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]) -> Logits:
        """Applies the grammar, bias and penalties. The caller's logits are left unchanged."""
        if self.constraint:
            logits = np.where(self.constraint.mask(proposed)[: len(logits)], logits, _MASKED)
        if not (self._biased.size or self._penalizes_counts or self._penalizes_repeats):
            return logits
        sampling, logits = self.sampling, logits.copy()
        # A draft model may lack the last ids of the target's vocabulary.
        known = self._biased < len(logits)
        logits[self._biased[known]] += self._bias[known]
        if self._penalizes_repeats:
            window = -sampling.repeat_last_n
            recent, _ = _count([*tokens[window:], *proposed][window:], len(logits))
            penalty, values = sampling.repeat_penalty, logits[recent]
            logits[recent] = np.where(values > 0, values / penalty, values * penalty)
        if self._penalizes_counts:
            seen, counts = _count([*tokens[self._prompt_length :], *proposed], len(logits))
            logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return logits


def _count(tokens: list[int], vocabulary_size: int) -> tuple[Ids, Ids]:
    ids = np.array(tokens, np.intp)
    return np.unique(ids[ids < vocabulary_size], return_counts=True)
