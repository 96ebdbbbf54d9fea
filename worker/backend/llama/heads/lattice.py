"""DFlash2 and LiLiCorr: DFlash heads that score each token given the one before it.

Their pass gives a *lattice* in place of logits. Each row holds k candidate tokens, and then a k by
k table of their scores after each candidate of the row before.
"""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from worker.backend.head import Block, HeadSpan, States
from worker.backend.llama.heads.base import metadata
from worker.backend.llama.heads.dflash import DflashHead, block_size
from worker.backend.protocol import Logits


class Dflash2Head(DflashHead):
    name = "dflash2"
    _CANDIDATES_KEY = "dflash.selector_top_k"

    def _set_up(self) -> None:
        super()._set_up()
        llama_cpp.llama_set_embeddings_nextn(self._context, True, False)
        self._candidates = int(metadata(self._model, self._CANDIDATES_KEY) or 0)

    def _run_blocks(self, anchors: Sequence[HeadSpan], rows: int, is_last: bool) -> list[Block]:
        self._run(self._masked(anchors, rows, outputs=0), self._block_states(anchors))
        lattices = self._own_states(len(anchors) * rows).reshape(len(anchors), rows, -1)
        k = self._candidates
        return [self._walk(each) for each in lattices[:, 1:, : k + k * k].copy()]

    def _block_states(self, anchors: Sequence[HeadSpan]) -> States | None:
        return None

    def _walk(self, lattice: States) -> Block:
        k = self._candidates
        candidates = lattice[:, :k].astype(np.int64)

        def after(drafted: Sequence[int]) -> tuple[Logits, None]:
            row = len(drafted)
            # The first row has one set of scores. That set also stands in after a token that
            # another drafter chose, and that is no candidate.
            before = int(np.argmax(candidates[row - 1] == drafted[-1])) if row else 0
            logits = np.full(self._target.vocabulary_size, -np.inf, np.float32)
            logits[candidates[row]] = lattice[row, k:].reshape(k, k)[before]
            return logits, None

        return after


class LilicorrHead(Dflash2Head):
    """Its scorer reads only whole blocks, and the projected state of the token before each."""

    name = "lilicorr"
    _CANDIDATES_KEY = "lilicorr.candidate_topk"

    @classmethod
    def _block_rows(cls, model: llama_cpp.llama_model_p, length: int) -> int:
        return block_size(model)

    def rows(self, length: int) -> int:
        return self._block_size

    def _block_states(self, anchors: Sequence[HeadSpan]) -> States:
        projected = self._encode(np.concatenate([anchor.states for anchor in anchors]))
        return projected.repeat(self._block_size, axis=0)
