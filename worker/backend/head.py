"""What speculation needs from a trained head, which drafts from the target's hidden states.

A head's cell at a position depends only on the tokens up to that position, as the target's does.
So it can be shared, saved and dropped wherever the target's is.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from worker.backend.protocol import Logits, Memory, Span

States = NDArray[np.float32]  # hidden states, a row for each token
# Takes the tokens that are drafted so far. Returns the next one's logits, and the head's own
# estimate that the target will accept it, if it makes one.
Block = Callable[[Sequence[int]], tuple[Logits, float | None]]


class HeadSpan(NamedTuple):
    """A sequence's part of a head's batch. It has the target's sequence id and positions.

    A chain head gets each token with the state of the position before it, or with zeros if there
    is none. A block head gets each token with its own state."""

    sequence: int
    position: int
    tokens: Sequence[int]
    states: States
    outputs: int = 0  # 1 if its last token needs logits
    # 0 if the states are the target's. Otherwise the span is one token, the draft's `depth`th, and
    # has the state that the head gave with that token's logits.
    depth: int = 0


class HeadMemory(Memory, Protocol):
    def length(self, sequence: int) -> int:
        """One more than a sequence's last position, or 0 if it has no cells."""


class _Head(Protocol):
    name: str  # in token origins and metrics
    max_length: int  # of a draft
    max_batch_size: int

    @property
    def memory(self) -> HeadMemory | None:
        """Its cells, or None if it attends to the target's. It then gets only spans with outputs.
        A span must start where its sequence ends, or anywhere if that has no cells."""

    def tap(self, is_on: bool) -> None:
        """Makes the target's passes give the hidden states that it reads, or stop giving them."""

    def target_states(self, spans: Sequence[Span]) -> States:
        """Returns a copy of those states, for each token of the target's last pass."""


@runtime_checkable
class ChainHead(_Head, Protocol):
    """Drafts one token a pass, from the token and the state before it: MTP and EAGLE-3."""

    def decode(self, spans: Sequence[HeadSpan]) -> tuple[Logits, States]:
        """Runs one pass. Returns logits and a state for each output, valid until the next pass."""


class BlockHead(_Head, Protocol):
    """Drafts all tokens in one pass: DFlash, DSpark, DFlash2 and LiLiCorr."""

    def rows(self, length: int) -> int:
        """Returns the rows of a pass that one block of this length takes."""

    def write(self, spans: Sequence[HeadSpan]) -> None:
        """Makes a cell from each of these states."""

    def draft(self, anchors: Sequence[HeadSpan], length: int) -> list[Block]:
        """Drafts `length` tokens after each anchor, which is a sequence's newest token with the
        state before it. It leaves no cells behind. The blocks are valid until the next pass."""


Head = ChainHead | BlockHead
