"""The repeat, presence and frequency penalties."""

from collections.abc import Sequence

import numpy as np

from common.protocol.messages import Sampling
from worker.backend.protocol import Logits
from worker.sampling.noise import Ids


class Penalties:
    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._sampling = sampling
        self._prompt_length = prompt_length

    def apply(self, logits: Logits, tokens: Sequence[int], proposed: Sequence[int]) -> None:
        """Lowers the logits, in place, of the token after `tokens` and the draft `proposed`."""
        sampling = self._sampling
        if sampling.repeat_penalty != 1 and sampling.repeat_last_n > 0:
            window = -sampling.repeat_last_n
            recent, _ = _count([*tokens[window:], *proposed][window:], len(logits))
            penalty, values = sampling.repeat_penalty, logits[recent]
            logits[recent] = np.where(values > 0, values / penalty, values * penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            seen, counts = _count([*tokens[self._prompt_length :], *proposed], len(logits))
            logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts


def _count(tokens: list[int], vocabulary_size: int) -> tuple[Ids, Ids]:
    ids = np.array(tokens, np.intp)
    return np.unique(ids[ids < vocabulary_size], return_counts=True)
