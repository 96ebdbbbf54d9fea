"""Top-k, top-p and min-p: finds the few tokens of a row of logits that could be sampled.

A vocabulary may have 150,000 tokens and a GPU pass take 5 ms. So nothing here sorts a whole row or
makes noise for one, and each result is still exactly what doing so would give.
"""

import functools
import math

import numpy as np

from common.protocol.messages import Sampling
from worker.backend.protocol import Logits
from worker.sampling.noise import GROUP_SIZE, Gumbel, Ids

# `top` reshapes the logits into a matrix of this many rows.
_FOLDS = 32
# `argmax` first finds the block of this many tokens that holds the best.
_BLOCK = 8192


def argmax(logits: Logits) -> int:
    """Equals `np.argmax`, but uses `max`, which is quicker on logits outside the CPU's cache."""
    start = _BLOCK * int(np.maximum.reduceat(logits, _block_starts(len(logits))).argmax())
    return start + int(logits[start : start + _BLOCK].argmax())


@functools.cache
def _block_starts(length: int) -> Ids:
    return np.arange(0, length, _BLOCK)


def top(logits: Logits, count: int) -> Ids:
    """Returns the `count` best tokens, unordered. With the logits as a matrix, they all lie in the
    `count` columns that have the highest maxima, or in the remainder that fills no row."""
    if count >= len(logits):
        return np.arange(len(logits))
    width = len(logits) // _FOLDS
    if width < 4 * count:
        return np.argpartition(logits, -count)[-count:]
    folded = _FOLDS * width
    columns = np.argpartition(logits[:folded].reshape(_FOLDS, width).max(axis=0), -count)[-count:]
    tokens = (columns + np.arange(0, folded, width)[:, None]).ravel()
    tokens = np.concatenate([tokens, np.arange(folded, len(logits))])
    return tokens[np.argpartition(logits[tokens], -count)[-count:]]


def truncate(logits: Logits, tokens: Ids, sampling: Sampling) -> Ids:
    """Those of `tokens` that survive top-p and min-p. The best one always does."""
    if sampling.top_p == 1 and sampling.min_p == 0:
        return tokens
    values = logits[tokens]
    ranked = np.sort(values)[::-1]
    floor = _min_p_floor(float(ranked[0]), sampling)
    if sampling.top_p < 1:
        mass = np.exp(ranked - ranked[0]).cumsum(dtype=np.float64)
        floor = max(floor, float(ranked[mass.searchsorted(sampling.top_p * mass[-1])]))
    return tokens[values >= floor]


def sample_without_top_k(logits: Logits, best: int, sampling: Sampling, noise: Gumbel) -> int:
    """Samples from the whole vocabulary. `best` is the token with the highest logit.

    Top-p is checked afterwards, which avoids a sort: if the winner lies outside it, so does every
    token with no higher a logit, and sampling is repeated without them."""
    floor = _min_p_floor(float(logits[best]), sampling)
    winner = gumbel_max(logits, best, floor, sampling.temperature, noise)
    if sampling.top_p == 1 or winner == best:
        return winner
    weights = logits - logits[best]
    np.exp(weights, out=weights)
    top_mass = sampling.top_p * float(weights.sum())
    while logits[winner] < logits[best]:
        if float((weights * (logits > logits[winner])).sum()) < top_mass:
            break
        floor = float(np.nextafter(logits[winner], np.float32(np.inf)))
        winner = gumbel_max(logits, best, floor, sampling.temperature, noise)
    return winner


def gumbel_max(logits: Logits, best: int, floor: float, temperature: float, noise: Gumbel) -> int:
    """Returns the token with the best noisy score among logits of at least `floor`. The scores of
    `best` and of the groups' leaders (see noise.py) are a lower bound on it. Noise is computed
    only for tokens that would reach that bound with their leader's, which is the most they have."""
    group_count = len(logits) // GROUP_SIZE
    grouped = group_count * GROUP_SIZE
    leaders, peaks = noise.peaks(group_count)
    peaks *= temperature
    values = logits[leaders]
    own_score = logits[best] + temperature * noise.of(np.array([best]))[0]
    bound = np.where(values >= floor, values + peaks, -np.inf).max(initial=own_score)
    # One step down, so that rounding excludes no token.
    needed = np.nextafter(np.maximum(bound - peaks, floor).astype(np.float32), np.float32(-np.inf))
    reaching = np.flatnonzero(logits[:grouped].reshape(-1, GROUP_SIZE) >= needed[:, None])
    tokens = np.concatenate([[best], reaching, np.arange(grouped, len(logits))])
    tokens = tokens[logits[tokens] >= floor]
    return int(tokens[(logits[tokens] + temperature * noise.of(tokens)).argmax()])


def _min_p_floor(highest: float, sampling: Sampling) -> float:
    return highest + math.log(sampling.min_p) if sampling.min_p else -math.inf
