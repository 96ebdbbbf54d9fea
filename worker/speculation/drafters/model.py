"""A small model in the worker as drafter. One of its passes extends the proposals of all slots.

It prefills a request's context only when it is first asked to draft for it. So it costs nothing
while it is not used, and never delays that request's first token.
"""

from collections.abc import Mapping, Sequence

from worker.backend.protocol import Logits
from worker.kv.cache import PrefixCache
from worker.kv.idle import IdleSweeper
from worker.kv.pool import KvPool
from worker.kv.sequence import Feed, KvSequence
from worker.kv.snapshots import window_lengths
from worker.sampling.grammar import GrammarError
from worker.slots.slot import Slot
from worker.speculation.draft_runner import HEADROOM_CELLS, DraftRunner
from worker.speculation.drafters.base import Drafter, Price
from worker.speculation.drafters.draft_states import DraftStates
from worker.speculation.drafters.steady_passes import SteadyPasses
from worker.speculation.pairing import within_vocabulary
from worker.speculation.proposal import DraftToken, Proposal

# Its lag is the number of a slot's tokens that it has not seen. After a draft that was accepted
# whole, that is two: the last drafted token and the target's own. With more, it must catch up.
_USUAL_LAG = 2
# A pass that catches up takes at most as long as this many plain steps, since all replies wait.
_CATCH_UP_STEPS = 4
_SHARED_PREFILL = 16  # after a prefill of more tokens, other slots look for a prefix to share


