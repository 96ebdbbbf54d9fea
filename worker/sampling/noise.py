"""Gumbel noise as a pure function of seed, position and token.

No generator holds state, so a token's noise does not depend on what else was sampled, drafted or
thrown away. That lets a drafter use the very noise that the target will.

Gumbel noise is `-log` of an exponential time. The times are drawn for a group of tokens at once:
the group's minimum, its *leader* (the token that has it), and for each other token an exponential
wait after it. The distribution is the same, and the leader's noise bounds the whole group's.
"""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.intp]
Noise = NDArray[np.float64]

GROUP_SIZE = 64

_MASK = 2**64 - 1
_UNIFORM_INDEX = 2**62  # of neither a token nor a group
# SplitMix64's constants.
_STEP, _FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Gumbel:
    """The noise at one position of one reply."""

    def __init__(self, seed: int, position: int) -> None:
        self._state = _splitmix(_splitmix(seed & _MASK, 0), position)

    def of(self, tokens: Ids) -> Noise:
        groups, offsets = np.divmod(tokens, GROUP_SIZE)
        bits = self._bits(np.concatenate([~groups, tokens]))
        times, count = _exponential(bits), len(tokens)
        is_later = offsets != _leader_offset(bits[:count])
        noise: Noise = -np.log(times[:count] / GROUP_SIZE + times[count:] * is_later)
        return noise

    def peaks(self, group_count: int) -> tuple[Ids, Noise]:
        """Returns the leader of each of the first `group_count` groups, and its noise."""
        groups = np.arange(group_count)
        bits = self._bits(~groups)
        return groups * GROUP_SIZE + _leader_offset(bits), -np.log(_exponential(bits) / GROUP_SIZE)

    def uniform(self) -> float:
        """Returns one number in [0, 1), which is independent of all tokens' noise."""
        return (_splitmix(self._state, _UNIFORM_INDEX) >> 11) * 2.0**-53

    def _bits(self, indexes: Ids) -> NDArray[np.uint64]:
        """A vectorized `_splitmix`. A token's index is its id, and a group's is negative."""
        bits = indexes.astype(np.uint64)
        bits *= _STEP
        bits += (self._state + _STEP) & _MASK
        bits ^= bits >> 30
        bits *= _FIRST_FACTOR
        bits ^= bits >> 27
        bits *= _SECOND_FACTOR
        bits ^= bits >> 31
        return bits


def _splitmix(state: int, index: int) -> int:
    """Output number `index` of the SplitMix64 generator that starts from `state`."""
    bits = ((index + 1) * _STEP + state) & _MASK
    bits = ((bits ^ (bits >> 30)) * _FIRST_FACTOR) & _MASK
    bits = ((bits ^ (bits >> 27)) * _SECOND_FACTOR) & _MASK
    return bits ^ (bits >> 31)


def _exponential(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Turns the top 52 bits into an exponential time, by way of a uniform number in (0, 1)."""
    times: NDArray[np.float64] = -np.log(((bits >> 12).view(np.int64) + 0.5) * 2.0**-52)
    return times


def _leader_offset(bits: NDArray[np.uint64]) -> Ids:
    """The leader's offset in its group, from the lowest bits, which the time does not use."""
    return (bits & (GROUP_SIZE - 1)).astype(np.intp)
