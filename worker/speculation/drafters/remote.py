"""Draft models on other machines, as one drafter of the worker. `draft_server/` is the other end.

Each request is assigned to one peer, which is told how its text grows and what the target is
verifying. The peer sends draft tokens whenever they are ready, each keyed by the text that it would
follow. A token is used only when a proposal reaches that very text, so a late one does no harm.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from common.protocol import drafts as wire
from worker.kv.pool import KvPool
from worker.metrics import WorkerMetrics
from worker.slots.slot import Slot
from worker.speculation.drafters.base import Drafter, Price
from worker.speculation.drafters.peer import Peer
from worker.speculation.planning.acceptance_rates import OVERALL_DECAY
from worker.speculation.proposal import DraftToken, Proposal

_MOST_TOKENS = 1024  # kept for one request
# The target's pass may end early, so tokens are due after this share of its expected time.
_DUE_SHARE = 0.85
# A request that a peer has dropped is offered to it again after this long, doubled each time.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 8.0
# A wait times out after twice its expected time, plus this.
_SLACK_SECONDS = 0.005

log = logging.getLogger(__name__)


class Arrival(NamedTuple):
    time: float
    message: wire.DrafterMessage | wire.DrafterReport


class DraftChannel(Protocol):
    worker: str  # this worker's name
    card_id: str  # of its model, as drafters list it in their reports

    def send(self, drafter: str, message: wire.WorkerMessage) -> None: ...

    def receive(self, seconds: float) -> list[Arrival]:
        """Returns all that has arrived. It waits up to so long for the first `DrafterMessage`."""


class _TextKey(NamedTuple):
    length: int
    digest: int

    def then(self, tokens: Sequence[int]) -> "_TextKey":
        return _TextKey(self.length + len(tokens), wire.digest_of(tokens, self.digest))


@dataclass(eq=False)
class _Assignment:
    """A request at a peer."""

    peer: Peer
    handle: int  # the request's number in messages
    text: _TextKey  # the slot's, as of this step
    sent: int  # how many of the slot's tokens the peer has been sent
    prefilled_by: float  # the time by which the peer should have prefilled the prompt
    # Each token and its confidence, by the text that it follows.
    tokens: dict[_TextKey, tuple[int, float]] = field(default_factory=dict)
    # The peer keeps up if the longest text that it has drafted for is at least the slot's text as
    # of the last step.
    longest_drafted: int = 0
    last_length: int = 0
    # While the worker waits: the text whose token the peer will send next, and when.
    awaited: _TextKey | None = None
    expected_at: float = 0.0
    asked_until: int = 0  # the length at which the peer will stop

    def key_after(self, proposal: Proposal) -> _TextKey:
        return self.text.then(proposal.prefix)


class RemoteDrafters(Drafter):
    name, kind = "remote_drafter", "remote"

    def __init__(self, channel: DraftChannel, target: KvPool, metrics: WorkerMetrics) -> None:
        self._channel = channel
        self._vocabulary_size = target.model.vocabulary_size
        self._clock = target.clock
        self._metrics = metrics
        self._peers: dict[str, Peer] = {}
        self._assignments: dict[Slot, _Assignment] = {}
        self._slots: dict[int, Slot] = {}  # by handle
        self._handles = itertools.count()
        # When a peer that dropped a request may be offered it again, and the delay before that.
        self._retries = defaultdict[Slot, dict[Peer, tuple[float, float]]](dict)
        self._priced: list[Proposal] = []

    def begin_step(self, running: Sequence[Slot]) -> None:
        self._receive(0.0)
        now = self._clock()
        for name, peer in list(self._peers.items()):
            peer.on_step()
            if now - peer.heard_at > wire.LEASE_SECONDS:
                self._remove_peer(name, "has gone silent")
        for slot, assignment in self._assignments.items():
            self._advance(slot, assignment)

    def serves(self, slot: Slot) -> bool:
        return slot in self._assignments and not self._assignments[slot].peer.is_useless

    def propose(self, slot: Slot, after: Sequence[int]) -> Iterable[DraftToken]:
        if not (assignment := self._assignments.get(slot)):
            return ()
        key = assignment.text.then(after)
        return self._chain(assignment, key) if key in assignment.tokens else ()

    def price(self, proposals: Sequence[Proposal]) -> dict[Proposal, Price]:
        """Prices a wait, where the peer keeps up and its next token is not at hand."""
        prices = {}
        for proposal in proposals:
            each = self._assignments.get(proposal.slot)
            keeps_up = each and not each.peer.is_late and each.longest_drafted >= each.last_length
            is_too_long = proposal.prefix_length > wire.LONGEST_DRAFT
            if each and keeps_up and not (is_too_long or self._next_token(proposal)):
                prices[proposal] = Price(self._wait_seconds(each, proposal), each.peer.step_seconds)
        self._priced = list(prices)
        return prices

    def draft(self, wanted: Mapping[Proposal, int], patience: float) -> dict[Proposal, DraftToken]:
        """Asks the peers for the tokens, and waits for the first, up to a timeout."""
        start = self._clock()
        awaited = {proposal: self._assignments[proposal.slot] for proposal in wanted}
        self._ask(wanted, start)
        soonest = min(awaited.values(), key=lambda assignment: assignment.expected_at)
        expected = max(soonest.expected_at - start, soonest.peer.step_seconds)
        deadline = start + min(patience, 2 * expected + _SLACK_SECONDS)
        served: list[Proposal] = []
        while not served and (left := deadline - self._clock()) > 0:
            self._receive(left)
            served = list(filter(self._next_token, awaited))
        now = self._clock()
        self._metrics.remote_wait.inc(now - start)
        if not served:
            soonest.peer.is_late = True
            soonest.peer.on_wait(2 * (now - start))
            return {}
        awaited[served[0]].peer.on_wait(now - awaited[served[0]].expected_at)
        for proposal in served:
            assignment = awaited[proposal]
            key = assignment.key_after(proposal)
            end = key.then([each.token for each in self._chain(assignment, key)])
            assignment.awaited = end if end.length < assignment.asked_until else None
            assignment.expected_at = now + assignment.peer.step_seconds
        # Tokens that nobody waited for may have arrived too.
        return {each: token for each in self._priced if (token := self._next_token(each))}

    def begin_pass(self, drafts: Mapping[Slot, Proposal | None], seconds: float) -> None:
        """Tells the peers what the target is about to verify, so that they draft beyond it. A new
        request gets its peer here, which then prefills the prompt while the target does."""
        if not self._peers:
            return
        updates = defaultdict[Peer, list[wire.Update]](list)
        for slot, proposal in drafts.items():
            if opening := self._assign(slot):
                updates[self._assignments[slot].peer].append(opening)
            if assignment := self._assignments.get(slot):
                assignment.awaited = None
                count = proposal.verified if proposal else 0
                updates[assignment.peer].append(_progress(slot, assignment, proposal, count))
        for peer, its_updates in updates.items():
            due = max(_DUE_SHARE * seconds - peer.round_trip.value, 0.0)
            self._send(peer, its_updates, round(1000 * due))

    def release(self, slot: Slot) -> None:
        self._retries.pop(slot, None)
        self._unassign(slot)

    def _chain(self, assignment: _Assignment, key: _TextKey) -> Iterator[DraftToken]:
        while found := assignment.tokens.get(key):
            yield DraftToken(*found, self.name)
            key = key.then(found[:1])

    def _next_token(self, proposal: Proposal) -> DraftToken | None:
        return next(iter(self.propose(proposal.slot, proposal.prefix)), None)

    def _wait_seconds(self, assignment: _Assignment, proposal: Proposal) -> float:
        if assignment.awaited == assignment.key_after(proposal):
            return max(assignment.expected_at - self._clock(), 0.0)
        # The peer must first process the prefix's tokens that other drafters gave.
        unseen = sum(each.model != self.name for each in proposal.tokens[: proposal.prefix_length])
        return assignment.peer.response_seconds(unseen)

    def _ask(self, wanted: Mapping[Proposal, int], now: float) -> None:
        """Asks for the tokens that the peers are not already working on."""
        updates = defaultdict[Peer, list[wire.Update]](list)
        for proposal, count in wanted.items():
            assignment = self._assignments[proposal.slot]
            if assignment.awaited != (key := assignment.key_after(proposal)):
                assignment.expected_at = now + self._wait_seconds(assignment, proposal)
                assignment.awaited, assignment.asked_until = key, key.length + count
                progress = _progress(proposal.slot, assignment, proposal, proposal.prefix_length)
                updates[assignment.peer].append(replace(progress, wanted=count))
        for peer, its_updates in updates.items():
            self._send(peer, its_updates)

    def _advance(self, slot: Slot, assignment: _Assignment) -> None:
        """Scores the peer by the tokens that the slot has gained, and drops its outdated ones."""
        gained, peer = slot.tokens[assignment.text.length :], assignment.peer
        if not gained:
            return
        assignment.last_length = assignment.text.length
        if self._clock() > assignment.prefilled_by:
            peer.deliveries.add(assignment.text in assignment.tokens, OVERALL_DECAY)
        for token in gained:
            # A peer does not know the grammar, so it is not scored under one.
            if (found := assignment.tokens.get(assignment.text)) and not slot.job.grammar:
                peer.hits.add(found[0] == token, OVERALL_DECAY)
            assignment.text = assignment.text.then([token])
        length = assignment.text.length
        assignment.tokens = {key: t for key, t in assignment.tokens.items() if key.length >= length}

    def _assign(self, slot: Slot) -> wire.Open | None:
        """Gives the best peer to a request that has none, or a failing one while there is a better
        one. Returns the update that hands the request over."""
        present, length, now = self._assignments.get(slot), len(slot.tokens), self._clock()
        if present and not present.peer.is_failing:
            return None
        retries = self._retries[slot]
        peers = [
            peer
            for peer in self._peers.values()
            if peer.has_room(length)
            and now >= retries.get(peer, (0.0, 0.0))[0]
            and not (present and peer.is_failing)
        ]
        if not peers:
            return None
        self._unassign(slot)
        # A lack of cells only ranks a peer last, since it may have the text's prefix cached.
        peer = min(
            peers, key=lambda p: (p.lacks_cells(length), p.is_late, p.seconds_a_hit, p.requests)
        )
        peer.requests += 1
        handle, key = next(self._handles) % 2**31, _TextKey(length, wire.digest_of(slot.tokens))
        prefilled_by = now + 2 * peer.response_seconds(length)
        assignment = _Assignment(peer, handle, key, length, prefilled_by, last_length=length)
        self._assignments[slot], self._slots[handle] = assignment, slot
        job, sampling, size = slot.job, slot.sampler.sampling, self._vocabulary_size
        return wire.Open(
            handle, list(slot.tokens), len(job.prompt), sampling, size, job.cache_scope
        )

    def _unassign(self, slot: Slot) -> None:
        if assignment := self._assignments.pop(slot, None):
            del self._slots[assignment.handle]
            assignment.peer.requests -= 1
            self._send(assignment.peer, [wire.Close(assignment.handle)])

    def _remove_peer(self, name: str, reason: str) -> None:
        peer = self._peers.pop(name)
        log.info("the drafter %r %s", name, reason)
        for slot in [slot for slot, each in self._assignments.items() if each.peer is peer]:
            self._unassign(slot)

    def _send(self, peer: Peer, updates: list[wire.Update], due_ms: int = 0) -> None:
        message = wire.WorkerMessage(self._channel.worker, self._clock(), updates, due_ms)
        self._channel.send(peer.report.name, message)

    def _receive(self, seconds: float) -> None:
        for time, message in self._channel.receive(seconds):
            if isinstance(message, wire.DrafterReport):
                self._on_report(message, time)
            elif peer := self._peers.get(message.drafter):
                self._on_message(peer, message, time)

    def _on_report(self, report: wire.DrafterReport, time: float) -> None:
        peer = self._peers.get(report.name)
        if self._channel.card_id not in report.serves:
            if peer:
                self._remove_peer(report.name, "has left")
        elif peer:
            peer.on_report(report, time)
        elif self._clock() - time < wire.LEASE_SECONDS:
            log.info("the drafter %r will draft with %r", report.name, report.model)
            self._peers[report.name] = Peer(report, time)

    def _on_message(self, peer: Peer, message: wire.DrafterMessage, time: float) -> None:
        peer.on_message(time - message.stamp, time)
        self._metrics.remote_delay.observe(peer.round_trip.value)
        for run in message.runs:
            slot = self._slots.get(run.handle)
            if slot and (assignment := self._assignments[slot]).peer is peer:
                self._store(assignment, run)
        for handle in message.dropped:
            if (slot := self._slots.get(handle)) and self._assignments[slot].peer is peer:
                self._unassign(slot)
                retries = self._retries[slot]
                delay = 2 * retries[peer][1] if peer in retries else _FIRST_RETRY_SECONDS
                retries[peer] = time + delay, min(delay, _LONGEST_RETRY_SECONDS / 2)

    def _store(self, assignment: _Assignment, run: wire.Run) -> None:
        ids = run.tokens
        if len(ids) != len(run.confidences) or max(ids, default=0) >= self._vocabulary_size:
            self._metrics.remote_garbled.inc()
            return
        key, tokens = _TextKey(run.length, run.digest % 2**32), assignment.tokens
        for found in zip(ids[:_MOST_TOKENS], wire.unpack_chances(run.confidences), strict=False):
            if len(tokens) >= _MOST_TOKENS:
                del tokens[next(iter(tokens))]
            tokens[key] = found
            assignment.longest_drafted = max(assignment.longest_drafted, key.length)
            key = key.then(found[:1])


def _progress(
    slot: Slot, assignment: _Assignment, proposal: Proposal | None, count: int
) -> wire.Progress:
    """Returns an update with the slot's new tokens, and the first `count` of its proposal."""
    start, assignment.sent = assignment.sent, len(slot.tokens)
    draft = [each.token for each in proposal.tokens[:count]] if proposal else []
    survival = [1.0, *proposal.survival[:count]] if proposal else []
    chances = [after / before if before else 0.0 for before, after in itertools.pairwise(survival)]
    return wire.Progress(
        assignment.handle, start, slot.tokens[start:], draft, wire.pack_chances(chances)
    )
