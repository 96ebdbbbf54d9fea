"""Decides which requests hold cells of the target's KV pool, and gives each its cached prefix."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from worker.backend.protocol import Limits
from worker.config import Caching
from worker.engine.step_plan import Prefill
from worker.kv.cache import PrefixCache
from worker.kv.idle import IdleSweeper
from worker.kv.reuse import ParkedTail, park_tail
from worker.kv.snapshots import snapshot_lengths, window_lengths
from worker.kv.tiles import to_edge
from worker.kv.token_lists import common_length
from worker.slots.slot import Slot, State
from worker.speculation.heads.headed_model import repeat_last_token

# A request starts only with room to grow by this much, so that it is not preempted at once.
_HEADROOM_CELLS = 32

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _CacheUse:
    """How one request is using the prompt cache."""

    # While it is following: the request that is prefilling its first `shared_length` tokens.
    leader: Slot | None = None
    shared_length: int = 0
    parked: ParkedTail | None = None  # cells that `--cache-reuse` will move into its sequence
    snapshots: set[int] = field(default_factory=set)  # lengths at which to cache a recurrent state
    was_preempted: bool = False


def can_reuse_chunks(limits: Limits, slot_count: int) -> bool:
    """A parked tail takes a sequence id beside its request's own."""
    return limits.can_shift and limits.sequences >= 2 * slot_count


def _at_edges(slot: Slot, lengths: list[int]) -> list[int]:
    """Moves lengths out of a prompt's tiles. Another question may follow its last image, so the
    end of that is added."""
    if not slot.images:
        return lengths
    return [*(to_edge(slot.kv_tokens, each) for each in lengths), slot.images.tiles[-1].end]


