"""A small model as drafter. One pass extends the proposals of all slots.

It is lazy: it reads a request's text only when asked to draft for it, so it costs nothing while
it is not used, and never delays a first token.
"""

from collections.abc import Sequence

from worker import scheduler
from worker.costs import CostCurve
from worker.kv import Feed, KvPool, KvSequence
from worker.slot import Slot
from worker.speculation.proposal import Guess, Proposal

# After a step that accepts every token, two are unread: the last proposed one and the target's own.
_USUAL_LAG = 2


class DraftModel:
    def __init__(self, pool: KvPool, target_costs: CostCurve, target_vocabulary_size: int) -> None:
        self._pool = pool
        self._costs = pool.costs
        self._target_costs = target_costs
        # Vocabularies of a pair may differ by padding. Only the shared ids are proposed.
        self._shared_ids = min(pool.model.vocabulary_size, target_vocabulary_size)
        self._sequences: dict[Slot, KvSequence] = {}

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
        for proposal, logits in zip(feeds, outputs, strict=True):
            if len(logits):
                slot, head = proposal.slot, [guess.token for guess in proposal.head]
                pick = slot.sampler.guess(logits[0, : self._shared_ids], slot.tokens, head)
                guesses[proposal] = Guess(*pick, "draft_model")
        return guesses

    def step_seconds(self, rows: int) -> float:
        return self._costs.seconds(rows)

    def catch_up_seconds(self, slot: Slot) -> float:
        """What it costs, on top of a step, to read the slot's text that it has not seen."""
        lag = len(slot.tokens) - self.cells(slot)
        return self._costs.seconds(lag) - self._costs.seconds(1) if lag > _USUAL_LAG else 0.0

    def keep(self, slot: Slot, length: int) -> None:
        """Forgets all that it read after the slot's first `length` tokens."""
        if slot in self._sequences:
            self._pool.roll_back(self._sequences[slot], length)

    def release(self, slot: Slot) -> None:
        if slot in self._sequences:
            self._pool.release(self._sequences.pop(slot))

    def cells(self, slot: Slot) -> int:
        return self._sequences[slot].length if slot in self._sequences else 0

    def _lag(self, proposal: Proposal) -> int:
        return len(proposal.slot.tokens) + len(proposal.head) - self.cells(proposal.slot)

    def _feed(self, proposal: Proposal, count: int, outputs: int) -> Feed:
        slot = proposal.slot
        if slot not in self._sequences:
            self._sequences[slot] = self._pool.open()
        start = self.cells(slot)
        head = proposal.head[max(start - len(slot.tokens), 0) :]
        tokens = [*slot.tokens[start : start + count], *(guess.token for guess in head)][:count]
        # For an id that only the target has, any stand-in will do: it can cost only a guess.
        tokens = [token if token < self._shared_ids else 0 for token in tokens]
        return Feed(self._sequences[slot], tokens, outputs)
