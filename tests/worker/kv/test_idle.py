"""Cached prefixes beside a running reply, where attention covers every cell up to the highest."""

import pytest

from tests.support.scripted import Driver, FakeClock, engine_parts, job
from tests.worker.kv.real_models import VOCABULARY, check_logits
from tests.worker.kv.test_windows import words
from tests.worker.kv.traffic import Traffic, audit, count_calls
from worker.config import Caching
from worker.engine import assembly
from worker.kv.pool import KvPool
from worker.kv.sequence import Feed

PASS_SECONDS, TOKEN_SECONDS, CELL_SECONDS = 0.07, 0.03, 3e-5


@pytest.fixture
def serve(write, open_model, monkeypatch):
    """Starts an engine on a model whose passes take time for each cell that they attend to."""

    def serve(kind="grouped-query", host_bytes=2**26, **options):
        path = write(kind)
        model = open_model(path, **{"cells": 4096, "shifts_cells": False} | options)
        check_logits(monkeypatch, [model], open_model(path, cells=1024, **_WHOLE), stride=8)
        model.clock, decode, attended = FakeClock(), model.decode, []

        def timed(spans):
            logits = decode(spans)
            attended.append(model.memory.dense_cells())
            tokens = sum(len(span.tokens) for span in spans)
            model.clock.now += PASS_SECONDS + tokens * TOKEN_SECONDS + attended[-1] * CELL_SECONDS
            return logits

        model.decode = timed
        caching = Caching(is_on=True, host_bytes=host_bytes)
        parts = engine_parts(model, vocabulary=VOCABULARY, caching=caching)
        return Driver(assembly.build_engine(parts)), parts.target, attended

    return serve


_WHOLE = {"micro_batch_size": 1024, "batch_size": 1024}


def fill_cache(driver):
    texts = [words(600, number) for number in range(4)]
    for number, text in enumerate(texts):
        driver.run(job(f"earlier {number}", text, 1))
    return texts


@pytest.mark.parametrize(
    ("flash_attention", "has_rows", "cells"),
    [("on", True, 0), ("on", False, 768), ("off", True, 768)],
)
def test_the_costs_get_the_cells_that_the_backend_attends_to(
    flash_attention, has_rows, cells, write, open_model, monkeypatch
):
    if not has_rows:  # as on Vulkan
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    types = {"key_type": "f16", "value_type": "f16", "flash_attention": flash_attention}
    model = open_model(write("grouped-query", head=64), cells=2048, **types)
    pool, loads = KvPool(model, model.curve, model.clock), []
    first, second = pool.open(), pool.open()
    pool.run([Feed(first, words(510, 0), 0)])
    pool.run([Feed(second, words(10, 1), 0)])
    pool.release(first)  # which leaves a hole below the other's cells
    monkeypatch.setattr(pool.costs, "observe", lambda load, seconds: loads.append(load))
    pool.run([Feed(second, [5, 6], 2)])
    assert pool.dense_cells == cells
    assert (loads[0].context, loads[0].attended) == (cells or 10, 2 * (cells or 10))


@pytest.mark.parametrize("kind", ["grouped-query", "sliding-window", "hybrid"])
def test_idle_prefixes_leave_the_pool_for_a_reply_and_come_back_from_host_memory(kind, serve):
    driver, _, attended = serve(kind)
    texts = fill_cache(driver)
    driver.run(job("reply", words(20, "new"), 30))
    assert max(attended[-25:]) == 256
    for number, text in enumerate(texts):
        assert driver.run(job(f"again {number}", [*text, 5], 1)).ending.timings.cached == 600


def test_a_reply_attends_to_little_more_than_its_window_in_the_windowed_layers(serve):
    driver, cache, attended = serve("sliding-window", sequences=16)
    limits = cache.pool.limits
    assert (limits.window_cells, limits.window_share) == (1024, pytest.approx(0.5, abs=0.05))
    driver.run(job("reply", words(990, "long"), 20))
    assert attended[-1] == pytest.approx((1024 + 256) / 2, rel=0.05)


@pytest.mark.parametrize(
    "options", [{"host_bytes": 0}, {"kind": "sliding-window", "swa_full": True}]
)
def test_a_short_reply_leaves_alone_what_host_memory_could_not_keep(options, serve):
    driver, _, attended = serve(**options)
    texts = fill_cache(driver)
    driver.run(job("title", words(20, "new"), 10))
    assert attended[-1] == 2560
    assert driver.run(job("again", texts[0], 1)).ending.timings.cached == 599


def test_replies_that_share_a_prefix_still_share_it_after_they_are_moved_down(serve):
    driver, cache, attended = serve()
    driver.run(job("long", words(900, "long"), 1))
    model, system = cache.pool.model, words(300, "system")
    driver.admit(job("neighbour", words(900, "long"), 40))  # it keeps the low cells in use
    driver.admit(*(job(str(n), system + words(10, n), 90) for n in range(3)))
    while not driver.results["neighbour"].ending:
        driver.step()
    assert attended[-1] > 1200
    driver.step(10)
    assert attended[-1] == 512
    assert len(audit(cache)) == 3
    assert [model.memory.length(each.id) for each in cache.running] == [
        each.length for each in cache.running
    ]
    driver.run()


@pytest.mark.parametrize("kind", ["grouped-query", "sliding-window", "hybrid"])
def test_sweeps_at_any_moment_change_no_logits(kind, serve, monkeypatch):
    monkeypatch.setattr("worker.kv.idle.CELL_STEP", 0)
    monkeypatch.setattr(KvPool, "_count_idle", lambda pool, *_: setattr(pool, "idle_seconds", 9.0))
    calls = count_calls(monkeypatch, KvPool, "compact")
    driver, cache, _ = serve(kind, cells=512, micro_batch_size=64)
    Traffic(driver, 0, slots=4).run(120, lambda: audit(cache))
    assert calls["compact"] > 50
