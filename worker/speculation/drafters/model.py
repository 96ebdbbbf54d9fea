"""A small model as drafter. One pass extends the proposals of all slots.

It is lazy: it reads a request's text only when asked to draft for it, so it costs nothing while
it is not used, and never delays a first token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from worker.engine import prefill
from worker.kv.cache import PrefixCache
from worker.kv.pool import Feed, KvPool, KvSequence
from worker.sampling.grammar import GrammarError
from worker.slots.slot import Slot
from worker.speculation.pairing import within_vocabulary
from worker.speculation.planning.search import Table
from worker.speculation.proposal import DraftToken, Proposal

# After a step that accepts every token, two are unread: the last proposed one and the target's own.
_USUAL_LAG = 2
# The time to pick a token from its logits follows each measurement by at most this share.
_PICK_TRACKING = 0.05
# A request gets a sequence only with room to grow by this much, which repays a little reading.
_HEADROOM_CELLS = 64
_LONG_READ = 16  # tokens, and so worth sharing


class DraftPrices(NamedTuple):
    """What a draft step costs, as a straight line over the slots in it."""

    pass_seconds: float
    token_seconds: Table  # by slot; a column
    lag_seconds: float  # for a row that only reads


class DraftModel:
    def __init__(self, cache: PrefixCache, target: KvPool) -> None:
        self._cache = cache
        self._pool = pool = cache.pool
        self._costs = pool.costs
        self._target_costs = target.costs
        # Vocabularies of a pair may differ by padding. Only the shared ids are proposed.
        self._shared_ids = min(pool.model.vocabulary_size, target.model.vocabulary_size)
        self._sequences: dict[Slot, KvSequence] = {}
        self._pick_seconds = 0.0
        # A slot looks at the cache again only when that may have more text or room for it.
        self._changes = 0
        self._looked_at: dict[Slot, int] = {}

    def seat(self, slots: Sequence[Slot]) -> None:
        """Gives each slot a sequence with what the cache has of its text, as far as there is room.
        The pool may be smaller than the target's: then the longest texts go without."""
        while self._spare_cells() < 0:
            self._unseat(max(self._sequences, key=lambda slot: len(slot.tokens)))
        for slot in slots:
            is_served = self.is_seated(slot) and not self.is_behind(slot)
            if not is_served and self._looked_at.get(slot) != self._changes:
                self._look(slot)

    def is_seated(self, slot: Slot) -> bool:
        return slot in self._sequences

    def guess(self, proposals: Sequence[Proposal], streams: int) -> dict[Proposal, DraftToken]:
        """The token after each proposal's head. A proposal that it cannot catch up with in one
        pass gets none, and is closed to it. `streams` replies are waiting meanwhile."""
        # Catching up on a long prompt is spread over steps, like the target's reading of it.
        rows = self._costs.tokens_within(prefill.pause_seconds(self._target_costs, streams))
        rows = max(rows, 2 * _USUAL_LAG * len(proposals))
        rows = min(rows, self._pool.model.max_batch_size, self._pool.free_cells)

        feeds: dict[Proposal, Feed] = {}
        for proposal in sorted(proposals, key=self._lag):
            lag = self._lag(proposal)
            if lag > rows:
                proposal.may_use_model = False
            if count := min(lag, rows):
                feeds[proposal] = self._feed(proposal, count, outputs=int(count == lag))
                rows -= count
        guesses = {}
        self._cache.make_room(sum(len(feed.tokens) for feed in feeds.values()))
        self._changes += any(len(feed.tokens) > _LONG_READ for feed in feeds.values())
        outputs = self._pool.run(list(feeds.values())) if feeds else []
        start = self._pool.clock()
        for proposal, logits in zip(feeds, outputs, strict=True):
            if len(logits):
                slot, head = proposal.slot, proposal.head_tokens
                try:
                    pick = slot.sampler.guess(logits[0, : self._shared_ids], slot.tokens, head)
                except GrammarError:  # the target will meet it, if it goes this way
                    proposal.may_use_model = False
                else:
                    guesses[proposal] = DraftToken(*pick, "draft_model")
        if guesses:
            self._track_picking((self._pool.clock() - start) / len(guesses))
        return guesses

    def prices(self, proposals: Sequence[Proposal]) -> DraftPrices:
        costs, count = self._costs, len(proposals)
        one = costs.seconds(1)
        slope = (costs.seconds(count) - one) / (count - 1) if count > 1 else 0.0
        contexts = np.array([[len(proposal.slot.tokens)] for proposal in proposals], np.float64)
        return DraftPrices(
            pass_seconds=max(one - slope, 0.0),
            token_seconds=contexts * costs.per_plain_cell + (slope + self._pick_seconds),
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
        self._looked_at.pop(slot, None)
        self._unseat(slot)

    def cells(self, slot: Slot) -> int:
        return self._sequences[slot].length if slot in self._sequences else 0

    def _spare_cells(self) -> int:
        unread = sum(len(slot.tokens) - each.length for slot, each in self._sequences.items())
        return self._pool.free_cells - unread

    def _look(self, slot: Slot) -> None:
        self._looked_at[slot] = self._changes
        match = self._cache.find(slot.scope, slot.tokens)
        if self.is_seated(slot):
            if match.length <= self.cells(slot):
                return
            self._cache.close(self._sequences.pop(slot), keep=False)
        room = self._spare_cells() - min(slot.remaining, _HEADROOM_CELLS)
        if len(slot.tokens) - match.pinned <= room:
            self._sequences[slot] = self._cache.open(slot.scope, slot.tokens, match, room)

    def _unseat(self, slot: Slot) -> None:
        if slot in self._sequences:
            self._cache.close(self._sequences.pop(slot), keep=slot.is_cached)
            self._changes += 1

    def _track_picking(self, seconds: float) -> None:
        known = self._pick_seconds or seconds
        self._pick_seconds = known + _PICK_TRACKING * min(seconds - known, known)

    def _lag(self, proposal: Proposal) -> int:
        return len(proposal.slot.tokens) + proposal.head - self.cells(proposal.slot)

    def _feed(self, proposal: Proposal, count: int, outputs: int) -> Feed:
        slot = proposal.slot
        start = self.cells(slot)
        head = proposal.head_tokens[max(start - len(slot.tokens), 0) :]
        tokens = [*slot.tokens[start : start + count], *head][:count]
        return Feed(self._sequences[slot], within_vocabulary(tokens, self._shared_ids), outputs)
