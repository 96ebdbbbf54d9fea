"""A trained head as drafter. It reads the target's hidden states, and drafts for all slots at once.

A chain head takes a pass for each token. A block head takes one pass a step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from worker.backend.head import Block, HeadSpan, States
from worker.backend.protocol import Logits
from worker.config import Drafting
from worker.costs.average import MovingAverage
from worker.kv.cache import PrefixCache
from worker.metrics import WorkerMetrics
from worker.sampling.grammar import GrammarError
from worker.slots.slot import Slot
from worker.speculation.drafters.base import Drafter, Price
from worker.speculation.heads.chain_costs import ChainCosts
from worker.speculation.heads.follower import Follower
from worker.speculation.heads.payoff import Payoff
from worker.speculation.proposal import DraftToken, Proposal

# A chain head takes a pass for each token of the stem that another drafter gave, up to so many.
_MOST_FOREIGN_TOKENS = 4
_SPARE_SHARE = 0.02  # of the target's pass, that a block may take for tokens beyond those asked


def head_drafter(
    follower: Follower, target: PrefixCache, drafting: Drafting, metrics: WorkerMetrics
) -> Drafter:
    return (_Chains if follower.is_chain else _Blocks)(follower, target, drafting, metrics)


class _HeadDrafter(Drafter):
    """Keeps the head's account, and switches it on and off."""

    kind = "local"

    def __init__(
        self, follower: Follower, target: PrefixCache, drafting: Drafting, metrics: WorkerMetrics
    ) -> None:
        self.name = follower.head.name
        self._follower, self._target, self._metrics = follower, target, metrics
        self._clock, self._target_costs = target.pool.clock, target.pool.costs
        self._max_length = min(drafting.max_length, follower.head.max_length)
        self._is_fixed = drafting.is_fixed
        self._payoff = Payoff(self._target_costs.seconds(1))
        self._sampling = MovingAverage(0.1)  # seconds for each draft token
        self._charged_seconds = follower.seconds
        self._sequences: dict[Slot, int] = {}  # the ids of the running slots
        # Those that prefilled in the last two steps. A chunk's cells are written a step later.
        self._prefilled: list[list[Slot]] = [[], []]
        self._skipped: set[Slot] = set()  # for the rest of this step
        # Of this step's drafts: the places in each slot's tokens that only the head filled.
        self._own: dict[Slot, list[int]] = {}
        self._token_seconds = 0.0  # that a token takes in a plain step
        self._has_switched = False
        self._usual_seconds: float | None = None  # of the first pass after a switch, until charged
        metrics.add_drafter(self.name)
        metrics.head_active.set(1)

    def begin_step(self, running: Sequence[Slot]) -> None:
        follower = self._follower
        self._sequences = {slot: slot.sequence.id for slot in running if slot.sequence}
        self._skipped = set()
        prefilling = [slot for slot in running if not (slot.is_decoding or slot.is_replaying)]
        self._charge()
        self._prefilled = [self._prefilled[1], prefilling]
        if self._usual_seconds is not None:
            self._payoff.add_switch(max(follower.last_pass_seconds - self._usual_seconds, 0.0))
            self._usual_seconds = None
        if not self._is_fixed:
            contexts = [slot.n_past for slot in running if slot.is_decoding] or [0]
            step_seconds = self._target_costs.plain_step_seconds(contexts)
            self._token_seconds = step_seconds / len(contexts)
            self._payoff.review(step_seconds)
        is_wanted = follower.is_on if self._is_fixed else self._payoff.is_worth_it
        is_wanted = is_wanted and not follower.has_failed
        if is_wanted != follower.is_on:
            follower.switch(is_wanted)
            self._has_switched = True
            self._metrics.head_active.set(is_wanted)

    def model_for(self, slot: Slot) -> str | None:
        if not (self._follower.is_on and slot.sequence):
            return None
        track = self._follower.tracks.get(slot.sequence.id)
        is_level = track is not None and track.end == slot.sequence.end
        return self.name if track and is_level and track.has_last_state else None

    def begin_pass(self, drafts: Mapping[Slot, Proposal | None], seconds: float) -> None:
        self._own = {}
        if self._has_switched:  # llama.cpp then reserves the target's buffers again
            self._has_switched, self._usual_seconds = False, seconds
        if not self._follower.is_on:
            return self._payoff.rest(seconds)
        self._follower.flush_long_backlogs()
        size = 0
        for slot, proposal in drafts.items():
            if proposal:
                size += 1 + proposal.draft_length
                tokens = enumerate(proposal.tokens[: proposal.draft_length], len(slot.tokens))
                self._own[slot] = [
                    at for at, each in tokens if each.drafter == self.name and each.vote != "agreed"
                ]
        if own := sum(map(len, self._own.values())):
            costs = self._target_costs
            self._payoff.add(costs.seconds(size - own) - costs.seconds(size))
        return None

    def observe(self, slot: Slot) -> None:
        """Credits the accepted tokens. A slot's newest token is the target's own."""
        accepted = sum([at < len(slot.tokens) - 1 for at in self._own.pop(slot, ())])
        self._payoff.add(accepted * self._token_seconds)

    def release(self, slot: Slot) -> None:
        """The slot's sequence may stay cached for long, and should hold only one hidden state."""
        if (sequence := self._sequences.get(slot)) is not None:
            self._follower.settle(sequence)
            self._charge()
            del self._sequences[slot]
        self._payoff.end(slot)

    def _charge(self) -> None:
        """Charges the head's work since the last call, to a prompt if there has just been one."""
        seconds = self._follower.seconds - self._charged_seconds
        self._charged_seconds += seconds
        if not seconds:
            return
        self._metrics.head_seconds.inc(seconds)
        prompts = [slot for step in self._prefilled for slot in step if slot in self._sequences]
        if prompts:
            self._payoff.defer(prompts[0], seconds)
        else:
            self._payoff.add(-seconds)

    def _sample(
        self, rows: Mapping[Proposal, tuple[Logits, float | None]]
    ) -> dict[Proposal, DraftToken]:
        """Picks from each row with the target's noise. A head's own confidence replaces the
        pick's, since it was trained to predict acceptance."""
        started_at, drafted = self._clock(), {}
        for proposal, (logits, estimate) in rows.items():
            slot = proposal.slot
            try:
                token, confidence = slot.sampler.draft(logits, slot.tokens, proposal.stem)
            except GrammarError:  # the target meets the same error if the reply goes this way
                self._skipped.add(slot)
                continue
            if estimate is not None:
                confidence = min(estimate, 1.0) if estimate > 0 else 0.0
            drafted[proposal] = DraftToken(token, confidence, self.name)
        seconds = self._clock() - started_at
        self._follower.seconds += seconds
        self._sampling.add_seconds(seconds / max(len(rows), 1))
        return drafted

    def _askable(self, proposals: Sequence[Proposal]) -> list[Proposal]:
        return [
            each
            for each in proposals
            if each.stem_length < self._max_length and each.slot not in self._skipped
        ]


