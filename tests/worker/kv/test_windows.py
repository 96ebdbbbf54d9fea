"""Sliding-window layers with a small pool of their own, on llama.cpp's real KV cache."""

import random
from contextlib import closing

import numpy as np
import pytest

from paceline.settings.build_worker_config import worker_config
from tests.support.real_shapes import write_hollow_gguf
from tests.support.scripted import Driver, ScriptedModel, babble, engine_parts, job
from tests.support.settings import settings
from tests.worker.kv.real_models import VOCABULARY, check_logits
from tests.worker.kv.traffic import Traffic, audit, count_calls
from worker.backend.llama.footprint import KV, Footprints
from worker.backend.protocol import Span
from worker.config import Caching
from worker.engine import assembly
from worker.kv.pool import KvPool
from worker.kv.sequence import Feed
from worker.kv.windows import WindowPool

WINDOW = 32
# Six windows and a batch are exactly the smallest pool that llama.cpp makes, so none is to spare.
SMALL = {"shifts_cells": False, "cells": 512, "micro_batch_size": 64}
WINDOW_CELLS = 256


@pytest.fixture(scope="module")
def path(write):
    return write("sliding-window", window=WINDOW)


@pytest.fixture
def serve(path, open_model, monkeypatch):
    """Starts an engine, whose logits are all checked against a cold run on a full pool."""

    def serve(host_bytes=2**24, has_draft=False, stride=64, is_dense=False, **options):
        models = [open_model(path, **SMALL | options) for _ in range(1 + has_draft)]
        for model in models if not is_dense else ():  # exact logits need -fa off, which is dense
            monkeypatch.setattr(model.memory, "dense_cells", lambda: 0)
        assert models[0].memory.limits.window_cells == WINDOW_CELLS
        reference = open_model(path, cells=2048, micro_batch_size=2048, batch_size=2048)
        assert not reference.memory.limits.window_cells
        check_logits(monkeypatch, models, reference, stride)
        caching = Caching(is_on=True, host_bytes=host_bytes)
        parts = engine_parts(*models, speculate=3, vocabulary=VOCABULARY, caching=caching)
        return Driver(assembly.build_engine(parts)), parts

    return serve


def words(count, seed):
    draw = random.Random(seed)
    return [draw.randrange(3, 250) for _ in range(count)]


def ask(driver, prompt, max_tokens=1):
    """Returns the reply, and how many of the prompt's tokens were prefilled."""
    result = driver.run(job(str(len(driver.results)), prompt, max_tokens))
    return result.ids, len(prompt) - result.ending.timings.cached


def crowd_out_windows(driver):
    for number in range(8):
        ask(driver, words(2 * WINDOW, f"crowd {number}"))


def audit_windows(cache, engine=None):
    pool, memory = cache.pool, cache.pool.model.memory
    for sequence in audit(cache, engine):
        count = pool.windows.count(sequence.id)
        expected = (sequence.length - count, sequence.length) if count else (-1, 0)
        assert (memory.min_position(sequence.id), memory.length(sequence.id)) == expected
    assert pool.windows.empty_cells >= 0


@pytest.mark.parametrize(("seed", "host_bytes"), [(0, 2**24), (1, 2**18), (2, 0)])
def test_random_traffic_gets_the_logits_of_a_cold_run(seed, host_bytes, serve, monkeypatch):
    driver, parts = serve(host_bytes, has_draft=seed == 0, stride=3, is_dense=seed == 1, cells=300)
    calls = count_calls(monkeypatch, KvPool, "restore", "restore_window", "drop_window")
    trims = count_calls(monkeypatch, WindowPool, "drop_oldest")

    def check():
        for cache in filter(None, (parts.target, parts.draft)):
            audit_windows(cache)

    Traffic(driver, seed, slots=4).run(300, check)
    assert trims
    assert len(calls) == (3 if host_bytes else 1)
    assert sum(each.ending.timings.cached for each in driver.results.values()) > 300
    assert "paceline_num_preemptions_total 0.0" not in driver.engine.metrics.text()


