"""A sequence's tokens and the cells that hold them. Only `KvPool` changes one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from worker.kv.tiles import Positions


@dataclass(eq=False)
class KvSequence:
    id: int
    tokens: list[int] = field(default_factory=list)
    cell_ids: list[int] = field(default_factory=list)  # ids of our own, not llama.cpp's indexes
    is_pinned: bool = True  # a request is using it
    start: int = 0  # the position of its first cell: 0, except in a parked tail (see reuse.py)
    checkpoints: list[int] = field(default_factory=list)  # lengths that it can return to, rising
    rolled_back_to: int = 0  # its length after the last `roll_back` that used no checkpoint
    replay_end: int = 0  # it returned to a checkpoint, and runs its tokens again up to this length
    positions: Positions | None = None  # where images take fewer positions than cells

    @property
    def length(self) -> int:
        return len(self.tokens)

    def position(self, length: int) -> int:
        """The position that follows its first `length` cells."""
        return self.positions.after(length) if self.positions else self.start + length

    @property
    def end(self) -> int:
        """The position of its next cell."""
        return self.positions.after(len(self.tokens)) if self.positions else len(self.tokens)


class Feed(NamedTuple):
    """Tokens to append to a sequence, of which the last `outputs` need logits."""

    sequence: KvSequence
    tokens: Sequence[int]
    outputs: int