@dataclass(slots=True)
class _Chain:
    position: int  # of its next span
    depth: int
    state: States  # that the head gave last


class _Chains(_HeadDrafter):
    @cached_property
    def _pass_costs(self) -> ChainCosts:
        return ChainCosts(
            self._follower.costs, replays_graphs=self._target.pool.device_costs.replay_saving > 0
        )

    def begin_step(self, running: Sequence[Slot]) -> None:
        super().begin_step(running)
        self._pass_costs.begin_step()
        self._chains: dict[Slot, _Chain] = {}

    def price(self, proposals: Sequence[Proposal]) -> dict[Proposal, Price]:
        """The backlog that a first pass writes is upkeep, which is due with or without a draft."""
        next_fixed, fixed, slope = self._pass_costs.line(len(proposals))
        per_cell, prices = self._follower.costs.drafts.per_decode_cell, {}
        for proposal in self._askable(proposals):
            each = slope + proposal.slot.n_past * per_cell
            if (foreign := self._passes_for(proposal) - 1) <= _MOST_FOREIGN_TOKENS:
                first = next_fixed + foreign * (fixed + each)
                prices[proposal] = Price(first, fixed, each + self._sampling.value)
        return prices

    def draft(self, wanted: Mapping[Proposal, int], timeout: float) -> dict[Proposal, DraftToken]:
        """A proposal that needs fewer passes joins later, so that the last has all the logits."""
        if self._follower.memory is None:  # llama.cpp wants empty cells, though it writes none
            self._target.make_room(len(wanted))
        passes = {proposal: self._passes_for(proposal) for proposal in wanted}
        for left in range(max(passes.values()), 0, -1):
            if not (rows := self._run([each for each, count in passes.items() if count >= left])):
                break
        return self._sample(rows)

    def begin_pass(self, drafts: Mapping[Slot, Proposal | None], seconds: float) -> None:
        for slot, chain in self._chains.items():
            if chain.depth > 1:
                self._follower.end_chain(self._sequences[slot])
        super().begin_pass(drafts, seconds)

    def _passes_for(self, proposal: Proposal) -> int:
        chain = self._chains.get(proposal.slot)
        return proposal.stem_length + 1 - (chain.depth if chain else 0)

    def _run(self, proposals: list[Proposal]) -> dict[Proposal, tuple[Logits, float | None]]:
        """Gives each proposal's next token to the head, in one pass."""
        ids, chains = self._sequences, self._chains
        new = [each for each in proposals if each.slot not in chains]
        old = [each for each in proposals if each.slot in chains]
        newest = {ids[each.slot]: each.slot.tokens[-1] for each in new}
        spans = self._follower.start_chains(newest, len(old)) if new else []
        for proposal in old:
            chain = chains[proposal.slot]
            tokens = [proposal.tokens[chain.depth - 1].token]
            spans.append(
                HeadSpan(ids[proposal.slot], chain.position, tokens, chain.state, 1, chain.depth)
            )
        started_at = self._clock()
        if not (outputs := self._follower.extend_chains(spans)):
            return {}
        logits, states = outputs
        self._pass_costs.observe(spans, self._clock() - started_at)
        rows: dict[Proposal, tuple[Logits, float | None]] = {}
        for row, (proposal, span) in enumerate(zip(new + old, spans, strict=True)):
            end = span.position + len(span.tokens)
            chains[proposal.slot] = _Chain(end, span.depth + 1, states[row : row + 1])
            rows[proposal] = logits[row], None
        return rows


