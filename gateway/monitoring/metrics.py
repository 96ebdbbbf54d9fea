"""This gateway's own Prometheus metrics: what its clients saw."""

from collections.abc import Iterable
from typing import get_args

from common.broker.refusals import REFUSALS, Refusal
from common.protocol.messages import FinishReason
from common.protocol.metrics import Metrics

_OUTCOMES = (*get_args(FinishReason), "disconnect", "error")
_ERROR_STATUSES = (400, 401, 403, 404, 405, 409, 413, 429, 500, 503)


class GatewayMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        counter, histogram = self._counter, self._histogram
        self.open_requests = self._gauge(
            "open_requests", "Requests that are queued or running", "model"
        )
        self.refusals = counter(
            "error_responses", "Posted requests that were answered with an error status", "status"
        )
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token", "model"
        )
        self.inter_token = histogram(
            "inter_token_latency_seconds", "Between two steps of a reply", "model"
        )
        self.resumes = counter("resumes", "Streams that were resumed", "model")
        self._duration = histogram("e2e_request_latency_seconds", "From arrival to end", "model")
        self._requests = counter("requests", "Queued requests that have ended", "model", "outcome")
        self._redis_refusal = self._gauge(
            "redis_refusal", "1 while Redis refuses requests for this cause", "cause"
        )
        for status in _ERROR_STATUSES:
            self.refusals.labels(status)

    def expect(self, models: Iterable[str]) -> None:
        """Creates the models' series at zero, so that Prometheus sees their first increase."""
        for model in models:
            for metric in (self.open_requests, self.first_token, self.inter_token, self._duration):
                metric.labels(model)
            self.resumes.labels(model)
            for outcome in _OUTCOMES:
                self._requests.labels(model, outcome)

    def show_refusal(self, refusal: Refusal | None) -> None:
        for each in REFUSALS:
            self._redis_refusal.labels(each.cause).set(each == refusal)

    def count_request(self, model: str, outcome: str, seconds: float) -> None:
        self._requests.labels(model, outcome).inc()
        self._duration.labels(model).observe(seconds)
