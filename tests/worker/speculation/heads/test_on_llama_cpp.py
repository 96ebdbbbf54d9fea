"""Heads on llama.cpp's real KV cache: under random traffic, and at a worker's start."""

import logging
import random
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.heads import head_kind
from tests.support import heads
from tests.support.checkpoints import model_config
from tests.support.scripted import Driver, build_engine, job
from tests.support.scripted_head import with_head
from tests.worker.kv.real_models import EXACT, STATES, VOCABULARY, Model
from tests.worker.kv.traffic import POOL_CELLS, count_calls
from tests.worker.speculation.heads.greedy_traffic import GreedyTraffic
from worker import startup
from worker.backend.llama import loading
from worker.config import Caching, Drafting, HeadConfig, WorkerConfig
from worker.engine import assembly
from worker.head_startup import load_head
from worker.kv.pool import KvPool
from worker.speculation.speculator import Speculator


@pytest.fixture
def serve(cleanup, tmp_path):
    def serve(name, **options):
        pair = heads.write_pair(tmp_path, name)
        config = model_config(pair.target, cells=POOL_CELLS, **EXACT, **STATES)
        target = Model(replace(config, loads_mtp=not pair.head))
        cleanup.callback(target.close)
        kind = head_kind(GgufHeader.read(pair.head)) if pair.head else "mtp"
        head = HeadConfig(kind=kind, model=replace(config, path=pair.head or pair.target))
        model = with_head(load_head(head, target, 3), target.curve)
        return Driver(build_engine(model, speculate=3, vocabulary=VOCABULARY, **options))

    return serve


@pytest.fixture
def drafts(monkeypatch):
    """Records the confidences of each draft, by its request and the text before it."""
    recorded, propose = {}, Speculator.propose

    def recording(*arguments):
        proposed = propose(*arguments)
        for slot, draft in proposed.items():
            recorded[slot.job.id, *slot.tokens] = [each.confidence for each in draft]
        return proposed

    monkeypatch.setattr(Speculator, "propose", recording)
    return recorded


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mtp", "mtp-hybrid", "dflash"])
def test_drafts_under_random_traffic_are_those_of_a_request_alone(name, serve, drafts, monkeypatch):
    """It shares prefixes, restores them from RAM, pauses requests and compacts the pool."""
    calls = count_calls(monkeypatch, KvPool, "fork", "restore", "compact")
    driver, draw = serve(name, caching=Caching(is_on=True, host_bytes=2**24)), random.Random(0)
    cache = driver.engine._cache

    def compact_sometimes():
        # A request that has just started would lose the one state that it is about to compute.
        is_starting = any(track.ahead for track in cache.pool.model.follower.tracks.values())
        if draw.random() < 0.03 and cache.running and not is_starting:
            cache.evict_for(1.0)
            cache.pool.compact(cache.running)

    traffic = GreedyTraffic(driver, 1, slots=4)
    traffic.run(300, compact_sometimes)
    assert len(calls) == 3
    assert "paceline_num_preemptions_total 0.0" not in driver.engine.metrics.text()

    mixed, alone = dict(drafts), serve(name)
    drafts.clear()
    traffic.assert_texts(lambda request: alone.run(request).ids)
    pairs = [pair for key in mixed for pair in zip(mixed[key], drafts.get(key, ()), strict=False)]
    assert len(pairs) > 200
    assert max(abs(first - second) for first, second in pairs) < 0.01


@pytest.mark.parametrize("name", ["mtp", "gemma4", "dspark"])
def test_a_head_keeps_drafting_as_chunks_are_shifted(name, serve, monkeypatch):
    calls = count_calls(monkeypatch, KvPool, "splice")
    driver = serve(name, caching=Caching(is_on=True, host_bytes=2**24, min_reused_chunk=8))
    GreedyTraffic(driver, 0, slots=4).run(250, lambda: None)
    timings = [result.ending.timings for result in driver.results.values()]
    assert calls["splice"] > 0
    assert sum(each.accepted for each in timings) > 0.1 * sum(each.proposed for each in timings) > 9


