"""Drafters on other machines, as a worker sees them.

Each request is assigned to one, which is told how its text grows and what the target is verifying.
Guesses come back whenever they are ready, each under the name of the text that it would follow. So
one is used only when a proposal reaches that very text, and nothing here can go out of step.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from common.protocol.drafts import (
    LEASE_SECONDS,
    LONGEST_DRAFT,
    Close,
    DrafterMessage,
    DrafterReport,
    Open,
    Progress,
    Run,
    Update,
    WorkerMessage,
    digest_of,
    pack_chances,
    unpack_chances,
)
from worker.costs.curve import Clock
from worker.metrics import WorkerMetrics
from worker.slots.slot import Slot
from worker.speculation.drafters.peer import Peer
from worker.speculation.proposal import DraftToken, Forecast, Proposal

_MOST_GUESSES = 1024  # kept for one request
# A pass may end early, so guesses are asked for by this share of its expected time.
_PUNCTUALITY = 0.85
# A request that a drafter has dropped is offered to it again after this long, doubled each time.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 8.0
# No wait is longer than twice what was expected, and this.
_SLACK_SECONDS = 0.005

log = logging.getLogger(__name__)


class Arrival(NamedTuple):
    time: float
    message: DrafterMessage | DrafterReport


class DraftChannel(Protocol):
    worker: str

    def send(self, drafter: str, letter: WorkerMessage) -> None: ...

    def receive(self, seconds: float) -> list[Arrival]:
        """All that has come. If no answer has, waits so long for one."""


class _Text(NamedTuple):
    """The name of a text."""

    length: int
    digest: int

    def then(self, tokens: Sequence[int]) -> "_Text":
        return _Text(self.length + len(tokens), digest_of(tokens, self.digest))


@dataclass(eq=False)
class _Assignment:
    peer: Peer
    handle: int
    text: _Text  # the slot's, as of this step
    told: int  # how many of its tokens the drafter has been sent
    read_by: float  # the time by which it should have read the prompt
    guesses: dict[_Text, tuple[int, float]] = field(default_factory=dict)
    # Whether guesses came during the last step, which shows that the drafter keeps up.
    reach: int = 0
    last_length: int = 0
    # While the worker waits: the text whose guess the drafter will send next, and when.
    awaited: _Text | None = None
    asked_until: int = 0  # the length at which it will stop
    expected_at: float = 0.0


class RemoteDrafters:
    def __init__(
        self,
        post: DraftChannel,
        card_id: str,
        vocabulary_size: int,
        clock: Clock,
        metrics: WorkerMetrics,
    ) -> None:
        self._post = post
        self._card_id = card_id
        self._vocabulary_size = vocabulary_size
        self._clock = clock
        self._metrics = metrics
        self._peers: dict[str, Peer] = {}
        self._assignments: dict[Slot, _Assignment] = {}
        self._slots: dict[int, Slot] = {}  # by handle
        self._handles = itertools.count()
        # When a drafter that dropped a request may be offered it again, and after how long.
        self._retries = defaultdict[Slot, dict[Peer, tuple[float, float]]](dict)

    def catch_up(self) -> None:
        """At the start of a step."""
        self._receive(0.0)
        now = self._clock()
        for name, peer in list(self._peers.items()):
            peer.note_step()
            if now - peer.heard_at > LEASE_SECONDS:
                self._part_with(name, "has gone silent")
        for slot, assignment in self._assignments.items():
            self._advance(slot, assignment)

    def chance(self, slot: Slot) -> float:
        """That its drafter's next guess is right. It is 0 if there is none worth hearing."""
        assignment = self._heeded(slot)
        return assignment.peer.hit_rate if assignment else 0.0

    def guesses(self, slot: Slot, proposed: Sequence[int]) -> Iterator[DraftToken]:
        """Those that have come, from after `proposed` along the drafter's own line."""
        if assignment := self._heeded(slot):
            text = assignment.text.then(proposed)
            while guess := assignment.guesses.get(text):
                trust = assignment.peer.trust(guess[1])
                yield DraftToken(guess[0], trust, "remote_drafter", is_remote=True)
                text = text.then(guess[:1])

    def has_guess(self, proposal: Proposal) -> bool:
        assignment = self._heeded(proposal.slot)
        return assignment is not None and _head(assignment, proposal) in assignment.guesses

    def forecast(self, proposal: Proposal) -> Forecast | None:
        """Of the guesses after the proposal's head, unless they are not to be waited for."""
        assignment = self._heeded(proposal.slot)
        if not assignment or assignment.peer.is_late or assignment.reach < assignment.last_length:
            return None
        if proposal.head > LONGEST_DRAFT:
            return None
        peer = assignment.peer
        return Forecast(
            peer.hit_rate, self._seconds_to_guess(assignment, proposal), peer.step_seconds
        )

    def wait(self, wanted: Mapping[Proposal, int], patience: float) -> list[Proposal]:
        """Asks for so many more guesses for each proposal. Returns those that have their next one,
        as soon as any has, or none if that takes too long."""
        start = self._clock()
        awaited = {proposal: self._assignments[proposal.slot] for proposal in wanted}
        updates = defaultdict[Peer, list[Update]](list)
        for proposal, assignment in awaited.items():
            if assignment.awaited != (head := _head(assignment, proposal)):
                assignment.expected_at = start + self._seconds_to_guess(assignment, proposal)
                assignment.awaited, assignment.asked_until = head, head.length + wanted[proposal]
                progress = _progress(proposal.slot, assignment, proposal, proposal.head)
                updates[assignment.peer].append(replace(progress, wanted=wanted[proposal]))
        for peer, its_notes in updates.items():
            self._send(peer, its_notes)

        soonest = min(awaited.values(), key=lambda assignment: assignment.expected_at)
        expected = max(soonest.expected_at - start, soonest.peer.step_seconds)
        deadline = start + min(patience, 2 * expected + _SLACK_SECONDS)
        served: list[Proposal] = []
        while not served and (left := deadline - self._clock()) > 0:
            self._receive(left)
            served = list(filter(self.has_guess, awaited))
        now = self._clock()
        self._metrics.remote_wait.inc(now - start)
        if not served:
            soonest.peer.is_late = True
            soonest.peer.note_wait(2 * (now - start))
            return served
        awaited[served[0]].peer.note_wait(now - awaited[served[0]].expected_at)
        for proposal in served:
            assignment = awaited[proposal]
            line = [guess.token for guess in self.guesses(proposal.slot, proposal.head_tokens)]
            end = _head(assignment, proposal).then(line)
            assignment.awaited = end if end.length < assignment.asked_until else None
            assignment.expected_at = now + assignment.peer.step_seconds
        return served

    def announce(
        self, slots: Iterable[Slot], lines: Mapping[Slot, tuple[Proposal, int]], seconds: float
    ) -> None:
        """Just before a pass of so many seconds, which verifies so many guesses of each proposal.
        A request gets its drafter here, which then reads the prompt while the target does."""
        if not self._peers:
            return
        updates = defaultdict[Peer, list[Update]](list)
        for slot in slots:
            if opening := self._assign(slot):
                updates[self._assignments[slot].peer].append(opening)
            if assignment := self._assignments.get(slot):
                assignment.awaited = None
                proposal, count = lines.get(slot, (None, 0))
                updates[assignment.peer].append(_progress(slot, assignment, proposal, count))
        for peer, its_notes in updates.items():
            due = max(_PUNCTUALITY * seconds - peer.round_trip, 0.0)
            self._send(peer, its_notes, round(1000 * due))

    def release(self, slot: Slot) -> None:
        self._retries.pop(slot, None)
        self._take_back(slot)

    def _heeded(self, slot: Slot) -> _Assignment | None:
        assignment = self._assignments.get(slot)
        return None if assignment is None or assignment.peer.is_useless else assignment

    def _seconds_to_guess(self, assignment: _Assignment, proposal: Proposal) -> float:
        if assignment.awaited == _head(assignment, proposal):
            return max(assignment.expected_at - self._clock(), 0.0)
        copies = sum(not guess.is_remote for guess in proposal.guesses[: proposal.head])
        return assignment.peer.seconds_to_guess(copies)

    def _advance(self, slot: Slot, assignment: _Assignment) -> None:
        """Every guess that the text has passed is judged, whether or not it was used."""
        gained = slot.tokens[assignment.text.length :]
        if not gained:
            return
        assignment.last_length = assignment.text.length
        if self._clock() > assignment.read_by:
            assignment.peer.note_presence(assignment.text in assignment.guesses)
        for token in gained:
            # A drafter knows of no grammar, and is not to blame for what that rules out.
            if (guess := assignment.guesses.get(assignment.text)) and not slot.job.grammar:
                assignment.peer.judge(guess[1], guess[0] == token)
            assignment.text = assignment.text.then([token])
        assignment.guesses = {
            text: guess
            for text, guess in assignment.guesses.items()
            if text.length >= assignment.text.length
        }

    def _assign(self, slot: Slot) -> Open | None:
        present, length, now = self._assignments.get(slot), len(slot.tokens), self._clock()
        if present and not present.peer.is_failing:
            return None
        retries = self._retries[slot]
        peers = [
            peer
            for peer in self._peers.values()
            if peer.has_room(length)
            and now >= retries.get(peer, (0.0, 0.0))[0]
            and not (present and peer.is_failing)  # one that fails keeps it until there is a better
        ]
        if not peers:
            return None
        self._take_back(slot)
        # Cells only rank them, since a drafter may have the text's beginning already.
        peer = min(peers, key=lambda p: (p.lacks_cells(length), p.is_late, p.burden, p.requests))
        peer.requests += 1
        handle, text = next(self._handles) % 2**31, _Text(length, digest_of(slot.tokens))
        read_by = now + 2 * peer.seconds_to_guess(length)
        self._assignments[slot] = _Assignment(
            peer, handle, text, length, read_by, last_length=length
        )
        self._slots[handle] = slot
        job = slot.job
        sampling, size = slot.sampler.sampling, self._vocabulary_size
        return Open(handle, list(slot.tokens), len(job.prompt), sampling, size, job.cache_scope)

    def _take_back(self, slot: Slot) -> None:
        if assignment := self._assignments.pop(slot, None):
            del self._slots[assignment.handle]
            assignment.peer.requests -= 1
            self._send(assignment.peer, [Close(assignment.handle)])

    def _part_with(self, name: str, reason: str) -> None:
        peer = self._peers.pop(name)
        log.info("the drafter %r %s", name, reason)
        for slot in [slot for slot, each in self._assignments.items() if each.peer is peer]:
            self._take_back(slot)

    def _send(self, peer: Peer, updates: list[Update], due_ms: int = 0) -> None:
        self._post.send(
            peer.report.name, WorkerMessage(self._post.worker, self._clock(), updates, due_ms)
        )

    def _receive(self, seconds: float) -> None:
        for time, message in self._post.receive(seconds):
            if isinstance(message, DrafterReport):
                self._hear_report(message, time)
            elif peer := self._peers.get(message.drafter):
                self._hear_answer(peer, message, time)

    def _hear_report(self, report: DrafterReport, time: float) -> None:
        peer = self._peers.get(report.name)
        if self._card_id not in report.serves:
            if peer:
                self._part_with(report.name, "has left")
        elif peer:
            peer.hear_report(report, time)
        elif self._clock() - time < LEASE_SECONDS:
            log.info("the drafter %r will draft with %r", report.name, report.model)
            self._peers[report.name] = Peer(report, time)

    def _hear_answer(self, peer: Peer, answer: DrafterMessage, time: float) -> None:
        peer.hear_answer(time - answer.stamp, time)
        self._metrics.remote_delay.observe(peer.round_trip)
        for run in answer.runs:
            slot = self._slots.get(run.handle)
            if slot and (assignment := self._assignments[slot]).peer is peer:
                self._keep(assignment, run)
        for handle in answer.dropped:
            if (slot := self._slots.get(handle)) and self._assignments[slot].peer is peer:
                self._take_back(slot)
                retries = self._retries[slot]
                delay = 2 * retries[peer][1] if peer in retries else _FIRST_RETRY_SECONDS
                retries[peer] = time + delay, min(delay, _LONGEST_RETRY_SECONDS / 2)

    def _keep(self, assignment: _Assignment, run: Run) -> None:
        tokens = run.tokens
        if len(tokens) != len(run.confidences) or max(tokens, default=0) >= self._vocabulary_size:
            self._metrics.remote_garbled.inc()
            return
        text, guesses = _Text(run.length, run.digest % 2**32), assignment.guesses
        for guess in zip(tokens[:_MOST_GUESSES], unpack_chances(run.confidences), strict=False):
            if len(guesses) >= _MOST_GUESSES:
                del guesses[next(iter(guesses))]
            guesses[text] = guess
            assignment.reach = max(assignment.reach, text.length)
            text = text.then(guess[:1])


def _head(assignment: _Assignment, proposal: Proposal) -> _Text:
    return assignment.text.then(proposal.head_tokens)


def _progress(
    slot: Slot, assignment: _Assignment, proposal: Proposal | None, count: int
) -> Progress:
    start, assignment.told = assignment.told, len(slot.tokens)
    line = [guess.token for guess in proposal.guesses[:count]] if proposal else []
    survival = [1.0, *proposal.survival[:count]] if proposal else []
    chances = [after / before if before else 0.0 for before, after in itertools.pairwise(survival)]
    return Progress(assignment.handle, start, slot.tokens[start:], line, pack_chances(chances))