class _Blocks(_HeadDrafter):
    _length = 1  # of the latest blocks

    def begin_step(self, running: Sequence[Slot]) -> None:
        super().begin_step(running)
        self._blocks: dict[Proposal, Block] = {}

    def price(self, proposals: Sequence[Proposal]) -> dict[Proposal, Price]:
        """All blocks of a pass are equally long, so one more token costs a row for every slot.
        After the pass, tokens cost only their sampling."""
        askable, sampling = self._askable(proposals), self._sampling.value
        if self._blocks:
            ready = (p for p in askable if p in self._blocks and p.stem_length < self._length)
            return dict.fromkeys(ready, Price(0.0, 0.0, sampling))
        askable = askable[: self._follower.head.max_batch_size // 2]
        longest = self._longest(len(askable))
        if not (askable := [each for each in askable if each.stem_length < longest]):
            return {}
        # The curve is seldom straight, so the line runs to about the last pass's length.
        far = max(min(self._length + 1, longest), 2)
        first = self._seconds(len(askable), 1)
        step = (self._seconds(len(askable), far) - first) / (far - 1)
        per_cell = self._follower.costs.drafts.per_attended_cell
        return {
            each: Price(
                first + each.stem_length * step, step, each.slot.n_past * per_cell + sampling
            )
            for each in askable
        }

    def draft(self, wanted: Mapping[Proposal, int], timeout: float) -> dict[Proposal, DraftToken]:
        if not self._blocks:
            self._length = self._length_for(wanted)
            newest = {self._sequences[each.slot]: each.slot.tokens[-1] for each in wanted}
            if not (blocks := self._follower.draft_blocks(newest, self._length)):
                return {}
            self._blocks = dict(zip(wanted, blocks, strict=True))
        return self._sample({each: self._blocks[each](each.stem) for each in wanted})

    def _length_for(self, wanted: Mapping[Proposal, int]) -> int:
        """Adds to the asked length what is nearly free, which the planner may want once it sees the
        confidences. A block's tokens depend on its length, so a fixed one is kept to the end."""
        count, longest = len(wanted), self._longest(len(wanted))
        if self._is_fixed:
            return longest
        length = min(max(each.stem_length + more for each, more in wanted.items()), longest)
        budget = self._seconds(count, length)
        budget += _SPARE_SHARE * self._target_costs.seconds(count * (1 + length))
        while length < longest and self._seconds(count, length + 1) <= budget:
            length += 1
        return length

    def _seconds(self, count: int, length: int) -> float:
        return self._follower.costs.drafts.seconds(count * self._follower.block_rows(length))

    def _longest(self, count: int) -> int:
        """The longest blocks for so many slots that fit in a pass, with their anchors."""
        return min(self._max_length, self._follower.head.max_batch_size // max(count, 1) - 1)
