"""A small model as drafter. One pass extends the proposals of all slots.

It is lazy: it reads a request's text only when asked to draft for it, so it costs nothing while
it is not used, and never delays a first token.
"""

from collections.abc import Sequence

from worker import scheduler
from worker.costs import CostCurve
from worker.kv import Feed, KvPool, KvSequence
from worker.slot import Slot
from worker.speculation.drafter import Proposal

# After a step that accepts every token, two are unread: the last proposed one and the target's own.
_USUAL_LAG = 2


class DraftModel:
    name = "draft_model"

    def __init__(self, pool: KvPool, target_costs: CostCurve, target_vocabulary_size: int) -> None:
        self._pool = pool
        self._costs = pool.costs
        self._target_costs = target_costs
        # Vocabularies of a pair may differ by padding. Only the shared ids are proposed.
        self._shared_ids = min(pool.model.vocabulary_size, target_vocabulary_size)
        self._sequences: dict[Slot, KvSequence] = {}

    def extend(self, proposals: Sequence[Proposal], streams: int) -> None:
        # Catching up on a long prompt is spread over steps, like the target's reading of it.
        rows = self._costs.rows_within(scheduler.pause_seconds(self._target_costs, streams))
        rows = max(rows, 2 * _USUAL_LAG * len(proposals))
        rows = min(rows, self._pool.model.max_rows, self._pool.free_cells)

        feeds: dict[Proposal, Feed] = {}
        for proposal in sorted(proposals, key=self._lag):
            lag = self._lag(proposal)
            if lag > rows:
                proposal.limit = len(proposal.tokens)
            if count := min(lag, rows):
                feeds[proposal] = self._feed(proposal, count, outputs=int(count == lag))
                rows -= count
        if not feeds:
            return
        for proposal, logits in zip(feeds, self._pool.run(list(feeds.values())), strict=True):
            if len(logits):
                slot, row = proposal.slot, logits[0, : self._shared_ids]
                proposal.add(*slot.sampler.guess(row, slot.tokens, proposal.tokens))

    def step_seconds(self, proposals: int) -> float:
        return self._costs.seconds(proposals)

    def catch_up_seconds(self, slot: Slot) -> float:
        lag = len(slot.tokens) - self.cells(slot)
        return self._costs.seconds(lag) - self._costs.seconds(1) if lag > _USUAL_LAG else 0.0

    def keep(self, slot: Slot, length: int) -> None:
        if slot in self._sequences:
            self._pool.roll_back(self._sequences[slot], length)

    def release(self, slot: Slot) -> None:
        if slot in self._sequences:
            self._pool.release(self._sequences.pop(slot))

    def cells(self, slot: Slot) -> int:
        return self._sequences[slot].length if slot in self._sequences else 0

    def _lag(self, proposal: Proposal) -> int:
        return len(proposal.slot.tokens) + len(proposal.tokens) - self.cells(proposal.slot)

    def _feed(self, proposal: Proposal, count: int, outputs: int) -> Feed:
        slot = proposal.slot
        if slot not in self._sequences:
            self._sequences[slot] = self._pool.open()
        start = self.cells(slot)
        tokens = proposal.tokens[-1:] or slot.tokens[start : start + count]
        # For an id that only the target has, any stand-in will do: it can cost only a guess.
        tokens = [token if token < self._shared_ids else 0 for token in tokens]
        return Feed(self._sequences[slot], tokens, outputs)
