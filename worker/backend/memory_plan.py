"""The memory plan: what the models will take on each device, and how to make them fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from common.errors import SetupError
from worker.backend.llama.devices import HOST
from worker.backend.llama.footprint import CELL_STEP, MAPPED, REPACKED, Bytes, Footprints
from worker.config import ModelConfig, WorkerConfig

MIB = 2**20
_SMALL_MICRO_BATCH = 128
# Left free on each device: for a driver's context and scratch space, or for Python.
_RESERVE_BYTES = 384 * MIB


@dataclass(frozen=True)
class Plan:
    models: dict[str, ModelConfig]  # by role
    sizes: dict[str, dict[str, Bytes]]  # by role and device, for one worker
    workers: int
    needed: dict[str, int]  # by device, for all workers
    free: Mapping[str, int]
    largest_context: int  # 0 if none fits
    context_ceiling: int  # the trained length for each slot: no more is of use to requests
    remedies: list[str]  # flags that would make it fit, each enough by itself
    config: WorkerConfig  # to run with
    skips_repacking: bool  # because only mapped weights fit

    @property
    def overfull(self) -> list[str]:
        return _overfull(self.needed, self.free)

    @property
    def repacked_bytes(self) -> int:
        """The bytes of the target's weights that Paceline's kernels repack."""
        return int(self.sizes["target"][HOST][REPACKED])

    @property
    def unpageable_bytes(self) -> int:
        """The bytes that must stay in RAM. Mapped weights need not, as they can be paged out."""
        return self.workers * sum(_unmapped(sizes[HOST]) for sizes in self.sizes.values())


@dataclass(frozen=True)
class MemoryPlanner:
    footprints: Footprints
    free: Mapping[str, int]  # bytes, by device
    workers: int
    by_gpu: Mapping[str, int] = field(default_factory=dict)  # workers on a GPU, if not all use it

    def fitted(self, config: WorkerConfig) -> WorkerConfig:
        """Returns the config, with repacking turned off if the host has no room for it. Unlike
        mapped weights, repacked ones are private to each worker, and cannot be paged out."""
        on_host = np.sum([self.footprints.of(m)[HOST] for m in self._models(config).values()], 0)
        needed = self.workers * (_unmapped(on_host) + _RESERVE_BYTES)
        if on_host[REPACKED] and needed > self.free.get(HOST, needed):
            return _without_repacking(config)
        return config

    def plan(self, wanted: WorkerConfig) -> Plan:
        config = self.fitted(wanted)
        models = self._models(config)
        needed, target = self._needed(config), models["target"]
        ceiling = max(self.footprints.trained_length(target) * target.sequences, target.cells)
        largest = self._largest_fitting(
            range(CELL_STEP, ceiling + CELL_STEP, CELL_STEP),
            lambda cells: _with_target(config, cells=cells),
        )
        remedies = list(self._remedies(config, largest)) if _overfull(needed, self.free) else []
        return Plan(
            models,
            {role: self.footprints.of(model) for role, model in models.items()},
            self.workers,
            needed,
            self.free,
            largest,
            ceiling,
            remedies,
            config,
            config != wanted,
        )

    def draft_bytes(self, config: WorkerConfig) -> int:
        by_device = self.footprints.of(self._models(config)["draft"])
        return sum(int(parts.sum()) for parts in by_device.values())

    def _models(self, config: WorkerConfig) -> dict[str, ModelConfig]:
        cells = config.target.cells or self.footprints.trained_length(config.target)
        models = {"target": replace(config.target, cells=cells)}
        if config.draft:
            models["draft"] = replace(config.draft, cells=config.draft.cells or cells)
        return models

    def _needed(self, config: WorkerConfig) -> dict[str, int]:
        needed: dict[str, int] = {}
        for model in self._models(config).values():
            for device, parts in self.footprints.of(model).items():
                workers = self.by_gpu.get(device, self.workers)
                shared = int(parts[MAPPED])  # workers map the same file
                needed.setdefault(device, workers * _RESERVE_BYTES)
                needed[device] += shared + workers * _unmapped(parts)
        return needed

    def fits(self, config: WorkerConfig) -> bool:
        with suppress(SetupError):  # such as a KV type that the model's heads do not allow
            return not _overfull(self._needed(config), self.free)
        return False

    def _largest_fitting(self, values: range, change: Callable[[int], WorkerConfig]) -> int:
        """Bisects for the largest value whose config fits. Returns 0 if none does."""
        if values and self.fits(change(values[-1])):
            return values[-1]
        count = bisect_left(values, True, key=lambda value: not self.fits(change(value)))
        return values[count - 1] if count else 0

    def _remedies(self, config: WorkerConfig, largest: int) -> Iterator[str]:
        if largest:
            yield f"-c {largest}"
        if config.draft:
            cells = range(CELL_STEP, self._models(config)["draft"].cells, CELL_STEP)
            if most := self._largest_fitting(cells, lambda count: _with_draft(config, cells=count)):
                yield f"-cd {most}"
        for flags, changed in _cheaper(config):
            if self.fits(changed):
                yield flags
        if len(self.free) > 1 and config.target.gpu_layers:
            layers = range(1, self.footprints.layers(config.target))
            gpus = replace(self, free={**self.free, HOST: 2**62})  # only the GPUs set a limit
            most = gpus._largest_fitting(layers, lambda n: _with_target(config, gpu_layers=n))
            if self.fits(_with_target(config, gpu_layers=most)):
                yield f"-ngl {most}"
        for workers in reversed(range(1, self.workers)):
            if MemoryPlanner(self.footprints, self.free, workers).fits(config):
                yield f"--workers {workers}"
                break


def _without_repacking(config: WorkerConfig) -> WorkerConfig:
    def mapped(model: ModelConfig) -> ModelConfig:
        return replace(model, placement=replace(model.placement, repacks=False))

    draft = config.draft and mapped(config.draft)
    return replace(config, target=mapped(config.target), draft=draft)


def _cheaper(config: WorkerConfig) -> Iterator[tuple[str, WorkerConfig]]:
    for kind in ("q8_0", "q4_0"):
        types = {"key_type": kind, "value_type": kind}
        flags = f"-ctk {kind} -ctv {kind}"
        if config.draft:
            yield f"-ctkd {kind} -ctvd {kind}", _with_draft(config, **types)
            flags += f" -ctkd {kind} -ctvd {kind}"
        yield flags, _with_draft(_with_target(config, **types), **types)
    batch = {"micro_batch_size": _SMALL_MICRO_BATCH}
    yield f"-ub {_SMALL_MICRO_BATCH}", _with_draft(_with_target(config, **batch), **batch)
    if config.draft:
        yield "-devd none", _with_draft(config, devices=(), tensor_split=None)
        yield "--speculate off", replace(config, draft=None)


def _with_target(config: WorkerConfig, **changes: Any) -> WorkerConfig:
    return replace(config, target=replace(config.target, **changes))


def _with_draft(config: WorkerConfig, **changes: Any) -> WorkerConfig:
    return replace(config, draft=config.draft and replace(config.draft, **changes))


def _unmapped(parts: Bytes) -> int:
    return int(parts.sum() - parts[MAPPED])


def _overfull(needed: Mapping[str, int], free: Mapping[str, int]) -> list[str]:
    """The devices that lack memory. One that does not report its memory is assumed to fit."""
    return [device for device, size in needed.items() if size > free.get(device, size)]
