"""What a worker has learnt of one remote drafter: how quick it is, how busy, and how often right.

Only its speed and load are taken on its word, and the speed is checked against the waits.
"""

from bisect import bisect
from collections import defaultdict

from common.protocol.drafts import DrafterReport
from worker.speculation.planning.acceptance_rates import (
    CONFIDENCE_EDGES,
    OVERALL_DECAY,
    PRIOR_RATE,
    Tally,
)

_TRACKING = 0.2
# A sample of the round trip counts up to twice the estimate and this, so that a stall does little.
_JITTER_SECONDS = 0.005
# What its lateness has added to its delay fades by this much a step, until it is tried again.
_OVERRUN_DECAY = 0.995
_ROWS_A_REQUEST = 4  # that drafting ahead takes, for each guess that is waited for
_USELESS_RATE = 0.15
_LONGEST_ROUND_TRIP = 10.0
# With each beat of a drafter that has no request of ours, this much of its record stays.
_IDLE_DECAY = 0.95


class Peer:
    def __init__(self, report: DrafterReport, now: float) -> None:
        self.report = report
        self.heard_at = now
        self.round_trip = report.redis_seconds
        self.requests = 0  # of this worker
        self.is_late = False  # a wait for it was given up, and it has not answered since
        self._others_requests = report.requests
        self._overrun = 0.0
        self._hits = Tally()
        self._presence = Tally()  # of a guess, at the start of a step's tokens
        self._hits_by_confidence = defaultdict[int, Tally](Tally)

    @property
    def hit_rate(self) -> float:
        return self._hits.rate(PRIOR_RATE)

    @property
    def is_useless(self) -> bool:
        return self.hit_rate < _USELESS_RATE

    @property
    def is_failing(self) -> bool:
        """Its guesses are wrong, or do not come."""
        return self.is_useless or self._presence.rate(1.0) < _USELESS_RATE

    @property
    def step_seconds(self) -> float:
        """From one guess to the next."""
        return self.report.step_seconds + self._overrun

    @property
    def burden(self) -> float:
        """The time for a right guess, were it given one more request."""
        rows = _ROWS_A_REQUEST * (self._others_requests + self.requests)
        return self.seconds_to_guess(rows) / (self.hit_rate * self._presence.rate(1.0))

    def seconds_to_guess(self, more_rows: int) -> float:
        return self.round_trip + self.step_seconds + more_rows * self.report.token_seconds

    def has_room(self, tokens: int) -> bool:
        report = self.report
        return self._others_requests + self.requests < report.slots and tokens < report.cells

    def lacks_cells(self, tokens: int) -> bool:
        return tokens > self.report.cells - self.report.used_cells

    def hear_report(self, report: DrafterReport, now: float) -> None:
        self.report, self.heard_at = report, max(now, self.heard_at)
        self._others_requests = max(report.requests - self.requests, 0)
        if not self.requests:  # then nothing else could ever clear its name
            self.is_late = False
            self.round_trip += (1 - _IDLE_DECAY) * (report.redis_seconds - self.round_trip)
            for tally in (self._hits, self._presence):
                tally.scale(_IDLE_DECAY)

    def hear_answer(self, round_trip: float, now: float) -> None:
        self.heard_at, self.is_late = max(now, self.heard_at), False
        if 0 <= round_trip <= _LONGEST_ROUND_TRIP:
            sample = min(round_trip, 2 * self.round_trip + _JITTER_SECONDS)
            self.round_trip += _TRACKING * (sample - self.round_trip)

    def note_wait(self, lateness: float) -> None:
        """Takes how much later than expected a guess came."""
        self._overrun = max(self._overrun + _TRACKING * lateness, 0.0)

    def note_step(self) -> None:
        self._overrun *= _OVERRUN_DECAY

    def note_presence(self, has_guess: bool) -> None:
        self._presence.add(has_guess, OVERALL_DECAY)

    def judge(self, confidence: float, is_hit: bool) -> None:
        self._hits.add(is_hit, OVERALL_DECAY)
        self._hits_by_confidence[bisect(CONFIDENCE_EDGES, confidence)].add(is_hit, OVERALL_DECAY)

    def trust(self, confidence: float) -> float:
        """Its confidence as it has turned out, so that empty claims cannot outvote a lookup."""
        return self._hits_by_confidence[bisect(CONFIDENCE_EDGES, confidence)].rate(confidence)
