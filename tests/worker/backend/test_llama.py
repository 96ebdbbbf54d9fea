"""The engine on llama.cpp, with real models."""

import time

import llama_cpp
import numpy as np
import pytest

from common.errors import SetupError
from tests.support.checkpoints import TOKENS, model_config
from tests.support.scripted import Driver, job
from tests.support.scripted_worker import load_vocabulary
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span
from worker.config import Drafting
from worker.costs.curve import CostCurve
from worker.engine.assembly import build_engine
from worker.engine.engine import EngineParts
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.sampling.noise import Gumbel
from worker.slots.slot import WorkerVocabulary

# Logits of a Q8_0 model move by a few tenths with the shape of the batch.
NEAR_TIE = 0.5
QUESTIONS = ["Why is the sky blue?", "Count to twenty.", "Name five fruits.", "What is a loop?"]


@pytest.fixture
def load(cleanup):
    def load(path, **options):
        model = LlamaModel(model_config(path, **options))
        cleanup.callback(model.close)
        return model

    return load


def driver(path, target, draft=None):
    _, vocabulary = load_vocabulary(path)

    def cache(model):
        costs = CostCurve({1: 1.0, 64: 1.1}, model.max_batch_size)
        return PrefixCache(KvPool(model, costs, time.perf_counter))

    parts = EngineParts(
        target=cache(target),
        draft=draft and cache(draft),
        drafting=draft and Drafting(max_length=3, is_fixed=True),
        vocabulary=WorkerVocabulary(vocabulary.piece, vocabulary.end_tokens),
        slot_count=4,
    )
    return Driver(build_engine(parts))


def jobs(path, **options):
    _, vocabulary = load_vocabulary(path)
    texts = (f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n" for q in QUESTIONS)
    return [
        job(str(number), vocabulary.tokenize(text, parse_control=True), **options)
        for number, text in enumerate(texts)
    ]


def test_with_four_busy_slots_a_step_is_one_llama_decode_holding_all_drafts(
    load, medium_model, small_model, monkeypatch
):
    target = load(medium_model)
    engine = driver(medium_model, target, load(small_model))
    engine.admit(*jobs(medium_model, ignore_eos=True))
    engine.step()
    batches, llama_decode = [], llama_cpp.llama_decode

    def spy(context, batch):
        if context == target._context:
            batches.append([batch.seq_id[at][0] for at in range(batch.n_tokens)])
        return llama_decode(context, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", spy)
    engine.step(3)
    assert batches == [[0] * 4 + [1] * 4 + [2] * 4 + [3] * 4] * 3


def test_llama_cpps_kv_cache_agrees_with_the_pool_and_a_cancel_empties_it(
    load, medium_model, small_model
):
    target, draft = load(medium_model), load(small_model)
    engine = driver(medium_model, target, draft)
    engine.admit(*jobs(medium_model, ignore_eos=True))
    engine.step(5)
    for request_id in "203":
        before = [sum(model.memory.length(n) > 0 for n in range(4)) for model in (target, draft)]
        engine.cancel(request_id)
        report = engine.engine.report()
        for model, busy, cells in zip(
            (target, draft), before, ("kv_cells", "draft_kv_cells"), strict=True
        ):
            lengths = sorted(map(model.memory.length, range(4)))
            assert lengths == sorted(getattr(slot, cells) for slot in report)
            assert np.count_nonzero(lengths) == busy - 1
        engine.step()


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_a_reply_with_a_draft_first_differs_only_at_a_near_tie(
    load, medium_model, small_model, temperature
):
    target = load(medium_model)
    requests = jobs(medium_model, max_tokens=32, temperature=temperature, seed=11)
    plain = [driver(medium_model, target).run(request).ids for request in requests]
    drafted = driver(medium_model, target, load(small_model))
    drafted.run(*requests)

    agreed = 0
    for request, ids in zip(requests, plain, strict=True):
        other = drafted.results[request.id].ids
        same = next((n for n, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b), None)
        agreed += len(ids) if same is None else same
        if same is not None:
            context, both = request.prompt + ids[:same], np.array([ids[same], other[same]])
            logits = target.decode([Span(0, 0, context, 1)])[0, both]
            scores = logits + temperature * Gumbel(11, len(context)).of(both)
            target.memory.truncate(0, 0)
            assert abs(scores[0] - scores[1]) < NEAR_TIE
    assert agreed > 16  # an early near-tie in every reply would leave nothing compared
    assert sum(result.ending.timings.accepted for result in drafted.results.values()) > 20


def test_two_requests_of_200_tokens_finish_in_a_pool_of_256(load, tiny_model):
    engine = driver(tiny_model, load(tiny_model, cells=256), load(tiny_model, cells=256))
    engine.run(
        *(job(name, [1] + [n] * 19, 180, ignore_eos=True) for n, name in ((50, "a"), (60, "b")))
    )
    for result in engine.results.values():
        assert (len(result.ids), result.ending.reason) == (180, "length")
        assert result.ending.timings.accepted > 0
    assert "paceline_num_preemptions_total 1.0" in engine.engine.metrics.text()


@pytest.mark.parametrize("target_is_padded", [True, False])
def test_a_padded_pair_runs_in_both_directions(load, make_tiny_model, tiny_model, target_is_padded):
    paths = [make_tiny_model(vocab_size=TOKENS + 40), tiny_model][:: 1 if target_is_padded else -1]
    target, draft = map(load, paths)
    last_id = target.vocabulary_size - 1
    request = job("a", [1, 50], ignore_eos=True, logit_bias={last_id: 20.0}, frequency_penalty=2.0)
    result = driver(paths[0], target, draft).run(request)
    assert result.ids == driver(paths[0], target).run(request).ids
    assert last_id in result.ids
    assert result.ending.timings.accepted > 0


def test_the_kv_types_reach_llama_cpp(load, tiny_model):
    def saved_bytes(**types):
        model = load(tiny_model, **types)
        model.decode([Span(0, 0, [7] * 100, 0)])
        return llama_cpp.llama_state_seq_get_size(model._context, 0)

    values = 100 * 2 * 64  # cells, layers, and the width of K or V
    both_f16 = saved_bytes()
    assert both_f16 - saved_bytes(key_type="q8_0") == values * 2 - values * 34 // 32
    assert both_f16 - saved_bytes(value_type="q4_0") == values * 2 - values * 18 // 32


def test_llama_cpps_own_reason_for_a_refusal_is_passed_on(load, tiny_model):
    with pytest.raises(SetupError, match="quantized V cache requires flash_attn"):
        load(tiny_model, value_type="q8_0", flash_attention="off")


def test_placement_settings_reach_llama_cpp(load, tiny_model, monkeypatch):
    seen, load_from_file = [], llama_cpp.llama_model_load_from_file

    def spy(path, params):
        seen.append((params.n_gpu_layers, bool(params.devices), bool(params.tensor_split)))
        return load_from_file(path, params)

    monkeypatch.setattr(llama_cpp, "llama_model_load_from_file", spy)
    model = load(tiny_model, gpu_layers=7, devices=(), tensor_split=(3.0, 1.0))
    assert seen == [(7, True, False)], "with no GPU, a split means nothing"
    assert model.device_names == ["CPU"]
