"""The cache and drafts on llama.cpp's real KV cache, for each kind of model."""

import logging
import re

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.architectures import KINDS
from tests.support.checkpoints import model_config
from tests.support.scripted import Driver, ScriptedModel, babble, build_engine, job
from tests.worker.kv.real_models import STATES, VOCABULARY, check_logits
from tests.worker.kv.traffic import Traffic, audit, count_calls
from worker.backend.protocol import Span
from worker.config import Caching, Drafting, WorkerConfig
from worker.engine import assembly
from worker.kv.pool import KvPool
from worker.startup import load


def assert_exactly_so_many_cells_are_empty(pool):
    spare = pool._free_ids[-1]
    if pool.empty_cells:
        pool.model.decode([Span(spare, 0, [5] * pool.empty_cells, 0)])
    with pytest.raises(RuntimeError, match="llama_decode returned 1"):
        pool.model.decode([Span(spare, pool.empty_cells, [5], 0)])
    pool.model.memory.truncate(spare, 0)


def run_traffic(path, open_model, monkeypatch, seed, min_reused_chunk=0, slots=4):
    target, reference = open_model(path), open_model(path)
    limits = target.memory.limits
    drafts = {None: open_model(path, key_type="bf16"), 0: None}
    engine = build_engine(
        target,
        speculate=3 if limits.max_rollback != 0 else None,
        draft=drafts.get(limits.max_rollback, ScriptedModel(babble)),
        vocabulary=VOCABULARY,
        caching=Caching(is_on=True, host_bytes=2**22, min_reused_chunk=min_reused_chunk),
    )
    check_logits(monkeypatch, [target], reference)

    def check():
        for sequence in audit(engine._cache, engine):
            end = sequence.start + sequence.length if sequence.length else 0
            assert target.memory.length(sequence.id) == end

    driver = Driver(engine)
    traffic = Traffic(driver, seed, slots)
    for _ in range(4):
        traffic.run(200, check)
        if limits.max_rollback is None and not limits.window:
            assert_exactly_so_many_cells_are_empty(engine._cache.pool)
    return [result.ending.timings for result in driver.results.values()]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_every_row_of_logits_is_that_of_the_whole_text(kind, seed, write, open_model, monkeypatch):
    calls = count_calls(monkeypatch, KvPool, "fork", "restore")
    timings = run_traffic(write(kind), open_model, monkeypatch, seed)
    assert len(calls) == 2
    assert sum(each.cached for each in timings) > 300
    rejected = sum(each.proposed - each.accepted for each in timings)
    assert (rejected > 0) == (kind != "recurrent")


@pytest.mark.parametrize("seed", range(2, 4))
def test_a_hybrid_rolls_back_drafts_as_requests_come_and_go(seed, write, open_model, monkeypatch):
    timings = run_traffic(write("hybrid"), open_model, monkeypatch, seed, slots=2)
    assert sum(each.proposed - each.accepted for each in timings) > 100


@pytest.mark.parametrize("key_type", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("yarn", [None, 4.0])
def test_no_cells_are_shifted_if_that_would_scale_the_others(yarn, key_type, write, open_model):
    model = open_model(write("grouped-query", head=64, yarn=yarn), key_type=key_type)
    assert model.memory.limits.can_shift == (yarn is None)


def test_a_recurrent_snapshot_is_restored_from_host_memory(write, open_model):
    caching = Caching(is_on=True, host_bytes=2**24)
    driver = Driver(
        build_engine(open_model(write("recurrent")), vocabulary=VOCABULARY, caching=caching)
    )
    prompts = [list(range(first, first + 100)) for first in range(100, 112)]
    for number, prompt in enumerate(prompts):
        driver.run(job(str(number), prompt, 10))
    assert driver.run(job("again", prompts[0], 1)).ending.timings.cached == 92


@pytest.mark.parametrize("kind", ["grouped-query", "sliding-window"])
def test_shifted_cells_are_exact_in_a_model_of_one_layer(kind, write, open_model, monkeypatch):
    """Its cells depend on their own token and position alone."""
    calls = count_calls(monkeypatch, KvPool, "splice")
    run_traffic(write(kind, layers=1), open_model, monkeypatch, 0, min_reused_chunk=8)
    assert calls["splice"] > 3


@pytest.mark.parametrize("size", [3, 12, 29, 63, 70])
def test_flash_attention_agrees_on_chunks_of_any_size_beside_a_stream(size, write, open_model):
    """The reference is the same model with `-fa off`."""
    path, text = write("grouped-query", head=64), list(range(100, 300))
    logits = []
    for model in open_model(path), open_model(path, flash_attention="on", threads=2):
        model.decode([Span(0, 0, text[:90], 0), Span(1, 0, text[90:120], 0)])
        logits.append(model.decode([Span(1, 30, [7], 1), Span(0, 90, text[-size:], 3)]))
    assert np.abs(logits[0] - logits[1]).max() < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_a_next_turn_and_a_regenerate_prefill_little(kind, write, open_model):
    caching = Caching(is_on=True)
    driver = Driver(build_engine(open_model(write(kind)), vocabulary=VOCABULARY, caching=caching))
    prompt = list(range(100, 200))
    reply = driver.run(job("first", prompt, 30)).ids
    assert driver.run(job("next", [*prompt, *reply, 7, 8], 5)).ending.timings.cached == 129
    again = driver.run(job("again", prompt, 30))
    assert again.ending.timings.cached >= 92
    assert again.ids == reply


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("grouped-query", []),
        ("sliding-window", []),
        ("recurrent", ["nothing will draft", "--cache-reuse is off"]),
        ("hybrid", ["3 drafted tokens at most", "draft model is not", "--cache-reuse is off"]),
    ],
)
def test_start_up_says_once_what_a_model_does_not_allow(kind, lines, write, tmp_path, caplog):
    model = model_config(write(kind), **STATES)
    config = WorkerConfig(
        model_name="tiny",
        target=model,
        draft=model,
        drafting=Drafting(max_length=8),
        caching=Caching(is_on=True, min_reused_chunk=64),
        costs_folder=tmp_path,
    )
    with caplog.at_level(logging.INFO, "worker"):
        engine = assembly.build_engine(load(config)[0])
    said = [line for line in caplog.messages if re.search("is recurrent|is off", line)]
    assert len(said) == len(lines)
    assert all(part in line for part, line in zip(lines, said, strict=True))
    assert len(Driver(engine).run(job(prompt=[5, 6, 7] * 20, ignore_eos=True)).ids) == 40


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_scored_in_chunks_beside_others_has_the_logprobs_of_one_pass(
    kind, write, open_model
):
    path, prompt = write(kind), np.random.default_rng(0).integers(5, 200, 40).tolist()
    target = open_model(path, max_outputs=8)
    driver = Driver(build_engine(target, vocabulary=VOCABULARY, caching=Caching(is_on=True)))
    driver.run(job("cached", prompt, 1))
    scoring = replace(job("scored", prompt, 1), logprobs=0, scores_prompt=True)
    scores = driver.run(scoring, job("decoding", prompt[:3], 12)).prompt_logprobs
    logits = open_model(path).decode([Span(0, 0, prompt, len(prompt))])
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert [each.logprob for each in scores[1:]] == pytest.approx(
        expected[range(len(prompt) - 1), prompt[1:]], abs=2e-3
    )