@pytest.mark.parametrize("name", ["mtp-hybrid", "mtp-chained", "eagle3", "dflash-hybrid"])
def test_a_head_keeps_its_cells_across_the_gaps_in_which_it_was_off(name, serve):
    driver, request = serve(name), job(prompt=[1, *range(50, 60)], max_tokens=120)
    follower = driver.engine._cache.pool.model.follower
    driver.admit(request)
    for is_on in (True, False) * 3 + (True,):
        follower.switch(is_on)
        driver.step(4)
    assert follower.memory.length(0) >= driver.engine._cache.running[0].length - 4
    assert follower.memory.limits.window or follower.memory.min_position(0) <= 1
    driver.run()
    assert driver.results["a"].ids == serve(name).run(request).ids


def test_saving_a_sequence_makes_no_second_copy_of_the_targets_state(serve):
    driver = serve("eagle3")
    driver.admit(job(prompt=[1, *range(50, 150)]))
    cache = driver.engine._cache
    while not driver.results["a"].ids:
        driver.step()
    memory, sequence = cache.pool.model.memory, cache.running[0].id
    size = memory.state_size(sequence)
    tracemalloc.start()
    state = memory.save(sequence)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(state) == size < peak < 1.5 * size


def start(folder, target, head, kind, cleanup):
    model = model_config(target, threads=1, rollback_states=3)
    parts, _ = startup.load(
        WorkerConfig(
            model_name="tiny",
            target=model,
            draft=None,
            head=HeadConfig(kind=kind, model=replace(model, path=head)),
            drafting=Drafting(max_length=3, is_fixed=True),
            caching=Caching(),
            costs_folder=folder,
        )
    )
    loaded = parts.target.pool.model
    cleanup.callback(getattr(loaded, "target", loaded).close)
    driver = Driver(assembly.build_engine(parts))
    assert len(driver.run(job(prompt=[1, 50, 60], max_tokens=30)).ids) == 30
    return driver.engine.metrics.text()


def test_a_hybrid_starts_with_the_head_in_its_file(tmp_path, cleanup, caplog):
    caplog.set_level(logging.INFO)
    path = heads.write_pair(tmp_path, "mtp-hybrid").target
    metrics = start(tmp_path, path, path, "mtp", cleanup)
    assert "the mtp head will propose 3 tokens a step" in caplog.text
    assert 'accepted_tokens_total{drafter="mtp"} 0.0' not in metrics
    assert "paceline_spec_decode_head_active 1.0" in metrics


def without_mtp(load_weights, config):
    if config.loads_mtp:
        raise SetupError(f"cannot load {config.path}:\nout of memory")
    return load_weights(config)


@pytest.mark.parametrize("fault", ["no memory", "tensor", "values", "not a GGUF", "no file"])
def test_a_head_that_fails_to_load_is_one_line(fault, tmp_path, cleanup, caplog, monkeypatch):
    target, head = heads.write(tmp_path / "target.gguf", heads.llama()), tmp_path / "head.gguf"
    eagle3 = heads.eagle3()
    if fault == "no memory":
        target = head = heads.write(target, heads.mellum())
        monkeypatch.setattr(loading, "load_weights", partial(without_mtp, loading.load_weights))
    elif fault == "tensor":
        heads.write(head, heads.changed(eagle3, tensors={"fc.weight": None}))
    elif fault == "values":
        values = np.full(eagle3.tensors["fc.weight"], float("nan"))
        heads.write(head, heads.changed(eagle3, tensors={"fc.weight": values}))
    elif fault == "not a GGUF":
        head.write_text("<html>")
    metrics = start(tmp_path, target, head, "mtp" if head == target else "eagle3", cleanup)
    (line,) = (each.message for each in caplog.records if "head is not used" in each.message)
    assert str(head) in line
    assert "\n" not in line
    assert "paceline_spec_decode_head_active 0.0" in metrics
