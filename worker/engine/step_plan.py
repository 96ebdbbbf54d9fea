"""A pure function that divides a step's batch among decoding slots, their drafts and prompts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from worker.backend.protocol import Limits
from worker.engine import prefill
from worker.kv.pool import KvPool
from worker.kv.sequence import Feed, KvSequence
from worker.slots.slot import Slot
from worker.speculation.proposal import DraftToken

Drafts = Mapping[Slot, list[DraftToken]]

# When prompts could fill the batch, drafts still get this share of what the prompts would take.
_DRAFT_SHARE = 0.125
# Short prompts go first, but the oldest gets a step after it has been skipped this many times.
_MAX_SKIPS = 3


class Prefill(NamedTuple):
    """A request with a prompt to prefill."""

    slot: Slot
    tokens: int  # the most that the next pass may take
    priority: tuple[bool, int]  # whether it is background, and its tokens left; least first


class StepPlan(NamedTuple):
    decoding: list[Slot]  # each puts its newest token into the batch, and then its draft
    prefills: list[Prefill]  # in the order in which they fill the rest of the batch
    batch_size: int  # to fill, if there are prefills
    draft_room: int  # the most draft tokens, over all slots
    prefill_tokens: int  # if there were no drafts

    def feeds(self, drafts: Drafts, padding: Mapping[Slot, int]) -> dict[Slot, Feed]:
        """Returns each slot's part of the batch, once the drafts are known. `padding` tokens follow
        a draft only to give the batch its shape: their logits are never read."""
        feeds = {slot: _feed(slot, 1, drafts.get(slot, [])) for slot in self.decoding}
        for slot, count in padding.items():
            sequence, fed, outputs = feeds[slot]
            feeds[slot] = Feed(sequence, [*fed, *[fed[-1]] * count], outputs + count)
        room = self.batch_size - len(self.decoding) - sum(map(len, drafts.values()))
        for slot, tokens, _ in self.prefills:
            if room > 0:
                feeds[slot] = _feed(slot, min(tokens, room), [])
                room -= tokens
        return feeds

    def beyond_rollback(self, feeds: Mapping[Slot, Feed], limits: Limits) -> list[KvSequence]:
        """Returns the sequences whose drafts are too long for a recurrent model to roll back. They
        need a checkpoint. After a rejection, they replay their accepted tokens."""
        drafted = (feeds[slot] for slot in self.decoding)
        return [f.sequence for f in drafted if len(f.tokens) - 1 > (limits.max_rollback or 0)]


def plan_step(
    decoding: list[Slot],
    prefills: list[Prefill],
    skips: Mapping[Slot, int],
    spare_cells: int,
    pool: KvPool,
) -> StepPlan:
    """Takes the prefills oldest first, and how many steps in a row have skipped each."""
    if pool.limits.checkpoints and any(each.slot.is_replaying for each in prefills):
        return _plan_replays(prefills, pool)
    decodes, running, model = len(decoding), len(decoding) + len(prefills), pool.model
    starved = [each for each in prefills[:1] if skips.get(each.slot, 0) >= _MAX_SKIPS]
    prefills = starved + sorted(prefills[len(starved) :], key=lambda each: each.priority)
    prefills, free_outputs = _within_outputs(prefills, model.max_outputs - running, decodes)
    batch_size = _batch_size(prefills, decoding, pool) if prefills else decodes
    prefill_tokens = max(min(sum(each.tokens for each in prefills), batch_size - decodes), 0)

    if prefills and decodes and _go_apart(prefill_tokens, decoding, pool):
        if all(each.slot in skips for each in prefills):  # so prompts and replies take turns
            prefill_tokens = min(sum(each.tokens for each in prefills), batch_size)
            return StepPlan([], prefills, prefill_tokens, 0, prefill_tokens)
        batch_size, prefill_tokens, is_mixed = decodes, 0, False
    else:
        is_mixed = bool(prefills)

    # Drafts get only spare cells: no request is ever preempted for their sake.
    room = min(spare_cells, free_outputs, model.max_batch_size - decodes - prefill_tokens)
    if is_mixed:
        unfilled = batch_size - decodes - prefill_tokens
        room = min(room, max(unfilled, int(_DRAFT_SHARE * prefill_tokens)))
    if pool.limits.max_rollback is not None and not _can_checkpoint(decoding, pool.limits):
        room = min(room, decodes * pool.limits.max_rollback)
    return StepPlan(decoding, prefills, batch_size, room, prefill_tokens)


def _can_checkpoint(decoding: Sequence[Slot], limits: Limits) -> bool:
    """A draft that is longer than the rollback states allow takes a checkpoint in every slot. Just
    after a rollback, that would copy the state through host memory, which can outlast a pass."""
    return len(decoding) <= limits.checkpoints and not any(
        slot.sequence and slot.sequence.rolled_back_to == slot.n_past for slot in decoding
    )


def _plan_replays(prefills: list[Prefill], pool: KvPool) -> StepPlan:
    """Replays run at once and alone, so that the next draft is verified in all slots again."""
    tokens = sum(each.tokens for each in prefills if each.slot.is_replaying)
    size = min(tokens, pool.model.max_batch_size)
    return StepPlan([], sorted(prefills, key=lambda p: not p.slot.is_replaying), size, 0, size)


def _within_outputs(prefills: list[Prefill], free: int, decodes: int) -> tuple[list[Prefill], int]:
    """Shortens the chunks of prompts that need logits for every token. Each has one row of its own,
    and they share the `free` ones with the drafts. Returns the prefills and the rows left."""
    kept_for_drafts = free // 2 if decodes else 0
    shortened = []
    for each in prefills:
        if each.slot.is_scoring:
            unscored = max(each.slot.first_output - each.slot.n_past, 0)
            tokens = min(each.tokens, unscored + 1 + max(free - kept_for_drafts, 0))
            free -= max(tokens - unscored - 1, 0)
            each = each._replace(tokens=tokens)
        shortened.append(each)
    return shortened, free


def _batch_size(prefills: Sequence[Prefill], decoding: Sequence[Slot], pool: KvPool) -> int:
    context, waiting = prefills[0].slot.n_past, sum(each.tokens for each in prefills)
    if decoding:
        return prefill.size_with_decodes(context, waiting, [s.n_past for s in decoding], pool)
    return prefill.size_alone(context, prefills[0].tokens, waiting, pool)


def _go_apart(prefill_tokens: int, decoding: Sequence[Slot], pool: KvPool) -> bool:
    """Returns whether prompts get passes of their own. Spans are unequal in a mixed batch.

    For a recurrent model, llama.cpp would split it anyway, and the prompts' micro-batch could
    overwrite the drafts' rollback states. On some GPUs, every token would go over all the decoding
    slots' cells, which may cost more than a pass."""
    if pool.limits.is_recurrent:
        return True
    foreign = (prefill_tokens + len(decoding) - 1) * sum(slot.n_past for slot in decoding)
    return prefill_tokens > 0 and foreign * pool.costs.per_foreign_cell > pool.costs.seconds(1)


def _feed(slot: Slot, count: int, draft: list[DraftToken]) -> Feed:
    """Returns a slot's next `count` tokens and its draft, and how many of them need logits."""
    assert slot.sequence is not None
    start = slot.n_past
    tokens = slot.kv_tokens[start : start + count] + [each.token for each in draft]
    if slot.is_scoring:
        return Feed(slot.sequence, tokens, max(start + count - slot.first_output, 0))
    is_last = start + count == len(slot.kv_tokens)
    return Feed(slot.sequence, tokens, 1 + len(draft) if is_last else 0)