class DraftModel(Drafter):
    name, kind = "draft_model", "local"

    def __init__(self, cache: PrefixCache, target: KvPool) -> None:
        self._runner, self._sweeper = DraftRunner(cache), IdleSweeper(cache)
        self._cache, self._pool, self._costs = cache, cache.pool, cache.pool.costs
        self._target_costs = target.costs
        self._steady = SteadyPasses(self._pool)
        self._states = DraftStates(self._runner) if self._pool.limits.is_recurrent else None
        # The vocabularies of a pair may differ by padding. Only the ids of both are drafted.
        self._shared_ids = min(self._pool.model.vocabulary_size, target.model.vocabulary_size)
        self._sequences: dict[Slot, KvSequence] = {}
        # A slot searches the cache again only after a change that may give it more context or room.
        self._cache_version = 0
        self._searched_version: dict[Slot, int] = {}
        self._decoding_count = 0
        self._is_catching_up = False  # as of the start of this step
        self._skipped: set[Slot] = set()  # for the rest of this step

    def begin_step(self, running: Sequence[Slot]) -> None:
        """Gives each decoding slot a sequence, as far as there is room. The pool may be smaller
        than the target's, and then the longest contexts go without."""
        decoding = [slot for slot in running if slot.is_decoding]
        while self._spare_cells() < 0:
            self._close(max(self._sequences, key=lambda slot: len(slot.tokens)))
        for slot in decoding:
            is_ready = slot in self._sequences and self._lag(slot) <= _USUAL_LAG
            if not is_ready and self._searched_version.get(slot) != self._cache_version:
                self._open(slot)
        self._sweeper.sweep()
        self._decoding_count, self._skipped = len(decoding), set()
        self._steady.begin_step(self._sequences.values())
        is_short = len(self._sequences) < len(decoding)
        self._is_catching_up = is_short and any(self._lag(s) > _USUAL_LAG for s in self._sequences)
        if len(decoding) < len(running):  # a long catch-up would delay a request's first token
            step = self._costs.seconds(1)
            self._skipped = {slot for slot in decoding if self.catch_up_seconds(slot) > step}

    def model_for(self, slot: Slot) -> str | None:
        return self.name if slot in self._sequences else None

    def has_no_room_for(self, slot: Slot) -> bool:
        """Returns whether a slot has no sequence, and no prefill under way may give it one."""
        return slot not in self._sequences and not self._is_catching_up

    def price(self, proposals: Sequence[Proposal]) -> dict[Proposal, Price]:
        """Takes a pass's time as a straight line over the number of slots in it."""
        costs, count = self._costs, len(proposals)
        surcharge = self._steady.surcharge.value
        if self._steady.width:  # then a pass takes the same time, whichever slots it drafts for
            seconds = self._steady.seconds + surcharge
            price = Price(seconds, seconds, self._runner.overhead.value)
            return {each: price for each in proposals if each.slot not in self._skipped}
        one, whole = costs.seconds(1), costs.seconds(count)
        slope = (whole - one) / (count - 1) if count > 1 else 0.0
        fixed, each = max(one - slope, 0.0) + surcharge, slope + self._runner.overhead.value
        per_cell, last = costs.per_decode_cell, (costs.seconds(_USUAL_LAG * count) - whole) / count
        if dense := costs.dense_cells:  # then a slot's own length makes no difference
            fixed += dense * costs.per_context_cell
            each, per_cell = each + dense * costs.per_attended_cell, 0.0
        return {
            proposal: Price(fixed, fixed, each + len(proposal.slot.tokens) * per_cell, last)
            for proposal in proposals
            if proposal.slot not in self._skipped
        }

    def draft(self, wanted: Mapping[Proposal, int], timeout: float) -> dict[Proposal, DraftToken]:
        started_at, feeds = self._pool.clock(), self._feeds(list(wanted))
        self._cache_version += any(len(feed.tokens) > _SHARED_PREFILL for feed in feeds.values())
        if states := self._states:
            held = self._sequences.values()
            feeds = {each: states.prepare(each.slot, feed, held) for each, feed in feeds.items()}
            started_at = self._pool.clock()
        drafted: dict[Proposal, DraftToken] = {}

        def sample(outputs: list[Logits]) -> None:
            for proposal, logits in zip(feeds, outputs, strict=False):
                if len(logits) and (token := self._sample(proposal, logits[0])):
                    drafted[proposal] = token

        if feeds:
            batch = self._steady.fill(list(feeds.values()), self._sequences.values())
            self._runner.run(batch, sample, started_at)
        self._skipped.update(proposal.slot for proposal in wanted if proposal not in drafted)
        return drafted

    def catch_up_seconds(self, slot: Slot, more_tokens: int = 0) -> float:
        lag, length = self._lag(slot), len(slot.tokens)
        seconds = self._costs.seconds(more_tokens, length) if more_tokens else 0.0
        if lag > _USUAL_LAG:  # the pass that drafts would run anyway
            seconds += self._costs.seconds(lag, (2 * length - lag) // 2) - self._costs.seconds(1)
        return seconds

    def cells(self, slot: Slot) -> int:
        return self._sequences[slot].length if slot in self._sequences else 0

    def observe(self, slot: Slot) -> None:
        """Rolls back the rejected tokens. All but the slot's newest were in the draft."""
        if slot in self._sequences:
            self._pool.roll_back(self._sequences[slot], len(slot.tokens) - 1)

    def release(self, slot: Slot) -> None:
        self._searched_version.pop(slot, None)
        self._close(slot)

    def _feeds(self, proposals: list[Proposal]) -> dict[Proposal, Feed]:
        """Returns each proposal's unseen tokens, least lag first. A long catch-up is spread over
        steps, like the target's prefill, and has no logits until its last chunk."""
        pause = _CATCH_UP_STEPS * self._target_costs.seconds(self._decoding_count)
        room = max(self._costs.tokens_within(pause), 2 * _USUAL_LAG * len(proposals))
        room = min(room, self._runner.max_tokens)
        lags = {each: self._lag(each.slot) + each.stem_length for each in proposals}
        feeds = {}
        for proposal in sorted(lags, key=lags.__getitem__):
            if count := min(lags[proposal], room):
                context, sequence = proposal.slot.tokens, self._sequences[proposal.slot]
                start = sequence.length
                tokens = context[start : start + count]
                tokens += proposal.stem[max(start - len(context), 0) :]
                tokens = within_vocabulary(tokens[:count], self._shared_ids)
                feeds[proposal] = Feed(sequence, tokens, outputs=int(count == lags[proposal]))
                room -= count
        return feeds

    def _sample(self, proposal: Proposal, logits: Logits) -> DraftToken | None:
        slot = proposal.slot
        try:
            pick = slot.sampler.draft(logits[: self._shared_ids], slot.tokens, proposal.stem)
        except GrammarError:  # the target meets the same error if the reply goes this way
            return None
        return DraftToken(*pick, self.name)

    def _lag(self, slot: Slot) -> int:
        return len(slot.tokens) - self.cells(slot)

    def _spare_cells(self) -> int:
        lags = [len(slot.tokens) - each.length for slot, each in self._sequences.items()]
        return self._pool.free_cells - sum(lags)

    def _open(self, slot: Slot) -> None:
        """Gives the slot a sequence with the longest cached prefix, unless it has a better one."""
        self._searched_version[slot] = self._cache_version
        hit = self._cache.find(slot.scope, slot.tokens)
        if slot in self._sequences:
            if hit.length <= self.cells(slot):
                return
            self._cache.close(self._take(slot), keep=False)
        room = self._spare_cells() - min(slot.remaining, HEADROOM_CELLS)
        if sequence := self._runner.open(slot.scope, slot.tokens, hit, room):
            self._sequences[slot] = sequence
            if self._states:
                self._states.open(slot, sequence, hit.common_length)
            if slot.may_cache:
                lengths = window_lengths(len(slot.job.prompt), hit.common_length)
                self._cache.hold_windows(sequence, lengths)

    def _close(self, slot: Slot) -> None:
        if slot in self._sequences:
            self._cache.close(self._take(slot), keep=slot.may_cache)
            self._cache_version += 1

    def _take(self, slot: Slot) -> KvSequence:
        sequence = self._sequences.pop(slot)
        if self._states:
            self._states.close(slot, sequence)
        return sequence
