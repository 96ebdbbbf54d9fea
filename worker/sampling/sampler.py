"""Picks a token from a row of logits, for the target and for a draft model alike.

The grammar and the bias come first, and then llama-server's samplers, usually temperature last.
The pick is the argmax of `logit + temperature * noise`, which with Gumbel noise is an exact sample
from the softmax. It depends only on the logits and the tokens before, never on earlier calls.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from common.protocol.messages import SamplerName, Sampling
from common.protocol.samplers import active_samplers, needs_chain
from worker.backend.protocol import Logits
from worker.sampling.chain import Chain, Penalty, as_row
from worker.sampling.dry import Dry
from worker.sampling.grammar import Constraint, GrammarError
from worker.sampling.noise import Gumbel, Ids
from worker.sampling.penalties import Penalties
from worker.sampling.truncation import argmax, gumbel_max, sample_without_top_k, top, truncate

# A draft token's confidence is a softmax over the top k. Without a top-k it is over this many
# tokens, and at temperature 0 over those whose logits are within this margin of the best.
_CONFIDENCE_TOKENS = 32
_CONFIDENCE_MARGIN = 10
# With more survivors than this, noise is made only for those that could win.
_MANY_SURVIVORS = 4096
_MASKED = np.float32(-np.inf)


class Sampler:
    def __init__(self, sampling: Sampling, prompt_length: int, banned: Collection[int] = ()):
        self.sampling = sampling = replace(sampling, banned=[*sampling.banned, *banned])
        self.constraint: Constraint | None = None
        bias = sampling.logit_bias | dict.fromkeys(sampling.banned, -math.inf)
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        active, penalties = active_samplers(sampling), dict[SamplerName, Penalty]()
        if "penalties" in active:
            penalties["penalties"] = Penalties(sampling, prompt_length).apply
        if "dry" in active:
            penalties["dry"] = Dry(sampling).apply
        self._needs_chain = needs_chain(sampling)
        # In the usual order they come first. In a chain, each has its own place.
        self._penalties = [] if self._needs_chain else list(penalties.values())
        self._chain = Chain(sampling, penalties if self._needs_chain else {})

    def pick(self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int] = ()) -> int:
        """Samples the token after `tokens` (the prompt and the reply) and the draft `proposed`."""
        sampling, logits = self.sampling, self._adjust(logits, tokens, proposed)
        best = argmax(logits)
        if not math.isfinite(logits[best]):
            if self.constraint:
                raise GrammarError("every token that it allows here is banned")
            raise ValueError("no token has a finite score after the bans, bias and penalties")
        if self._needs_chain:
            ids, scores = self._chain_candidates(logits, tokens, proposed)
            return int(ids[scores.argmax()])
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

    def distribution(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> Logits:
        """Returns logits whose softmax is what `pick` samples from."""
        adjusted = self._adjust(logits, tokens, proposed)
        ids, values = self._chain.run(adjusted, tokens, proposed)
        values = values - values.max()
        if self._chain.temperature == 0:
            return as_row(ids[[values.argmax()]], np.zeros(1, np.float32), len(logits))
        return as_row(ids, values / np.float32(max(self._chain.temperature, 1e-6)), len(logits))

    def _candidates(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> tuple[Ids, NDArray[np.float64]]:
        sampling, logits = self.sampling, self._adjust(logits, tokens, proposed)
        best = argmax(logits)
        if not math.isfinite(logits[best]):
            return np.array([best]), np.array([-math.inf])
        if self._needs_chain:
            return self._chain_candidates(logits, tokens, proposed)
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

    def _chain_candidates(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> tuple[Ids, NDArray[np.float64]]:
        """Returns survivors of the chain, the winner among them, and their noisy scores."""
        ids, values = self._chain.run(logits, tokens, proposed)
        if (temperature := self._chain.temperature) == 0:
            return ids, values.astype(np.float64)
        noise = Gumbel(self.sampling.seed, len(tokens) + len(proposed))
        if len(ids) > _MANY_SURVIVORS:
            row = as_row(ids, values, len(logits))
            winner = gumbel_max(row, argmax(row), float(values.min()), temperature, noise)
            ids = np.union1d(top(row, _CONFIDENCE_TOKENS), winner)
            values = row[ids]
        return ids, values + temperature * noise.of(ids)

    def _adjust(self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]) -> Logits:
        """Applies the grammar, bias and penalties. The caller's logits are left unchanged."""
        if self.constraint:
            logits = np.where(self.constraint.mask(proposed)[: len(logits)], logits, _MASKED)
        if not (self._biased.size or self._penalties):
            return logits
        logits = logits.copy()
        # A draft model may lack the last ids of the target's vocabulary.
        known = self._biased < len(logits)
        logits[self._biased[known]] += self._bias[known]
        for penalize in self._penalties:
            penalize(logits, tokens, proposed)
        return logits
