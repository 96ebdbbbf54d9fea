"""This gateway's own Prometheus metrics: what its clients saw."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.open_requests = Gauge(
            "paceline_open_requests",
            "Requests that are queued or running",
            ["model"],
            registry=self.registry,
        )
        self.refusals = Counter(
            "paceline_error_responses",
            "Responses with an error status",
            ["status"],
            registry=self.registry,
        )
        self._requests = Counter(
            "paceline_requests",
            "Queued requests that have ended: stop, length, abort, disconnect or error",
            ["model", "outcome"],
            registry=self.registry,
        )
        self.first_token = self._seconds("time_to_first_token", "From arrival to the first token")
        self.inter_token = self._seconds("inter_token_latency", "Between two steps of a reply")
        self._duration = self._seconds("e2e_request_latency", "From arrival to the end")

    def _seconds(self, name: str, description: str) -> Histogram:
        name = f"paceline_{name}_seconds"
        return Histogram(name, description, ["model"], buckets=_SECONDS, registry=self.registry)

    def count_request(self, model: str, outcome: str, seconds: float) -> None:
        self._requests.labels(model, outcome).inc()
        self._duration.labels(model).observe(seconds)
