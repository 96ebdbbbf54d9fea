"""A scripted model on an invented GPU. Unlike a plain scripted one, it is measured at start-up."""

from tests.support.scripted import Driver, FakeClock, ScriptedModel, babble, build_engine
from worker.costs.calibration import FINE_SIZES, measure_all
from worker.costs.curve import CostCurve, DeviceCosts
from worker.simulation.gpu import SimulatedGpu

NO_EFFECTS = DeviceCosts()
REPLAYS = DeviceCosts(replay_saving=0.002, capture_seconds=0.003)
SLICES = DeviceCosts(per_foreign_cell=1e-6)


def gpu_cost(size):
    return 0.006 + 0.00004 * size


def gpu_draft_cost(size):
    return 0.0008 + 0.00001 * size


def host_experts_cost(size):
    """The CPU computes a small batch. For a large one, all experts are copied to the GPU."""
    return 0.025 + 0.015 * size if size < 32 else 1.5 + 0.0008 * size


class GpuModel(ScriptedModel):
    """With no `gpu_slots`, it is measured and planned for as a CPU would be."""

    def __init__(self, script=babble, effects=NO_EFFECTS, *, gpu_slots=4, cost=gpu_cost, **options):
        super().__init__(script, cost=cost, **options)
        self.gpu, self.gpu_slots = SimulatedGpu(effects), gpu_slots

    def decode(self, spans):
        self.clock.now += self.gpu.surcharge(spans)
        return super().decode(spans)

    def measure(self):
        script, self.script = self.script, lambda context: babble([])
        measured = measure_all(self, FINE_SIZES, self.clock, self.gpu_slots)
        self.script, self.passes = script, []
        return measured

    @property
    def curve(self):
        seconds, device = self.measure()
        return CostCurve(seconds, self.max_batch_size, device)


class GpuRig(Driver):
    def __init__(
        self,
        effects=NO_EFFECTS,
        draft=None,
        *,
        script=babble,
        knows_gpu=True,
        cost=gpu_cost,
        max_batch_size=64,
        cells=4096,
        **options,
    ):
        self.clock = FakeClock()
        shared = {"clock": self.clock, "max_batch_size": max_batch_size, "cells": cells}
        shared["gpu_slots"] = 4 * knows_gpu
        self.target = GpuModel(script, effects, cost=cost, **shared)
        self.draft = draft and GpuModel(draft, effects, cost=gpu_draft_cost, **shared)
        super().__init__(build_engine(self.target, self.draft, **options))
        self.clock.now = 0.0
