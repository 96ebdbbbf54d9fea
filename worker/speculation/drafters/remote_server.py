"""What a worker has learnt of one draft server: how quick it is, how busy, and how often right.

The server reports its speed and load. The worker checks the speed against its own waits, and
measures the rest.
"""

from common.protocol.drafts import DrafterReport
from worker.costs.average import MovingAverage
from worker.speculation.planning.acceptance_rates import PRIOR_RATE, Tally

_SAMPLE_WEIGHT = 0.2
# A sample of the round trip counts as at most twice the average plus this, so a stall does little.
_JITTER_SECONDS = 0.005
_LONGEST_ROUND_TRIP = 10.0  # a longer one comes from a garbled time stamp
# The time that late tokens have added to a server's step shrinks by this factor in each step, so
# that a server which was once slow is tried again.
_OVERRUN_DECAY = 0.995
_TOKENS_PER_REQUEST = 4  # in a server's batch, which extends several branches of each request
_USELESS_RATE = 0.15
# With each report of a server that has no request of ours, its record shrinks by this factor.
_IDLE_DECAY = 0.95


class Server:
    def __init__(self, report: DrafterReport, now: float) -> None:
        self.report = report
        self.model = f"remote {report.model}"  # servers of one model share its acceptance rates
        self.heard_at = now
        self.round_trip = MovingAverage(_SAMPLE_WEIGHT, report.redis_seconds)
        self.requests = 0  # of this worker
        self.is_late = False  # a wait for it timed out, and it has sent nothing since
        self.hits = Tally()  # whether its tokens were right, verified or not
        self.deliveries = Tally()  # whether it had a token ready when a step began
        self._others_requests = report.requests
        self._overrun = MovingAverage(_SAMPLE_WEIGHT)  # of its steps, beyond what it reports

    @property
    def is_useless(self) -> bool:
        return self.hits.rate(PRIOR_RATE) < _USELESS_RATE

    @property
    def is_failing(self) -> bool:
        """Whether its tokens are nearly always wrong, or do not arrive."""
        return self.is_useless or self.deliveries.rate(1.0) < _USELESS_RATE

    @property
    def step_seconds(self) -> float:
        """The time from one of its tokens to the next."""
        return self.report.step_seconds + self._overrun.value

    @property
    def seconds_per_hit(self) -> float:
        """The time for a right token, if it were given one more request."""
        seconds = self.response_seconds(
            _TOKENS_PER_REQUEST * (self._others_requests + self.requests)
        )
        return seconds / (self.hits.rate(PRIOR_RATE) * self.deliveries.rate(1.0))

    def response_seconds(self, more_tokens: int) -> float:
        """Returns the time to get a token, from a pass that has so many more in its batch."""
        return self.round_trip.value + self.step_seconds + more_tokens * self.report.token_seconds

    def has_room(self, tokens: int) -> bool:
        report = self.report
        return self._others_requests + self.requests < report.slots and tokens < report.cells

    def lacks_cells(self, tokens: int) -> bool:
        return tokens > self.report.cells - self.report.used_cells

    def on_report(self, report: DrafterReport, now: float) -> None:
        self.report, self.heard_at = report, max(now, self.heard_at)
        self._others_requests = max(report.requests - self.requests, 0)
        if not self.requests:  # with no request, a bad record could never improve otherwise
            self.is_late = False
            self.round_trip.add(report.redis_seconds)
            for tally in (self.hits, self.deliveries):
                tally.scale(_IDLE_DECAY)

    def on_message(self, round_trip: float, now: float) -> None:
        self.heard_at, self.is_late = max(now, self.heard_at), False
        if 0 <= round_trip <= _LONGEST_ROUND_TRIP:
            self.round_trip.add(round_trip, max_rise=self.round_trip.value + _JITTER_SECONDS)

    def on_wait(self, lateness: float) -> None:
        """Takes how much later than expected a token came."""
        self._overrun.add(self._overrun.value + lateness)
        self._overrun.value = max(self._overrun.value, 0.0)

    def on_step(self) -> None:
        self._overrun.value *= _OVERRUN_DECAY
