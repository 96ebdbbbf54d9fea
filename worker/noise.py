"""Gumbel noise as a pure function of seed, position and token.

No generator holds state, so a token's noise does not depend on what else was sampled, drafted or
thrown away. That lets a drafter use the very noise that the target will.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def gumbel(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    key = _mix(_mix(seed & _MASK, 0), position)
    bits = _mix(key, tokens.astype(np.uint64))
    uniform = ((bits >> 12) + 0.5) * 2.0**-52  # strictly between 0 and 1
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


def _mix(state: int, index: int | NDArray[np.uint64]) -> Any:
    """Output number `index` of the SplitMix64 generator that starts from `state`."""
    bits: Any = ((index + 1) * _GOLDEN_RATIO + state) & _MASK
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK
    return bits ^ (bits >> 31)