class KvAdmission:
    def __init__(
        self,
        cache: PrefixCache,
        caching: Caching,
        slot_count: int,
        on_preempt: Callable[[Slot], None],
    ) -> None:
        self._cache, self._pool, self._on_preempt = cache, cache.pool, on_preempt
        self._sweeper = IdleSweeper(cache)
        can_reuse = can_reuse_chunks(self._pool.limits, slot_count)
        self._min_reused_chunk = caching.min_reused_chunk if can_reuse else 0
        self._uses = defaultdict[Slot, _CacheUse](_CacheUse)

    def spare_cells(self, slots: Iterable[Slot]) -> int:
        """Returns the cells left once every running request has all of its tokens in the pool."""
        return self._pool.free_cells - sum(self._lacking(slot) for slot in slots if slot.sequence)

    def rebalance(self, slots: Sequence[Slot]) -> int:
        """Preempts requests until the others have room for their next step, and starts those that
        fit. Takes all slots, oldest first, and returns how many it has preempted."""
        ranked, preempted = sorted(slots, key=lambda slot: slot.job.is_background), 0
        while self.spare_cells(slots) < 0:
            last = next(slot for slot in reversed(ranked) if slot.sequence)
            log.info("the KV pool is full: preempting %s", last.job.id)
            self.preempt(last)
            preempted += 1
        for slot in [slot for slot in ranked if not slot.sequence]:
            if slot.state is State.FOLLOWING:
                self._check_leader(slot)
            # No request overtakes one that lacks cells, so a long one cannot starve.
            if slot.state is State.NEEDS_CELLS and not self._start(slot, slots):
                break
        return preempted

    def preempt(self, slot: Slot) -> None:
        """Moves a running request's cells to the prompt cache. It starts again in `rebalance`."""
        self._close(slot, keep=True)
        self._uses[slot] = _CacheUse(was_preempted=True)
        self._on_preempt(slot)

    def begin_prefills(self, running: Iterable[Slot]) -> list[Prefill]:
        """Returns the prompts that the next pass may prefill, in the order of the slots.

        Call it just before that pass: it moves the reused chunks that a prompt has reached, and
        llama.cpp completes such a shift only in a pass."""
        self._sweeper.sweep()  # before any shift, since a cell cannot be saved during one
        prefills: dict[Slot, Prefill] = {}
        for slot in running:
            if not slot.is_decoding:
                use = self._uses[slot]
                self._splice(slot, use)
                next_chunk = use.parked.next_position if use.parked else None
                next_tile = [tile.start for tile in slot.tiles_left[:1]]
                end = min([next_chunk or len(slot.kv_tokens), *use.snapshots, *next_tile])
                priority = slot.job.is_background, self._lacking(slot)
                if not (slot.is_decoding or slot.is_at_tile):
                    prefills[slot] = Prefill(slot, end - slot.n_past, priority)
        for slot, use in self._uses.items() if prefills else ():
            # A prompt that another request waits for is as urgent as that request.
            if use.leader and (led := prefills.get(use.leader)):
                priority = slot.job.is_background, len(slot.kv_tokens) - use.leader.n_past
                prefills[use.leader] = led._replace(priority=min(led.priority, priority))
        return list(prefills.values())

    def end_prefills(self, slots: Iterable[Slot]) -> None:
        """Tells the prompt cache how far a pass has brought these prompts."""
        for slot in slots:
            is_ready = slot.may_cache and not slot.uncomputed
            if slot.sequence and is_ready and not slot.sequence.replay_end:  # a replay adds none
                self._cache.add_hashes(slot.sequence)
            if slot.sequence and slot.n_past in (snapshots := self._uses[slot].snapshots):
                snapshots.remove(slot.n_past)
                self._cache.snapshot(slot.sequence, slot.n_past)

    def release(self, slot: Slot, *, has_failed: bool) -> None:
        """Unpins the cells of a request that has ended. They stay cached until others need them,
        unless the request failed or asked not to be cached."""
        self._close(slot, keep=slot.may_cache and not has_failed)
        if not slot.may_cache:
            self._cache.forget(slot.scope)

    def _close(self, slot: Slot, *, keep: bool) -> None:
        if (use := self._uses.pop(slot, None)) and use.parked:
            use.parked.release()
        if slot.sequence:
            self._cache.close(slot.sequence, keep=keep)
        slot.state, slot.sequence = State.NEEDS_CELLS, None

    def _lacking(self, slot: Slot) -> int:
        """Returns how many more cells its present tokens need."""
        parked = self._uses[slot].parked
        return slot.uncomputed - (parked.pending_tokens if parked else 0)

    def _start(self, slot: Slot, slots: Sequence[Slot]) -> bool:
        """Starts a request, or makes it follow another. Returns False if cells are lacking."""
        wanted = slot.kv_tokens[: slot.first_output + 1]  # the cache never gives the last of them
        hit, spare = self._cache.find(slot.scope, wanted), self.spare_cells(slots)
        if not slot.is_scoring and self._find_leader(slot, slots, hit.length):
            return True
        use, headroom = self._uses[slot], min(slot.remaining, _HEADROOM_CELLS)
        if len(slot.kv_tokens) - hit.pinned_length + headroom > spare:
            return False
        slot.sequence = self._cache.open(slot.scope, wanted, hit, spare - headroom)
        slot.state = State.RUNNING
        if slot.may_cache and self._pool.limits.is_recurrent:
            lengths = _at_edges(slot, snapshot_lengths(slot.prompt_cells, hit.common_length))
            use.snapshots = {each for each in lengths if self._is_worth_a_pass(each - slot.n_past)}
        if slot.may_cache:
            lengths = _at_edges(slot, window_lengths(slot.prompt_cells, hit.common_length))
            self._cache.hold_windows(slot.sequence, lengths)
        least = 0 if slot.is_scoring or slot.images else self._min_reused_chunk
        if slot.may_cache and least:
            room = self.spare_cells(slots) - headroom
            use.parked = park_tail(self._cache, slot.scope, slot.tokens, slot.n_past, least, room)
        if not use.parked and self.spare_cells(slots) > 0:
            repeat_last_token(self._pool, slot.sequence)
        self._count_cached(slot, slot.n_past)
        return True

    def _find_leader(self, slot: Slot, slots: Sequence[Slot], cached: int) -> bool:
        """Makes a request wait for another that will prefill more of its prompt than is cached,
        so that the two share those cells. Returns whether there is one."""
        use = self._uses[slot]
        for other in slots:
            if other.sequence and other.scope == slot.scope and not other.is_decoding:
                # The pass over a prompt's last token may end its request, so that is left out.
                most = min(len(slot.kv_tokens), len(other.kv_tokens)) - 1
                length = min(common_length(slot.kv_tokens, other.kv_tokens), most)
                length = to_edge(slot.kv_tokens, length)
                if length > other.n_past and self._is_worth_a_pass(length - cached):
                    use.leader, use.shared_length, cached = other, length, length
        if use.leader:
            slot.state = State.FOLLOWING
            if self._pool.limits.is_recurrent:
                self._uses[use.leader].snapshots.add(use.shared_length)
            elif use.leader.sequence:
                self._cache.hold_windows(use.leader.sequence, [use.shared_length])
        return use.leader is not None

    def _check_leader(self, slot: Slot) -> None:
        """Ends the following once the leader has prefilled the shared prefix, or has stopped."""
        use = self._uses[slot]
        if not (use.leader and use.leader.sequence and use.leader.n_past < use.shared_length):
            slot.state, use.leader = State.NEEDS_CELLS, None

    def _splice(self, slot: Slot, use: _CacheUse) -> None:
        if use.parked and slot.sequence:
            self._count_cached(slot, use.parked.splice_onto(slot.sequence))
            if use.parked.next_position is None:
                use.parked.release()
                use.parked = None

    def _count_cached(self, slot: Slot, tokens: int) -> None:
        if not self._uses[slot].was_preempted:  # otherwise it may have prefilled them itself
            slot.stats.cached = min(slot.stats.cached + tokens, slot.prompt_cells)

    def _is_worth_a_pass(self, tokens: int) -> bool:
        """Returns whether prefilling so many tokens takes longer than one more pass would."""
        costs = self._pool.prefill_costs
        return tokens * costs.token_seconds > costs.seconds(1)
