"""The queues', workers' and drafters' metrics as one Prometheus page, alike at every gateway."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from common.broker.gateway_side import Fleet
from common.protocol.drafts import DrafterReport
from common.protocol.messages import SlotState
from common.protocol.metrics import PREFIX

_DRAFTER_METRICS: list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, str]] = [
    (GaugeMetricFamily, "requests", "Requests that a remote drafter holds", "requests"),
    (GaugeMetricFamily, "slots", "Requests that it can hold", "slots"),
    (GaugeMetricFamily, "kv_cells", "Cells of its KV pool", "cells"),
    (GaugeMetricFamily, "kv_used_cells", "Cells that its requests hold", "used_cells"),
    (GaugeMetricFamily, "step_seconds", "Its time for one draft token", "step_seconds"),
    (GaugeMetricFamily, "redis_seconds", "Its round trip to Redis", "redis_seconds"),
    (CounterMetricFamily, "guesses", "Tokens that it drafted, on all branches", "drafted"),
    (CounterMetricFamily, "busy_seconds", "Time that it spent computing", "busy_seconds"),
]
_LOAD_COUNTERS = {
    "loads": "Times that a model was loaded on demand",
    "load_seconds": "Time that those loads took",
    "failures": "Times that it could not be loaded",
}
_RESIDENT = ("loading", "loaded", "unloading", "reloading", "removed")


class FleetCollector(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        yield from self._by_model()
        yield from self._by_listed_model()
        yield from self._by_worker()
        yield from self._by_worker_health()
        yield from self._by_drafter()
        yield from self._published()
        tokens = CounterMetricFamily(
            f"{PREFIX}key_tokens", "Tokens of each key's ended requests", labels=["key", "kind"]
        )
        for labels, count in sorted(self._fleet.key_tokens.items()):
            tokens.add_metric(labels, count)
        yield tokens

    def _by_model(self) -> Iterator[Metric]:
        workers = Counter(worker.model for worker in self._fleet.workers)
        sick = Counter(model for model, _ in {(f.model, f.name) for f in self._fleet.faults})
        hashes = {(w.model, w.weights.exact_hash) for w in self._fleet.workers if w.weights}
        listed = {model.name for listing in self._fleet.listings for model in listing.models}
        drafters = Counter(m for each in self._fleet.drafters for m in self._served_by(each))
        for name, description, counts in (
            ("workers", "Live workers", workers),
            ("sick_workers", "Workers that lately refused to start, or took themselves out", sick),
            (
                "distinct_weights",
                "Different weights among live workers",
                Counter(m for m, _ in hashes),
            ),
            ("drafters", "Remote drafters that can draft for the model", drafters),
            ("num_requests_waiting", "Jobs that wait for a slot or a load", self._fleet.waiting),
            ("queue_oldest_age_seconds", "The oldest job's wait so far", self._fleet.longest_wait),
        ):
            gauge = _gauge(name, description)
            for model in sorted({*workers, *sick, *self._fleet.waiting, *listed}):
                gauge.add_metric([model], counts.get(model, 0))
            yield gauge

    def _by_listed_model(self) -> Iterator[Metric]:
        states = _gauge("model_state", "1, with its state", "up", "state", "abilities", "error")
        memory = _gauge(
            "model_memory_bytes", "What it takes by its plan, if loaded", "up", "device"
        )
        capacity = GaugeMetricFamily(
            f"{PREFIX}models_memory_bytes", "What an up's models may take", labels=["up", "device"]
        )
        counters = {
            name: CounterMetricFamily(f"{PREFIX}model_{name}", text, labels=["model", "up"])
            for name, text in _LOAD_COUNTERS.items()
        }
        for listing in self._fleet.listings:
            for device, size in listing.capacity.items():
                capacity.add_metric([listing.name, device], size)
            for model in listing.models:
                labels, abilities = [model.name, listing.name], " ".join(model.abilities)
                states.add_metric([*labels, model.shown_state, abilities, model.error or ""], 1)
                for device, size in model.memory.items():
                    memory.add_metric([*labels, device], size * (model.state in _RESIDENT))
                for name, counter in counters.items():
                    counter.add_metric(labels, getattr(model, name))
        yield from (states, memory, capacity, *counters.values())

    def _by_worker(self) -> Iterator[Metric]:
        running = _gauge("num_requests_running", "Busy slots", "worker")
        slots = _gauge("slots", "Slots, by what they do", "worker", "state")
        cells = _gauge("kv_cells", "Cells of the target's KV pool", "worker", "state")
        cached = _gauge("kv_cached_cells", "Free cells that hold cached prompts", "worker")
        for worker in self._fleet.workers:
            labels = [worker.model, worker.name]
            states = Counter(slot.state for slot in worker.slots)
            running.add_metric(labels, states.total() - states["idle"])
            for state in get_args(SlotState):
                slots.add_metric([*labels, state], states[state])
            used = worker.slots[0].pool_used_cells
            if used is None:  # a worker of release 0.1, whose slots share no cells
                used = sum(slot.kv_cells for slot in worker.slots)
            cached.add_metric(labels, worker.slots[0].pool_cached_cells)
            cells.add_metric([*labels, "used"], used)
            cells.add_metric([*labels, "free"], worker.slots[0].n_ctx - used)
        yield from (running, slots, cells, cached)

    def _by_worker_health(self) -> Iterator[Metric]:
        weights = _gauge("worker_weights", "1, with a worker's weights", "worker", "files", "hash")
        faults = _gauge("worker_fault", "1 if a worker is sick, and why", "worker", "cause")
        for worker in self._fleet.workers:
            faults.add_metric([worker.model, worker.name, ""], 0)
            if its := worker.weights:
                weights.add_metric([worker.model, worker.name, its.label, its.exact_hash], 1)
        for labels in sorted({(each.model, each.name, each.cause) for each in self._fleet.faults}):
            faults.add_metric(labels, 1)
        yield from (weights, faults)

    def _served_by(self, drafter: DrafterReport) -> set[str]:
        return {worker.model for worker in self._fleet.workers if worker.card_id in drafter.serves}

    def _by_drafter(self) -> Iterator[Metric]:
        drafters = self._fleet.drafters
        for kind, name, description, field in _DRAFTER_METRICS:
            family = kind(f"{PREFIX}drafter_{name}", description, labels=["name", "draft_model"])
            for drafter in drafters:
                family.add_metric([drafter.name, drafter.model], getattr(drafter, field))
            yield family
        serves = _gauge("drafter_serves", "1 if it can draft for the model", "name", "reason")
        for drafter in drafters:
            reasons = drafter.unused | dict.fromkeys(self._served_by(drafter), "")
            for model, reason in reasons.items():
                serves.add_metric([model, drafter.name, reason], not reason)
        yield serves

    def _published(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for worker in self._fleet.workers:
            origin = {"model": worker.model, "worker": worker.name}
            for family in text_string_to_metric_families(self._fleet.metrics[worker.name]):
                if family.name not in merged:
                    merged[family.name] = Metric(family.name, family.documentation, family.type)
                for sample in family.samples:
                    labels = sample.labels | origin
                    merged[family.name].add_sample(sample.name, labels, sample.value)
        return iter(merged.values())


def _gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(PREFIX + name, description, labels=["model", *labels])
