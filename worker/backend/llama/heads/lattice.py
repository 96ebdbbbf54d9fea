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
from worker.backend.protocol import Logits, Span

_KEPT_CELLS = 128  # LiLiCorr keeps the projections of so many, since a draft's may be rolled back


class Dflash2Head(DflashHead):
    name = "dflash2"
    _CANDIDATES_KEY = "dflash.selector_top_k"

    def _set_up(self) -> None:
        super()._set_up()
        llama_cpp.llama_set_embeddings_nextn(self._context, True, False)
        self._candidates = int(metadata(self._model, self._CANDIDATES_KEY) or 0)

    def _run_blocks(self, spans: Sequence[Span], is_last: bool) -> list[Block]:
        self._run([span._replace(outputs=0) for span in spans], self._block_states(spans))
        rows, k = spans[0].outputs, self._candidates
        lattices = self._own_states(len(spans) * rows).reshape(len(spans), rows, -1)
        return [self._walk(each) for each in lattices[:, 1:, : k + k * k].copy()]

    def _block_states(self, spans: Sequence[Span]) -> States | None:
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

    def _set_up(self) -> None:
        super()._set_up()
        self._projected: dict[int, tuple[int, States]] = {}  # by sequence: an end, and last rows

    def write(self, spans: Sequence[HeadSpan]) -> None:
        super().write(spans)
        lengths = [len(span.tokens) for span in spans]
        parts = np.split(self._own_states(sum(lengths)), np.cumsum(lengths)[:-1])
        for span, rows in zip(spans, parts, strict=True):
            self._projected[span.sequence] = span.position + len(rows), rows[-_KEPT_CELLS:].copy()

    def _rows(self, length: int) -> int:
        return self._block_size

    def _block_states(self, spans: Sequence[Span]) -> States:
        states = np.zeros((len(spans), self._block_size, self._width), np.float32)
        for block, span in zip(states, spans, strict=True):
            end, rows = self._projected.get(span.sequence, (0, states[0, :0]))
            if 0 <= end - span.position < len(rows):
                block[:] = rows[span.position - end - 1]
        return states.reshape(-1, self._width)
