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
from worker.sampling.truncation import best_of, top, truncate, winner_of_row

# Without a top-k, a drafter's confidence is its pick's share among this many tokens, or when
# greedy, among those whose logits are this near.
_RIVALS = 32
_FARTHEST_RIVAL = 10
_NEVER = np.float32(-np.inf)


class Sampler:
    def __init__(self, sampling: Sampling, prompt_length: int, banned: Collection[int] = ()):
        self.sampling = sampling = replace(sampling, banned=[*sampling.banned, *banned])
        self.constraint: Constraint | None = None
        self._prompt_length = prompt_length
        bias = sampling.logit_bias | dict.fromkeys(sampling.banned, -math.inf)
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._counts_reply = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._checks_recent = sampling.repeat_penalty != 1 and sampling.repeat_last_n > 0

    def pick(self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int] = ()) -> int:
        """The token after `tokens`, which are the prompt and the reply so far, and `proposed`."""
        sampling, logits = self.sampling, self._adjust(logits, tokens, proposed)
        best = best_of(logits)
        if not math.isfinite(logits[best]):
            if self.constraint:
                raise GrammarError("every token that it allows here is banned")
            raise ValueError("the model gave no token a finite score")
        if sampling.temperature == 0:
            return best
        noise = Gumbel(sampling.seed, len(tokens) + len(proposed))
        if not 0 < sampling.top_k < len(logits):
            return winner_of_row(logits, best, sampling, noise)
        rivals = truncate(logits, top(logits, sampling.top_k), sampling)
        if len(rivals) == 1:
            return int(rivals[0])
        return int(rivals[(logits[rivals] + sampling.temperature * noise.of(rivals)).argmax()])

    def guess(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> tuple[int, float]:
        """A drafter's pick after `tokens` and `proposed`, and its confidence: how clearly that
        pick leads once the noise is in, which is what decides whether the target agrees."""
        rivals, scores = self._rivals(logits, tokens, proposed)
        first = scores.argmax()
        if not math.isfinite(scores[first]):
            return int(rivals[first]), 0.0
        return int(rivals[first]), float(1 / np.exp(scores - scores[first]).sum())

    def rank(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int], count: int
    ) -> list[tuple[int, float]]:
        """As `guess`, with the runners-up."""
        rivals, scores = self._rivals(logits, tokens, proposed)
        best = np.argsort(-scores)[:count]
        if not math.isfinite(scores[best[0]]):
            return [(int(rivals[best[0]]), 0.0)]
        weights = np.exp(scores - scores[best[0]])
        shares = weights[best] / weights.sum()
        return list(zip(rivals[best].tolist(), shares.tolist(), strict=True))

    def _rivals(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> tuple[Ids, NDArray[np.float64]]:
        sampling, logits = self.sampling, self._adjust(logits, tokens, proposed)
        best = best_of(logits)
        if not math.isfinite(logits[best]):
            return np.array([best]), np.array([-math.inf])
        if sampling.temperature == 0:
            rivals = np.flatnonzero(logits >= logits[best] - _FARTHEST_RIVAL)
            scores = logits[rivals].astype(np.float64)
        else:
            noise = Gumbel(sampling.seed, len(tokens) + len(proposed))
            has_top_k = 0 < sampling.top_k < len(logits)
            rivals = truncate(
                logits, top(logits, sampling.top_k if has_top_k else _RIVALS), sampling
            )
            if not has_top_k:
                rivals = np.union1d(rivals, winner_of_row(logits, best, sampling, noise))
            scores = logits[rivals] + sampling.temperature * noise.of(rivals)
        return rivals, scores

    def _adjust(self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]) -> Logits:
        if self.constraint:
            logits = np.where(self.constraint.mask(proposed)[: len(logits)], logits, _NEVER)
        if not (self._biased.size or self._counts_reply or self._checks_recent):
            return logits
        sampling, logits = self.sampling, logits.copy()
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


def _count(tokens: list[int], vocabulary_size: int) -> tuple[Ids, Ids]:
    ids = np.array(tokens, np.intp)
    return np.unique(ids[ids < vocabulary_size], return_counts=True)
