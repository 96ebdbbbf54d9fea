"""Runs llama-server's samplers one after another, in any order, and gives the tokens that survive.

Only requests that `needs_chain` names come here. The others get the same from `truncation.py`,
with less work. Tokens of equal logits survive or go together, so no result depends on a sort.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from common.protocol.messages import SamplerName, Sampling
from common.protocol.samplers import active_samplers
from worker.backend.protocol import Logits
from worker.sampling.noise import Gumbel, Ids
from worker.sampling.truncation import top

# Changes a row of logits in place, given the tokens and the draft before it.
Penalty = Callable[[Logits, Sequence[int], Sequence[int]], None]


class Chain:
    def __init__(self, sampling: Sampling, penalties: Mapping[SamplerName, Penalty]) -> None:
        """An active penalty that `penalties` lacks is left to the caller."""
        self._sampling, self._penalties = sampling, penalties
        self._names = [n for n in active_samplers(sampling) if n in penalties or n in _TRUNCATIONS]
        # A temperature that comes last is left to the caller, who scales the noise by it.
        self.temperature = 1.0
        if self._names[-1:] == ["temperature"]:
            self._names, self.temperature = self._names[:-1], sampling.temperature

    def run(
        self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]
    ) -> tuple[Ids, Logits]:
        """Returns the survivors, at least one, and their logits. The best logit must be finite."""
        sampling = self._sampling
        ids: Ids | None = None  # for the whole vocabulary, of which no copy is made
        values = logits
        for name in self._names:
            if penalize := self._penalties.get(name):
                row = values.copy() if ids is None else as_row(ids, values, len(logits))
                penalize(row, tokens, proposed)
                values = row if ids is None else row[ids]
            elif name == "temperature" and sampling.temperature > 0:
                values = values / np.float32(max(sampling.temperature, 1e-6))
            elif name != "xtc" or self._is_xtc_on(len(tokens) + len(proposed)):
                kept = _TRUNCATIONS[name](values, sampling)
                ids, values = kept if ids is None else ids[kept], values[kept]
        finite = np.flatnonzero(values > -np.inf)
        return finite if ids is None else ids[finite], values[finite]

    def _is_xtc_on(self, position: int) -> bool:
        return Gumbel(self._sampling.seed, position).uniform() < self._sampling.xtc_probability


def as_row(ids: Ids, values: Logits, size: int) -> Logits:
    """Returns logits for the whole vocabulary, in which all other tokens are impossible."""
    row = np.full(size, -np.inf, np.float32)
    row[ids] = values
    return row


def _top_n_sigma(values: Logits, sampling: Sampling) -> Ids:
    """Keeps the logits within n standard deviations of the best."""
    possible = values if values.min() > -np.inf else values[values > -np.inf]
    return np.flatnonzero(values >= float(values.max()) - sampling.top_n_sigma * possible.std())


def _typical_p(values: Logits, sampling: Sampling) -> Ids:
    """Keeps the tokens whose surprisal is nearest the entropy, until their mass exceeds p."""
    possible = np.flatnonzero(values > -np.inf)
    logits = values[possible].astype(np.float64)
    shares = _softmax(logits)
    # Surprisal less entropy equals the expected logit less the token's own.
    distances = np.abs(logits - (shares * logits).sum())
    order = distances.argsort()
    count = int(shares[order].cumsum().searchsorted(sampling.typical_p, "right")) + 1
    last = order[min(max(count, sampling.min_keep), len(order)) - 1]
    return possible[np.flatnonzero(distances <= distances[last])]


def _top_p(values: Logits, sampling: Sampling) -> Ids:
    ranked = np.sort(values)[::-1]
    mass = np.exp(ranked - ranked[0]).cumsum(dtype=np.float64)
    return _at_least(values, float(ranked[mass.searchsorted(sampling.top_p * mass[-1])]), sampling)


def _min_p(values: Logits, sampling: Sampling) -> Ids:
    return _at_least(values, float(values.max()) + math.log(sampling.min_p), sampling)


def _xtc(values: Logits, sampling: Sampling) -> Ids:
    """Drops the tokens whose probability reaches the threshold, but for the least likely one."""
    likely = values[(_softmax(values) >= sampling.xtc_threshold) & (values > -np.inf)]
    kept = np.flatnonzero(values <= likely.min(initial=np.inf))
    return kept if len(kept) >= sampling.min_keep else np.arange(len(values))


def _at_least(values: Logits, floor: float, sampling: Sampling) -> Ids:
    kept = np.flatnonzero(values >= floor)
    return kept if len(kept) >= sampling.min_keep else top(values, sampling.min_keep)


def _softmax(values: NDArray[np.floating]) -> NDArray[np.floating]:
    weights: NDArray[np.floating] = np.exp(values - values.max())
    weights /= weights.sum()
    return weights


# Each takes the logits of the tokens that are left, and returns the indexes of those to keep.
_TRUNCATIONS: dict[SamplerName, Callable[[Logits, Sampling], Ids]] = {
    "top_n_sigma": _top_n_sigma,
    "top_k": lambda values, sampling: top(values, sampling.top_k),
    "typ_p": _typical_p,
    "top_p": _top_p,
    "min_p": _min_p,
    "xtc": _xtc,
    "temperature": lambda values, _: np.array([values.argmax()]),  # of 0
}
