"""The host tier and the sweep on a remote device, which copies each run of cells apart."""

from itertools import count, pairwise

import pytest

from tests.support.scripted import Driver, engine_parts, job
from tests.support.scripted_memory import ScriptedMemory
from tests.support.simulated_gpu import GpuModel
from tests.worker.kv.traffic import count_calls
from worker.config import Caching
from worker.engine import assembly
from worker.kv.host import LONGEST_COPY_SECONDS
from worker.kv.pool import KvPool
from worker.kv.runs import CellRuns

CELL_BYTES = 2**18


class RemoteMemory(ScriptedMemory):
    """Cells lie in the order in which they were made. Attention covers all of the pool."""

    def __init__(self, model, per_byte, per_run):
        super().__init__(model.cells)
        self._clock, self._per_byte, self._per_run = model.clock, per_byte, per_run
        self._places, self._next = {}, count()

    def dense_cells(self):
        return self._capacity

    def state_size(self, sequence, *, is_partial=False):
        return CELL_BYTES * len(self.held[sequence])

    def save(self, sequence, *, is_partial=False):
        places = [self._places[cell] for cell in self.held[sequence]]
        runs = 1 + sum(after != before + 1 for before, after in pairwise(places))
        self._clock.now += runs * self._per_run + self.state_size(sequence) * self._per_byte
        return super().save(sequence)

    def _hold(self, sequence, cells):
        self._places |= {cell: next(self._next) for cell in cells if cell not in self._places}
        super()._hold(sequence, cells)


def remote_model(per_byte, per_run):
    model = GpuModel(cost=lambda size: 0.1 + 0.4 * size)
    model.memory = RemoteMemory(model, per_byte, per_run)
    return model


@pytest.mark.parametrize("costs", [(0, 0), (1e-8, 0), (1e-9, 0.05)])
def test_start_up_measures_a_copys_bytes_and_its_runs_apart(costs):
    model = remote_model(*costs)
    device = model.measure().device
    assert (device.per_copied_byte, device.per_copied_run) == pytest.approx(costs)
    assert model.used_cells == 0


@pytest.mark.parametrize(
    ("costs", "is_moved"), [((1e-9, 0.001), True), ((1e-9, 0.2), False), ((6e-7, 0), False)]
)
def test_no_step_is_paused_for_long_by_copies(costs, is_moved, monkeypatch):
    model = remote_model(*costs)
    parts = engine_parts(model, caching=Caching(is_on=True, host_bytes=2**40))
    driver, pool = Driver(assembly.build_engine(parts)), parts.target.pool
    calls = count_calls(monkeypatch, KvPool, "compact")
    monkeypatch.setattr(pool, "_count_idle", lambda *_: None)
    driver.admit(*(job(str(n), [n, 5], 110 + 10 * (n < 3)) for n in range(4)))
    driver.step(112)

    pool.idle_seconds, before = 1e6, model.clock() - pool.pass_seconds
    driver.step()
    assert model.clock() - pool.pass_seconds - before < LONGEST_COPY_SECONDS
    assert not parts.target.cached
    assert bool(calls) == bool(parts.target.host.size) == is_moved


def test_a_sweep_spreads_many_copies_over_steps(monkeypatch):
    model = remote_model(4 / CELL_BYTES / 50, 0)
    parts = engine_parts(model, caching=Caching(is_on=True, host_bytes=2**40))
    driver, cache = Driver(assembly.build_engine(parts)), parts.target
    monkeypatch.setattr(cache.pool, "_count_idle", lambda *_: None)
    for number in range(7):  # each takes four seconds to save
        driver.run(job(str(number), [number] * 50, 1))
    driver.admit(job("reply"))
    cache.pool.idle_seconds, left = 1e6, []
    for _ in range(3):
        driver.step()
        left.append(len(cache.cached))
    assert left == [4, 1, 0]
    assert len(cache.host.entries(cache.pool)) == 7


def test_a_prompt_is_scattered_over_the_holes_that_an_interleaved_reply_leaves():
    runs = CellRuns()
    for cell in range(20):
        runs.add([cell], is_interleaved=True)
    runs.free(range(0, 20, 2))
    runs.add(range(100, 150), is_interleaved=False)
    assert runs.count(range(100, 150)) == 10
    runs.free(range(150))
    runs.add(range(200, 250), is_interleaved=False)
    assert runs.count(range(200, 250)) == 0