def test_all_slots_can_roll_back_a_draft_of_several_passes_beside_a_full_batch(path, open_model):
    model, reference = open_model(path, **SMALL | {"cells": 2048}), open_model(path, cells=512)
    pool = KvPool(model, model.curve, model.clock)
    sequences = [pool.open() for _ in range(4)]
    for number, sequence in enumerate(sequences * 3):
        pool.run([Feed(sequence, words(64, number), 0)])
    for _ in range(WINDOW // 2):
        pool.run([Feed(sequence, [9], 1) for sequence in sequences[1:]])
    pool.run([Feed(sequences[0], words(64, "more"), 0)])
    for sequence in sequences[1:]:
        pool.roll_back(sequence, 192)
        (logits,) = pool.run([Feed(sequence, [7], 1)])
        assert sequence.length == 193
        reference.memory.truncate(0, 0)
        assert np.abs(logits - reference.decode([Span(0, 0, sequence.tokens, 1)])).max() < 2e-3
    pool.roll_back(sequences[0], 40)
    assert sequences[0].length == 0  # its window there is gone, so it starts again


@pytest.mark.parametrize("place", ["pool", "checkpoint", "host"])
def test_a_next_turn_a_regenerate_and_a_rewrite_prefill_little(place, serve, monkeypatch):
    """The reply is longer than the windowed pool, so the prompt's window is not left by chance."""
    driver, _ = serve(cells=768 if place == "host" else 2048)
    calls = count_calls(monkeypatch, KvPool, *(names := ("restore", "restore_window")))
    prompt = words(200, "prompt")
    reply, _ = ask(driver, prompt, 260)
    for text, prefilled in (
        ([*prompt, *reply, 7, 8], 3),
        (prompt, 8),
        (prompt[:-3] + reply[200:], 8 - 3 + 60),
    ):
        if place != "pool":
            crowd_out_windows(driver)
        if place == "host":
            ask(driver, words(700, len(text)))
        assert ask(driver, text)[1] <= prefilled
    assert set(calls) == {"pool": set(), "checkpoint": {"restore_window"}}.get(place, set(names))


def test_a_restored_window_serves_no_shorter_prefix_than_it_did(serve):
    """A sequence that was rolled back as far as it could be has one cell less than a window."""
    driver, parts = serve(cells=2048)
    cache, text = parts.target, words(100, "text")
    ask(driver, text)
    length = 99
    for _ in range(2):
        crowd_out_windows(driver)
        hit = cache.find("", [*text[:length], 1])
        sequence = cache.open("", [*text[:length], 1], hit, 0)
        assert (hit.window is not None, sequence.length) == (True, length)
        audit_windows(cache)
        cache.host.forget(cache.pool, "")  # so that the next round finds only this one's window
        cache.close(sequence)


def test_an_edit_of_the_last_message_resumes_512_tokens_before_the_end(serve):
    driver, _ = serve(cells=2048)
    prompt = words(900, "prompt")
    ask(driver, prompt)
    assert ask(driver, prompt[:500] + words(12, "edit"))[1] == 512 - (900 - 512)


def test_a_prefix_whose_window_is_gone_is_prefilled_once_more_and_then_kept(serve):
    driver, _ = serve(cells=2048)
    system = words(100, "system")
    prefilled = [ask(driver, system + words(300, number))[1] for number in range(3)]
    assert prefilled == [400, 400, 300]


def test_requests_that_arrive_together_share_a_prompt_longer_than_the_windowed_pool(serve):
    driver, _ = serve(cells=1024)
    driver.run(*(job(str(n), [*words(400, "system"), n, *words(70, n)], 5) for n in range(4)))
    assert [each.ending.timings.cached for each in driver.results.values()] == [0, 400, 400, 400]


def test_a_windowed_draft_model_prefills_little_for_a_regenerate(serve):
    driver, parts = serve(has_draft=True, cells=1024)
    prompt, fed = words(200, "prompt"), []
    ask(driver, prompt, 280)
    decode = parts.draft.pool.model.decode
    parts.draft.pool.model.decode = lambda spans: fed.extend(spans) or decode(spans)
    ask(driver, prompt, 4)
    assert min(span.position for span in fed) == 192


def test_a_request_that_opts_out_leaves_no_window_behind(serve):
    driver, parts = serve(has_draft=True)
    driver.run(job("private", words(300, 0), 10, scope=None))
    assert [each.pool.windows.empty_cells for each in (parts.target, parts.draft)] == [256, 256]
    assert parts.target.host.size == 0


def test_gemma_3_27b_with_4_slots_and_32k_cells_plans_under_5_gib_of_kv(tmp_path):
    path = write_hollow_gguf(tmp_path / "gemma.gguf", "gemma3-27b")

    def planned_gib(flags):
        config = worker_config(settings(f"-m {path} -md none -np 4 -c 32768 {flags}"), tmp_path)
        with closing(Footprints()) as footprints:
            return sum(footprints.of(config.target).values())[KV] / 2**30

    # A cell takes 8 KiB in each of 10 full layers, and of 52 with five windows and a batch.
    assert planned_gib("") == pytest.approx((10 * 32768 + 52 * 5632) / 2**17, rel=0.01)
    assert planned_gib("") < 5
    assert planned_gib("--swa-full") == pytest.approx(15.5, rel=0.01)


def test_a_hybrid_with_a_window_has_a_small_pool_too(write, open_model, monkeypatch):
    path = write("hybrid", window=WINDOW)
    target = open_model(path, **SMALL | {"sequences": 2})
    assert type(target.memory).__name__ == "WindowedHybridMemory"
    check_logits(monkeypatch, [target], open_model(path, swa_full=True), stride=2)
    caching = Caching(is_on=True, host_bytes=2**22)
    draft = ScriptedModel(babble)
    parts = engine_parts(
        target, draft, speculate=3, slots=2, vocabulary=VOCABULARY, caching=caching
    )
    driver = Driver(assembly.build_engine(parts))
    Traffic(driver, 0, slots=2).run(300, lambda: audit(parts.target))
    driver.run(job("alone, and so with drafts", words(100, 0), 30))
    timings = [each.ending.timings for each in driver.results.values()]
    assert sum(each.cached for each in timings) > 100
    assert sum(each.proposed - each.accepted for each in timings) > 30


@pytest.mark.parametrize("options", [{"swa_full": True}, {"shifts_cells": True}, {"cells": 256}])
def test_the_pool_is_whole_on_request_for_cache_reuse_or_if_no_larger(options, path, open_model):
    limits = open_model(path, **SMALL | options).memory.limits
    assert (limits.window, limits.window_cells) == (WINDOW, 0)
    assert limits.can_shift == ("shifts_cells" in options)
