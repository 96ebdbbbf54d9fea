"""Counts what a config takes of each device's memory, for all the workers on a machine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from worker.backend.llama.devices import HOST
from worker.backend.llama.footprint import COMPUTE, KV, MAPPED, REPACKED, Beside, Bytes, Layers
from worker.backend.llama.heads.footprint import DryHead
from worker.config import DEFAULT_MARGIN, ModelConfig, ProjectorConfig, WorkerConfig

_PYTHON_BYTES = 384 * 2**20  # of the host's memory, for each worker
_INTERPOLATIONS = 5  # before a search falls back on bisection

Slack = dict[str, int]  # bytes to spare by device, negative where they lack


class Sizer(Protocol):
    def measure(self, config: ModelConfig, beside: Beside | None = None) -> dict[str, Bytes]:
        """What the model, or else `beside`, would allocate by device. A new one costs a dry run."""

    def projector(self, config: ProjectorConfig, target: ModelConfig) -> dict[str, Bytes]: ...

    def trained_length(self, config: ModelConfig) -> int: ...

    def is_recurrent(self, config: ModelConfig) -> bool: ...

    def layers(self, config: ModelConfig) -> Layers: ...


@dataclass(frozen=True)
class Machine:
    free: Mapping[str, int]  # bytes, for the host and each GPU that reports them
    gpus: tuple[str, ...] = ()  # the target's, in the order of its layers
    workers: int = 1
    by_gpu: Mapping[str, int] = field(default_factory=dict)  # workers on a GPU, if not all use it
    margins: Mapping[str, int] = field(default_factory=dict)  # --fit-target, in bytes
    unified: frozenset[str] = frozenset()  # GPUs whose memory is the host's
    remote: frozenset[str] = frozenset()  # RPC devices

    def workers_on(self, device: str) -> int:
        return self.by_gpu.get(device, self.workers)

    def margin(self, device: str) -> int:
        return self.margins.get(device, DEFAULT_MARGIN)

    def reserve(self, device: str) -> int:
        """What a worker takes beside llama.cpp's buffers: for Python, or for a driver's context
        and scratch space."""
        return _PYTHON_BYTES if device == HOST else self.margin(device)

    def room(self, gpu: str) -> int:
        """The bytes of a GPU that one worker's models may take."""
        return self.free[gpu] // self.workers_on(gpu) - self.reserve(gpu)

    @property
    def capacity(self) -> dict[str, int]:
        """The free bytes by device. The host and a unified GPU report the same memory, each within
        its own limit, so together they have the larger figure and never the sum."""
        shared = [self.free[name] for name in (HOST, *self.unified) if name in self.free]
        return {**self.free, HOST: max(shared)} if shared else dict(self.free)


@dataclass(frozen=True)
class Budget:
    sizer: Sizer
    machine: Machine

    def models(self, config: WorkerConfig) -> dict[str, ModelConfig]:
        """The models by role, with their numbers of cells filled in."""
        cells = config.target.cells or self.sizer.trained_length(config.target)
        models = {"target": replace(config.target, cells=cells)}
        if config.draft:
            models["draft"] = replace(config.draft, cells=config.draft.cells or cells)
        if config.head:
            models["head"] = replace(config.head.model, cells=cells)
        return models

    def sizes(self, config: WorkerConfig) -> dict[str, dict[str, Bytes]]:
        """One worker's bytes, by role and device. The target's weights include its own head's."""
        models = self.models(config)
        sizes = {role: self.sizer.measure(each) for role, each in models.items() if role != "head"}
        if config.head and config.drafting:
            head = DryHead(config.head, config.drafting.max_length)
            sizes["head"] = self.sizer.measure(models["target"], head)
        if config.projector:
            sizes["projector"] = self.sizer.projector(config.projector, config.target)
        return sizes

    def totals(self, config: WorkerConfig) -> dict[str, Bytes]:
        """All workers' bytes by device, with reserves. The host's include unified GPUs'."""
        models, totals = self.sizes(config).values(), {}
        for device in {HOST, *(name for sizes in models for name in sizes if sizes[name].any())}:
            parts = np.sum([sizes[device] for sizes in models if device in sizes], axis=0)
            parts[COMPUTE] += self.machine.reserve(device)
            totals[device] = self.machine.workers_on(device) * parts
            totals[device][MAPPED] = parts[MAPPED]  # workers map the same file
        for gpu in self.machine.unified & totals.keys():
            totals[HOST] = totals[HOST] + totals[gpu]
        return totals

    def needed(self, config: WorkerConfig) -> dict[str, int]:
        return {device: int(parts.sum()) for device, parts in self.totals(config).items()}

    def slack(self, config: WorkerConfig) -> Slack:
        """A device that does not report its memory is left out, and so assumed to fit."""
        free, needed = self.machine.capacity, self.needed(config)
        return {device: free[device] - size for device, size in needed.items() if device in free}

    def can_repack(self, config: WorkerConfig) -> bool:
        """Whether the host has room for repacked weights. Unlike mapped ones, they are private to
        each worker, and cannot be paged out."""
        host = self.totals(config)[HOST]
        return not host[REPACKED] or self.slack(config).get(HOST, 0) + int(host[MAPPED]) >= 0

    def kv_bytes(self, config: WorkerConfig) -> dict[str, int]:
        return {device: int(parts[KV]) for device, parts in self.totals(config).items()}


def is_enough(slack: Slack) -> bool:
    return all(size >= 0 for size in slack.values())


def largest(values: Sequence[int], slack_at: Callable[[int], Slack]) -> int | None:
    """Returns the largest of some rising values that leaves every device enough, if any does.
    Memory grows about linearly, so interpolation finds it in about four calls."""
    if not values:
        return None
    low, high = 0, len(values) - 1
    if is_enough(above := slack_at(values[high])):
        return values[high]
    if not is_enough(below := slack_at(values[low])):
        return None
    tries = 0
    while high - low > 1:
        spare = {device: below.get(device, 0) for device in above if above[device] < 0}
        share = min(size / (size - above[device]) for device, size in spare.items())
        step = int((high - low) * (share if tries < _INTERPOLATIONS else 0.5))
        index, tries = min(low + max(step, 1), high - 1), tries + 1
        if is_enough(slack := slack_at(values[index])):
            low, below = index, slack
        else:
            high, above = index, slack
    return values[low]
