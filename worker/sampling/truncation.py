"""Finds the few tokens of a row of logits that could be picked.

A vocabulary may have 150,000 tokens and a GPU pass take 5 ms. So nothing here sorts a whole row or
makes noise for one, and each result is still exactly what doing so would give.
"""

import functools
import math

import numpy as np

from common.protocol.messages import Sampling
from worker.backend.protocol import Logits
from worker.sampling.noise import GROUP_SIZE, Gumbel, Ids

# `top` folds a row into this many lines.
_FOLDS = 32
# `best_of` first finds the stretch of this many tokens that holds the best.
_STRETCH = 8192


def best_of(logits: Logits) -> int:
    """As `argmax`, which reads a row that is not in the CPU's cache more slowly than `max` does."""
    start = _STRETCH * int(np.maximum.reduceat(logits, _starts(len(logits))).argmax())
    return start + int(logits[start : start + _STRETCH].argmax())


@functools.cache
def _starts(length: int) -> Ids:
    return np.arange(0, length, _STRETCH)


def top(logits: Logits, count: int) -> Ids:
    """The `count` best tokens, in no order. They all lie in the `count` best columns of the folded
    row, or in what is left over."""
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


def winner_of_row(logits: Logits, best: int, sampling: Sampling, noise: Gumbel) -> int:
    """The pick when there is no top-k. `best` is the token with the highest logit.

    Top-p is checked afterwards: if the winner lies outside it, so does every token that is no
    better, and the race is run again without them."""
    floor = _min_p_floor(float(logits[best]), sampling)
    winner = _race(logits, best, floor, sampling.temperature, noise)
    if sampling.top_p == 1 or winner == best:
        return winner
    weights = logits - logits[best]
    np.exp(weights, out=weights)
    most_mass = sampling.top_p * float(weights.sum())
    while logits[winner] < logits[best]:
        if float((weights * (logits > logits[winner])).sum()) < most_mass:
            break
        floor = float(np.nextafter(logits[winner], np.float32(np.inf)))
        winner = _race(logits, best, floor, sampling.temperature, noise)
    return winner


def _race(logits: Logits, best: int, floor: float, temperature: float, noise: Gumbel) -> int:
    """The best score among the tokens from `floor` up. The groups' leaders and `best` set a bar,
    and only a token that would reach it with its leader's noise gets noise of its own."""
    group_count = len(logits) // GROUP_SIZE
    grouped = group_count * GROUP_SIZE
    leaders, peaks = noise.peaks(group_count)
    peaks *= temperature
    values = logits[leaders]
    own_score = logits[best] + temperature * noise.of(np.array([best]))[0]
    bar = np.where(values >= floor, values + peaks, -np.inf).max(initial=own_score)
    # One step down, so that rounding shuts out no token.
    least = np.nextafter(np.maximum(bar - peaks, floor).astype(np.float32), np.float32(-np.inf))
    reaching = np.flatnonzero(logits[:grouped].reshape(-1, GROUP_SIZE) >= least[:, None])
    tokens = np.concatenate([[best], reaching, np.arange(grouped, len(logits))])
    tokens = tokens[logits[tokens] >= floor]
    return int(tokens[(logits[tokens] + temperature * noise.of(tokens)).argmax()])


def _min_p_floor(highest: float, sampling: Sampling) -> float:
    return highest + math.log(sampling.min_p) if sampling.min_p else -math.inf
