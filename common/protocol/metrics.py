"""What the gateway's and the worker's Prometheus metrics have in common."""

from collections.abc import Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

PREFIX = "paceline_"

# One scale for every duration, from a step on a GPU to a long prompt on a CPU.
_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    """A registry of metrics. Subclasses create each labelled series at zero before it is needed,
    because `rate` misses the increase with which a series first appears."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()

    def text(self) -> str:
        return prometheus_client.generate_latest(self._registry).decode()

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, description, labels, registry=self._registry)

    def _gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(PREFIX + name, description, labels, registry=self._registry)

    def _histogram(
        self, name: str, description: str, *labels: str, buckets: Sequence[float] = _SECONDS
    ) -> Histogram:
        return Histogram(
            PREFIX + name, description, labels, buckets=buckets, registry=self._registry
        )
