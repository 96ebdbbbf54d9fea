"""A small model as drafter. One pass extends the proposals of all slots.

It is lazy: it reads a request's text only when asked to draft for it, so it costs nothing while
it is not used, and never delays a first token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from worker import scheduler
from worker.kv import Feed, KvPool, KvSequence
from worker.slot import Slot
from worker.speculation.proposal import Guess, Proposal
from worker.speculation.search import Table

# After a step that accepts every token, two are unread: the last proposed one and the target's own.
_USUAL_LAG = 2
# The time to pick a token from its logits follows each measurement by at most this share.
_PICK_TRACKING = 0.05


class DraftPrices(NamedTuple):
    """What a draft step costs, as a straight line over the slots in it."""

    pass_seconds: float
    row_seconds: Table  # by slot; a column
    lag_seconds: float  # for a row that only reads


class DraftModel:
    def __init__(self, pool: KvPool, target: KvPool) -> None:
        self._pool = pool
        self._costs = pool.costs
        self._target_costs = target.costs
        # Vocabularies of a pair may differ by padding. Only the shared ids are proposed.
        self._shared_ids = min(pool.model.vocabulary_size, target.model.vocabulary_size)
        self._sequences: dict[Slot, KvSequence] = {}
        self._pick_seconds = 0.0

    def guess(self, proposals: Sequence[Proposal], streams: int) -> dict[Proposal, Guess]:
        """The token after each proposal's head. A proposal that it cannot catch up with in one
        pass gets none, and is closed to it. `streams` replies are waiting meanwhile."""
        # Catching up on a long prompt is spread over steps, like the target's reading of it.
        rows = self._costs.rows_within(scheduler.pause_seconds(self._target_costs, streams))
        rows = max(rows, 2 * _USUAL_LAG * len(proposals))
        rows = min(rows, self._pool.model.max_rows, self._pool.free_cells)

        feeds: dict[Proposal, Feed] = {}
        for proposal in sorted(proposals, key=self._lag):
            lag = self._lag(proposal)
            if lag > rows:
                proposal.may_use_model = False
            if count := min(lag, rows):
                feeds[proposal] = self._feed(proposal, count, outputs=int(count == lag))
                rows -= count
        guesses = {}
        outputs = self._pool.run(list(feeds.values())) if feeds else []
        start = self._pool.clock()
        for proposal, logits in zip(feeds, outputs, strict=True):
            if len(logits):
                slot, head = proposal.slot, proposal.head_tokens
                pick = slot.sampler.guess(logits[0, : self._shared_ids], slot.tokens, head)
                guesses[proposal] = Guess(*pick, "draft_model")
        if guesses:
            self._track_picking((self._pool.clock() - start) / len(guesses))
        return guesses

    def prices(self, proposals: Sequence[Proposal]) -> DraftPrices:
        costs, count = self._costs, len(proposals)
        one = costs.seconds(1)
        slope = (costs.seconds(count) - one) / (count - 1) if count > 1 else 0.0
        contexts = np.array([[len(proposal.slot.tokens)] for proposal in proposals], np.float64)
        per_cell = costs.per_attended_cell + costs.per_context_cell
        return DraftPrices(
            pass_seconds=max(one - slope, 0.0),
            row_seconds=contexts * per_cell + (slope + self._pick_seconds),
            lag_seconds=(costs.seconds(_USUAL_LAG * count) - costs.seconds(count)) / count,
        )

    def step_seconds(self, proposals: Sequence[Proposal]) -> float:
        """Leaves out a long catching up, which is paid for once and not in every step."""
        rows = sum(min(self._lag(proposal), _USUAL_LAG) for proposal in proposals)
        context = sum(len(proposal.slot.tokens) for proposal in proposals) // len(proposals)
        return self._costs.seconds(rows, context) + len(proposals) * self._pick_seconds

    def reading_seconds(self, slot: Slot, tokens: int) -> float:
        return self._costs.seconds(tokens, len(slot.tokens))

    def is_behind(self, slot: Slot) -> bool:
        return len(slot.tokens) - self.cells(slot) > _USUAL_LAG

    def is_far_behind(self, slot: Slot) -> bool:
        """Whether catching up would take longer than a draft step does."""
        return self.is_behind(slot) and self.catch_up_seconds(slot) > self._costs.seconds(1)

    def catch_up_seconds(self, slot: Slot) -> float:
        """What it costs, on top of a step, to read the slot's text that it has not seen."""
        if not self.is_behind(slot):
            return 0.0
        read, length = self.cells(slot), len(slot.tokens)
        return self._costs.seconds(length - read, (read + length) // 2) - self._costs.seconds(1)

    def keep(self, slot: Slot, length: int) -> None:
        """Forgets all that it read after the slot's first `length` tokens."""
        if slot in self._sequences:
            self._pool.roll_back(self._sequences[slot], length)

    def release(self, slot: Slot) -> None:
        if slot in self._sequences:
            self._pool.release(self._sequences.pop(slot))

    def cells(self, slot: Slot) -> int:
        return self._sequences[slot].length if slot in self._sequences else 0

    def _track_picking(self, seconds: float) -> None:
        known = self._pick_seconds or seconds
        self._pick_seconds = known + _PICK_TRACKING * min(seconds - known, known)

    def _lag(self, proposal: Proposal) -> int:
        return len(proposal.slot.tokens) + proposal.head - self.cells(proposal.slot)

    def _feed(self, proposal: Proposal, count: int, outputs: int) -> Feed:
        slot = proposal.slot
        if slot not in self._sequences:
            self._sequences[slot] = self._pool.open()
        start = self.cells(slot)
        head = proposal.head_tokens[max(start - len(slot.tokens), 0) :]
        tokens = [*slot.tokens[start : start + count], *head][:count]
        # For an id that only the target has, any stand-in will do: it can cost only a guess.
        tokens = [token if token < self._shared_ids else 0 for token in tokens]
        return Feed(self._sequences[slot], tokens, outputs)
