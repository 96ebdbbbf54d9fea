"""A GPU's padded and widened passes, among sweeps and scored prompts, on llama.cpp's real cache."""

from msgspec.structs import replace

from tests.support.scripted import Driver, engine_parts
from tests.worker.kv.real_models import VOCABULARY, Model, check_logits
from tests.worker.kv.test_windows import SMALL, WINDOW, audit_windows
from tests.worker.kv.traffic import Traffic, count_calls
from worker.config import Caching
from worker.costs.curve import CostCurve, DeviceCosts
from worker.engine import assembly
from worker.engine.step_plan import StepPlan
from worker.kv.pool import KvPool
from worker.speculation.drafters.steady_passes import SteadyPasses


class ScoredTraffic(Traffic):
    def _request(self):
        request = super()._request()
        is_scored = self._random.random() < 0.25
        return replace(request, logprobs=1, scores_prompt=True) if is_scored else request


def gpu_curve(seconds, model):
    device = DeviceCosts(seconds / 3, per_foreign_cell=seconds / 1e4, per_copied_run=1e-9)
    return CostCurve({1: seconds, 64: 1.2 * seconds}, model.max_batch_size, device)


def test_padding_widening_and_moves_change_no_logits_of_a_windowed_pair(
    write, open_model, monkeypatch
):
    path = write("sliding-window", window=WINDOW)
    target, draft = (open_model(path, **SMALL | {"cells": 300}) for _ in range(2))
    check_logits(monkeypatch, [target, draft], open_model(path, cells=512), stride=7)
    curve = property(lambda model: gpu_curve(0.01 if model is target else 0.001, model))
    monkeypatch.setattr(Model, "curve", curve)
    monkeypatch.setattr("worker.kv.idle.CELL_STEP", 0)
    monkeypatch.setattr(KvPool, "_count_idle", lambda pool, *_: setattr(pool, "idle_seconds", 9.0))
    moves = count_calls(monkeypatch, KvPool, "compact")
    widened = count_calls(monkeypatch, SteadyPasses, "_widen")
    feeds, padded = StepPlan.feeds, []
    monkeypatch.setattr(StepPlan, "feeds", lambda *given: padded.extend(given[2]) or feeds(*given))
    caching = Caching(is_on=True, host_bytes=2**24)
    parts = engine_parts(target, draft, speculate="auto", vocabulary=VOCABULARY, caching=caching)
    driver = Driver(assembly.build_engine(parts))

    traffic = ScoredTraffic(driver, 0, slots=4)
    traffic.run(80, lambda: [audit_windows(cache) for cache in (parts.target, parts.draft)])
    assert min(moves.total(), widened.total(), len(padded)) > 10
    results = [(each, driver.results[each.id]) for each in traffic.requests if each.scores_prompt]
    finished = [(each, result) for each, result in results if result.ending.reason != "abort"]
    assert finished
    assert all(len(result.prompt_logprobs) == len(each.prompt) for each, result in finished)
