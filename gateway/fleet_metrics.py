"""The queues' and all workers' metrics as one Prometheus page, the same from every gateway."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from common.broker.gateway_side import Fleet


class FleetCollector(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        yield from self._by_model()
        yield from self._by_worker()
        yield from self._published()

    def _by_model(self) -> Iterator[Metric]:
        workers = Counter(worker.model for worker in self._fleet.workers)
        for name, description, counts in (
            ("workers", "Live workers", workers),
            ("num_requests_waiting", "Jobs in the queue", self._fleet.waiting),
        ):
            gauge = GaugeMetricFamily(f"paceline_{name}", description, labels=["model"])
            for model in sorted({*workers, *self._fleet.waiting}):
                gauge.add_metric([model], counts[model])
            yield gauge

    def _by_worker(self) -> Iterator[Metric]:
        slots, running, cells = (
            GaugeMetricFamily(f"paceline_{name}", description, labels=["model", "worker"])
            for name, description in (
                ("slots", "Slots, busy or free"),
                ("num_requests_running", "Busy slots"),
                ("kv_cells_used", "Cells of the target's KV pool that requests hold"),
            )
        )
        for worker in self._fleet.workers:
            labels = [worker.model, worker.name]
            slots.add_metric(labels, len(worker.slots))
            running.add_metric(labels, sum(slot.is_processing for slot in worker.slots))
            cells.add_metric(labels, sum(slot.kv_cells for slot in worker.slots))
        yield from (slots, running, cells)

    def _published(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for worker in self._fleet.workers:
            origin = {"model": worker.model, "worker": worker.name}
            for family in text_string_to_metric_families(self._fleet.metrics[worker.name]):
                if family.name not in merged:
                    merged[family.name] = Metric(family.name, family.documentation, family.type)
                for sample in family.samples:
                    merged[family.name].add_sample(
                        sample.name, sample.labels | origin, sample.value
                    )
        return iter(merged.values())
