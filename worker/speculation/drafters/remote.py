"""Draft models on other machines, as one drafter of the worker. `draft_server/` is the other end.

Each request is assigned to a server, which is told how its context grows and what the target is
verifying. The server sends draft tokens whenever they are ready, each keyed by the context that it
would follow. A token is used only when a proposal reaches that very context, so a late one does no
harm.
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
from worker.speculation.drafters.remote_server import Server
from worker.speculation.planning.acceptance_rates import OVERALL_DECAY
from worker.speculation.proposal import DraftToken, Proposal

_MAX_TOKENS = 1024  # kept for one request
# The target's pass may end early, so tokens are due after this share of its expected time.
_DUE_SHARE = 0.85
# A request that a server has dropped is offered to it again after this long, doubled each time.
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


class _ContextKey(NamedTuple):
    length: int
    digest: int

    def then(self, tokens: Sequence[int]) -> "_ContextKey":
        return _ContextKey(self.length + len(tokens), wire.digest_of(tokens, self.digest))


@dataclass(eq=False)
class _Assignment:
    """A request at a server."""

    server: Server
    handle: int  # the request's number in messages
    context: _ContextKey  # the slot's, as of this step
    sent: int  # how many of the slot's tokens the server has been sent
    prefilled_by: float  # the time by which the server should have prefilled the prompt
    # Each token and its confidence, by the context that it follows.
    tokens: dict[_ContextKey, tuple[int, float]] = field(default_factory=dict)
    # The server keeps up if the longest context that it has drafted for is at least the slot's
    # context as of the last step.
    longest_drafted: int = 0
    last_length: int = 0
    # While the worker waits: the context whose token the server will send next, and when.
    awaited: _ContextKey | None = None
    expected_at: float = 0.0
    asked_until: int = 0  # the length at which the server will stop

    def key_after(self, proposal: Proposal) -> _ContextKey:
        return self.context.then(proposal.stem)


class RemoteDrafters(Drafter):
    name, kind = "remote_drafter", "remote"

    def __init__(self, channel: DraftChannel, target: KvPool, metrics: WorkerMetrics) -> None:
        self._channel = channel
        self._vocabulary_size = target.model.vocabulary_size
        self._clock = target.clock
        self._metrics = metrics
        self._servers: dict[str, Server] = {}
        self._assignments: dict[Slot, _Assignment] = {}
        self._slots: dict[int, Slot] = {}  # by handle
        self._handles = itertools.count()
        # When a server that dropped a request may be offered it again, and the delay before that.
        self._retries = defaultdict[Slot, dict[Server, tuple[float, float]]](dict)
        self._priced: list[Proposal] = []

    def begin_step(self, running: Sequence[Slot]) -> None:
        self._receive(0.0)
        now = self._clock()
        for name, server in list(self._servers.items()):
            server.on_step()
            if now - server.heard_at > wire.LEASE_SECONDS:
                self._remove_server(name, "has gone silent")
        for slot, assignment in self._assignments.items():
            self._advance(slot, assignment)

    def model_for(self, slot: Slot) -> str | None:
        each = self._assignments.get(slot)
        return each.server.model if each and not each.server.is_useless else None

    def propose(self, slot: Slot, after: Sequence[int]) -> Iterable[DraftToken]:
        if not (assignment := self._assignments.get(slot)):
            return ()
        key = assignment.context.then(after)
        return self._chain(assignment, key) if key in assignment.tokens else ()

    def price(self, proposals: Sequence[Proposal]) -> dict[Proposal, Price]:
        """Prices a wait, where the server keeps up and its next token is not ready."""
        prices = {}
        for proposal in proposals:
            each = self._assignments.get(proposal.slot)
            keeps_up = each and not each.server.is_late and each.longest_drafted >= each.last_length
            is_too_long = proposal.stem_length > wire.LONGEST_DRAFT
            if each and keeps_up and not (is_too_long or self._next_token(proposal)):
                prices[proposal] = Price(
                    self._wait_seconds(each, proposal), each.server.step_seconds
                )
        self._priced = list(prices)
        return prices

    def draft(self, wanted: Mapping[Proposal, int], timeout: float) -> dict[Proposal, DraftToken]:
        """Asks the servers for the tokens, and waits for the first, up to a timeout."""
        start = self._clock()
        awaited = {proposal: self._assignments[proposal.slot] for proposal in wanted}
        self._ask(wanted, start)
        soonest = min(awaited.values(), key=lambda assignment: assignment.expected_at)
        expected = max(soonest.expected_at - start, soonest.server.step_seconds)
        deadline = start + min(timeout, 2 * expected + _SLACK_SECONDS)
        served: list[Proposal] = []
        while not served and (left := deadline - self._clock()) > 0:
            self._receive(left)
            served = list(filter(self._next_token, awaited))
        now = self._clock()
        self._metrics.remote_wait.inc(now - start)
        if not served:
            soonest.server.is_late = True
            soonest.server.on_wait(2 * (now - start))
            return {}
        awaited[served[0]].server.on_wait(now - awaited[served[0]].expected_at)
        for proposal in served:
            assignment = awaited[proposal]
            key = assignment.key_after(proposal)
            end = key.then([each.token for each in self._chain(assignment, key)])
            assignment.awaited = end if end.length < assignment.asked_until else None
            assignment.expected_at = now + assignment.server.step_seconds
        # Tokens that nobody waited for may have arrived too.
        return {each: token for each in self._priced if (token := self._next_token(each))}

    def begin_pass(self, drafts: Mapping[Slot, Proposal | None], seconds: float) -> None:
        """Tells the servers what the target is about to verify, so that they draft beyond it. A new
        request gets its server here, which then prefills the prompt while the target does."""
        if not self._servers:
            return
        updates = defaultdict[Server, list[wire.Update]](list)
        for slot, proposal in drafts.items():
            if opening := self._assign(slot):
                updates[self._assignments[slot].server].append(opening)
            if assignment := self._assignments.get(slot):
                assignment.awaited = None
                count = proposal.draft_length if proposal else 0
                updates[assignment.server].append(_progress(slot, assignment, proposal, count))
        for server, its_updates in updates.items():
            due = max(_DUE_SHARE * seconds - server.round_trip.value, 0.0)
            self._send(server, its_updates, round(1000 * due))

    def release(self, slot: Slot) -> None:
        self._retries.pop(slot, None)
        self._unassign(slot)

    def _chain(self, assignment: _Assignment, key: _ContextKey) -> Iterator[DraftToken]:
        while found := assignment.tokens.get(key):
            yield DraftToken(*found, self.name, assignment.server.model)
            key = key.then(found[:1])

    def _next_token(self, proposal: Proposal) -> DraftToken | None:
        return next(iter(self.propose(proposal.slot, proposal.stem)), None)

    def _wait_seconds(self, assignment: _Assignment, proposal: Proposal) -> float:
        if assignment.awaited == assignment.key_after(proposal):
            return max(assignment.expected_at - self._clock(), 0.0)
        # The server must first process the stem's tokens that other drafters gave.
        server, stem = assignment.server, proposal.tokens[: proposal.stem_length]
        return server.response_seconds(sum(each.model != server.model for each in stem))

    def _ask(self, wanted: Mapping[Proposal, int], now: float) -> None:
        """Asks for the tokens that the servers are not already working on."""
        updates = defaultdict[Server, list[wire.Update]](list)
        for proposal, count in wanted.items():
            assignment = self._assignments[proposal.slot]
            if assignment.awaited != (key := assignment.key_after(proposal)):
                assignment.expected_at = now + self._wait_seconds(assignment, proposal)
                assignment.awaited, assignment.asked_until = key, key.length + count
                progress = _progress(proposal.slot, assignment, proposal, proposal.stem_length)
                updates[assignment.server].append(replace(progress, wanted=count))
        for server, its_updates in updates.items():
            self._send(server, its_updates)

    def _advance(self, slot: Slot, assignment: _Assignment) -> None:
        """Scores the server by the tokens that the slot has gained, and drops its outdated ones."""
        gained, server = slot.tokens[assignment.context.length :], assignment.server
        if not gained:
            return
        assignment.last_length = assignment.context.length
        if self._clock() > assignment.prefilled_by:
            server.deliveries.add(assignment.context in assignment.tokens, OVERALL_DECAY)
        for token in gained:
            # A server does not know the grammar, so it is not scored under one.
            if (found := assignment.tokens.get(assignment.context)) and not slot.job.grammar:
                server.hits.add(found[0] == token, OVERALL_DECAY)
            assignment.context = assignment.context.then([token])
        length = assignment.context.length
        assignment.tokens = {key: t for key, t in assignment.tokens.items() if key.length >= length}

    def _assign(self, slot: Slot) -> wire.Open | None:
        """Gives the best server to a request that has none, or a failing one while there is a
        better one. Returns the update threadys the request over."""
        present, length, now = self._assignments.get(slot), len(slot.tokens), self._clock()
        if present and not present.server.is_failing:
            return None
        retries = self._retries[slot]
        servers = [
            server
            for server in self._servers.values()
            if server.has_room(length)
            and now >= retries.get(server, (0.0, 0.0))[0]
            and not (present and server.is_failing)
        ]
        if not servers:
            return None
        self._unassign(slot)
        # A lack of cells only ranks a server last, since it may have the context's prefix cached.
        server = min(
            servers, key=lambda p: (p.lacks_cells(length), p.is_late, p.seconds_per_hit, p.requests)
        )
        server.requests += 1
        handle, key = next(self._handles) % 2**31, _ContextKey(length, wire.digest_of(slot.tokens))
        prefilled_by = now + 2 * server.response_seconds(length)
        assignment = _Assignment(server, handle, key, length, prefilled_by, last_length=length)
        self._assignments[slot], self._slots[handle] = assignment, slot
        job, sampling, size = slot.job, slot.sampler.sampling, self._vocabulary_size
        return wire.Open(
            handle, list(slot.tokens), len(job.prompt), sampling, size, job.cache_scope
        )

    def _unassign(self, slot: Slot) -> None:
        if assignment := self._assignments.pop(slot, None):
            del self._slots[assignment.handle]
            assignment.server.requests -= 1
            self._send(assignment.server, [wire.Close(assignment.handle)])

    def _remove_server(self, name: str, reason: str) -> None:
        server = self._servers.pop(name)
        log.info("the drafter %r %s", name, reason)
        for slot in [slot for slot, each in self._assignments.items() if each.server is server]:
            self._unassign(slot)

    def _send(self, server: Server, updates: list[wire.Update], due_ms: int = 0) -> None:
        message = wire.WorkerMessage(self._channel.worker, self._clock(), updates, due_ms)
        self._channel.send(server.report.name, message)

    def _receive(self, seconds: float) -> None:
        for time, message in self._channel.receive(seconds):
            if isinstance(message, wire.DrafterReport):
                self._on_report(message, time)
            elif server := self._servers.get(message.drafter):
                self._on_message(server, message, time)

    def _on_report(self, report: wire.DrafterReport, time: float) -> None:
        server = self._servers.get(report.name)
        if self._channel.card_id not in report.serves:
            if server:
                self._remove_server(report.name, "has left")
        elif server:
            server.on_report(report, time)
        elif self._clock() - time < wire.LEASE_SECONDS:
            log.info("the drafter %r will draft with %r", report.name, report.model)
            self._servers[report.name] = Server(report, time)

    def _on_message(self, server: Server, message: wire.DrafterMessage, time: float) -> None:
        server.on_message(time - message.stamp, time)
        self._metrics.remote_delay.observe(server.round_trip.value)
        for run in message.runs:
            slot = self._slots.get(run.handle)
            if slot and (assignment := self._assignments[slot]).server is server:
                self._store(assignment, run)
        for handle in message.dropped:
            if (slot := self._slots.get(handle)) and self._assignments[slot].server is server:
                self._unassign(slot)
                retries = self._retries[slot]
                delay = 2 * retries[server][1] if server in retries else _FIRST_RETRY_SECONDS
                retries[server] = time + delay, min(delay, _LONGEST_RETRY_SECONDS / 2)

    def _store(self, assignment: _Assignment, run: wire.Run) -> None:
        ids = run.tokens
        if len(ids) != len(run.confidences) or max(ids, default=0) >= self._vocabulary_size:
            self._metrics.remote_garbled.inc()
            return
        key, tokens = _ContextKey(run.length, run.digest % 2**32), assignment.tokens
        for found in zip(ids[:_MAX_TOKENS], wire.unpack_chances(run.confidences), strict=False):
            if len(tokens) >= _MAX_TOKENS:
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
