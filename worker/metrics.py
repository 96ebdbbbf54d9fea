"""A worker's Prometheus metrics. It opens no port: their text goes out with its heartbeat."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

_STEP_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


class WorkerMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens read before a reply or resume")
        self._generated = self._counter("generation_tokens", "Tokens added to replies")
        self._pauses = self._counter("num_preemptions", "Requests paused for a full KV pool")
        self._proposed = self._counter(
            "spec_decode_num_draft_tokens", "Drafted tokens that the target verified", "drafter"
        )
        self._accepted = self._counter(
            "spec_decode_num_accepted_tokens", "Drafted tokens that the target accepted", "drafter"
        )
        self._step_seconds = Histogram(
            "paceline_step_seconds",
            "Time of a step, drafting included",
            buckets=_STEP_BUCKETS,
            registry=self._registry,
        )
        self._pass_rows = Histogram(
            "paceline_pass_rows",
            "Rows in a target pass",
            buckets=_ROW_BUCKETS,
            registry=self._registry,
        )

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"paceline_{name}", description, labels, registry=self._registry)

    def count_step(self, seconds: float, rows: int, prompt_rows: int) -> None:
        self._step_seconds.observe(seconds)
        self._pass_rows.observe(rows)
        self._prompt_tokens.inc(prompt_rows)

    def count_tokens(self, count: int) -> None:
        self._generated.inc(count)

    def count_draft(self, drafters: Sequence[str], accepted: int) -> None:
        """Takes the drafter of each verified token. The first `accepted` of them were kept."""
        for drafter in set(drafters):
            self._proposed.labels(drafter).inc(drafters.count(drafter))
            self._accepted.labels(drafter).inc(drafters[:accepted].count(drafter))

    def count_pause(self) -> None:
        self._pauses.inc()

    def text(self) -> str:
        return generate_latest(self._registry).decode()
