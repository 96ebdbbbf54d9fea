"""Decides which requests hold cells of the target's pool, and gives each what is cached."""

import logging
from collections.abc import Iterable, Sequence

from worker.kv.cache import PrefixCache
from worker.kv.reuse import park_tail
from worker.kv.token_lists import common_length
from worker.slots.slot import Slot

# A request starts only with room to grow by this much, so that it is not paused at once.
_HEADROOM_CELLS = 32
# A model that cannot go back gets a snapshot this far before a prompt's end. A regenerate goes on
# from there, and so does a next turn whose template rewrites the opening of this reply.
_SNAPSHOT_MARGIN = 8

log = logging.getLogger(__name__)


class KvAdmission:
    def __init__(self, cache: PrefixCache, least_reused_chunk: int, slot_count: int) -> None:
        self._cache, self._pool = cache, cache.pool
        # A parked tail takes an id beside its request's own.
        can_park = self._pool.limits.can_shift and self._pool.limits.sequences >= 2 * slot_count
        self.least_reused_chunk = least_reused_chunk if can_park else 0

    def spare_cells(self, slots: Iterable[Slot]) -> int:
        """The cells left once every running request has all of its present tokens in the pool."""
        return self._pool.free_cells - sum(slot.lacking for slot in slots if slot.sequence)

    def rebalance(self, slots: Sequence[Slot]) -> list[Slot]:
        """Afterwards, every running request has room for its next step. Takes the slots oldest
        first, and returns those that it paused."""
        ranked, paused = sorted(slots, key=lambda slot: slot.job.is_background), []
        while self.spare_cells(slots) < 0:
            paused.append(next(slot for slot in reversed(ranked) if slot.sequence))
            log.info("the KV pool is full: pausing %s", paused[-1].job.id)
            self._close(paused[-1], keep=True)
            paused[-1].was_paused = True
        for slot in ranked:
            # None overtakes one that lacks cells, so a long one cannot starve.
            is_ready = slot.sequence is None and slot.compiling is None and not self._follows(slot)
            if is_ready and not self._start(slot, slots):
                break
        return paused

    def prepare(self, reading: Iterable[Slot]) -> None:
        """Just before a pass, which is what completes a shift."""
        for slot in reading:
            if slot.parked and slot.sequence:
                slot.count_cached(slot.parked.graft_onto(slot.sequence))
                if slot.parked.next_position is None:
                    slot.parked.release()
                    slot.parked = None

    def note_reading(self, slots: Iterable[Slot]) -> None:
        """Just after a pass that read some of their prompts."""
        for slot in slots:
            if slot.sequence and slot.is_cached and not slot.unread:
                self._cache.show(slot.sequence)
            if slot.sequence and slot.cells in slot.snapshots:
                slot.snapshots.remove(slot.cells)
                self._cache.snapshot(slot.sequence)

    def release(self, slot: Slot, *, is_sound: bool) -> None:
        self._close(slot, keep=is_sound and slot.is_cached)
        if not slot.is_cached:
            self._cache.forget(slot.scope)

    def _close(self, slot: Slot, *, keep: bool) -> None:
        if slot.parked:
            slot.parked.release()
        if slot.sequence:
            self._cache.close(slot.sequence, keep=keep)
        slot.sequence = slot.parked = None
        slot.snapshots.clear()

    def _follows(self, slot: Slot) -> bool:
        """Whether it waits for another request to read a prefix that they have in common."""
        if slot.leader and not (slot.leader.sequence and slot.leader.cells < slot.led_length):
            slot.leader = None
        return slot.leader is not None

    def _start(self, slot: Slot, slots: Sequence[Slot]) -> bool:
        """Starts a request, or has it follow another. Returns False if cells are lacking."""
        match, spare = self._cache.find(slot.scope, slot.tokens), self.spare_cells(slots)
        if self._find_leader(slot, slots, match.length):
            return True
        headroom = min(slot.remaining, _HEADROOM_CELLS)
        if len(slot.tokens) - match.pinned + headroom > spare:
            return False
        slot.sequence = self._cache.open(slot.scope, slot.tokens, match, spare - headroom)
        slot.count_cached(slot.cells)
        if slot.is_cached and self._pool.limits.undo is not None:
            for length in (match.common, len(slot.job.prompt) - _SNAPSHOT_MARGIN):
                if self._is_worth_a_pass(length - slot.cells):
                    slot.snapshots.add(length)
        if slot.is_cached and (least := self.least_reused_chunk):
            room = self.spare_cells(slots) - headroom
            slot.parked = park_tail(self._cache, slot.scope, slot.tokens, slot.cells, least, room)
        return True

    def _find_leader(self, slot: Slot, slots: Sequence[Slot], known: int) -> bool:
        for other in slots:
            if other.sequence and other.scope == slot.scope and not other.is_decoding:
                # The pass over a prompt's last token may end its request, so that is left out.
                most = min(len(slot.tokens), len(other.tokens)) - 1
                length = min(common_length(slot.tokens, other.tokens), most)
                if length > other.cells and self._is_worth_a_pass(length - known):
                    slot.leader, slot.led_length, known = other, length, length
        if slot.leader and self._pool.limits.undo is not None:
            slot.leader.snapshots.add(slot.led_length)
        return slot.leader is not None

    def _is_worth_a_pass(self, tokens: int) -> bool:
        costs = self._pool.prefill_costs
        return tokens * costs.token_seconds > costs.seconds(1)
