"""Recurrent and hybrid models on llama.cpp itself, with a count of its micro-batches."""

import numpy as np
import pytest

from tests.support.micro_batches import MicroBatches
from tests.support.scripted import Driver, ScriptedModel, babble, build_engine, job
from tests.worker.kv.real_models import VOCABULARY, check_logits
from tests.worker.kv.traffic import Traffic, audit
from worker.backend.protocol import Span
from worker.config import Caching

KINDS = ["delta-net", "hybrid", "mamba2-hybrid", "mamba-hybrid", "recurrent"]


def noisy(model, monkeypatch):
    """Makes a copy of the target a draft model that is wrong after every fifth token id."""
    decode = model.decode

    def sometimes_wrong(spans):
        rows = decode(spans).copy()
        for row in rows:
            row[row.argmax()] -= 100 * (row.argmax() % 5 == 0)
        return rows

    monkeypatch.setattr(model, "decode", sometimes_wrong)
    return model


def replies(target, jobs, draft=None):
    driver = Driver(build_engine(target, draft, speculate=draft and 3, vocabulary=VOCABULARY))
    driver.run(*jobs)
    return [driver.results[each.id] for each in jobs]


@pytest.mark.parametrize("kind", KINDS)
def test_four_requests_verify_their_drafts_in_one_micro_batch(kind, write, open_model, monkeypatch):
    path = write(kind)
    jobs = [job(str(n), range(10 * n + 5, 11 * n + 9), 30, temperature=0) for n in range(4)]
    expected = [replies(open_model(path), [each])[0].ids for each in jobs]
    draft = noisy(open_model(path, checkpoints=8), monkeypatch)
    with MicroBatches(monkeypatch) as seen:
        target = seen.watch(open_model(path, checkpoints=4))

    results = replies(target, jobs, draft)
    assert [result.ids for result in results] == expected
    timings = [result.ending.timings for result in results]
    assert all(0 < each.accepted < each.proposed for each in timings)
    verified = [(spans, sizes) for spans, sizes in seen.passes if spans[0].outputs > 1]
    assert all(sizes == [sum(len(span.tokens) for span in spans)] for spans, sizes in verified)
    together = sum(len(spans) == 4 and sizes == [16] for spans, sizes in verified)
    assert together >= (7 if target.memory.limits.max_rollback else 1)


@pytest.mark.parametrize(("others", "micro_batches"), [(2, [6]), (3, [2, 6])])
@pytest.mark.parametrize("is_scripted", [False, True])
def test_a_later_micro_batch_spoils_a_rollback_in_the_scripted_memory_as_in_llama_cpp(
    is_scripted, others, micro_batches, write, open_model, monkeypatch
):
    with MicroBatches(monkeypatch) as seen:
        real = seen.watch(open_model(write("delta-net")))
    model = ScriptedModel(babble, states=(3, 0)) if is_scripted else real
    expected = model.decode([Span(0, 0, [11] * 4 + [5, 7], 1)]).copy()
    model.memory.truncate(0, 0)

    model.decode([Span(number, 0, [10 + number] * 4, 0) for number in range(3)])
    model.decode([Span(1, 4, [5, 6], 2), *(Span(n, 4, [8] * others, 1) for n in (0, 2))])
    assert is_scripted or seen.passes[-1][1] == micro_batches
    model.memory.truncate(1, 5)
    error = np.abs(model.decode([Span(1, 5, [7], 1)]) - expected).max()
    assert (error < 2e-3) == (len(micro_batches) == 1)


def test_a_model_with_no_attention_takes_one_micro_batch_for_any_ids(
    write, open_model, monkeypatch
):
    with MicroBatches(monkeypatch) as seen:
        model = seen.watch(open_model(write("recurrent")))
    for position, ids in enumerate([(5, 0, 2), (2, 5, 0)]):
        model.decode([Span(sequence, position, [5], 1) for sequence in ids])
    assert [sizes for _, sizes in seen.passes] == [[3], [3]]


@pytest.mark.parametrize(
    ("kind", "window"), [*((kind, None) for kind in KINDS), ("hybrid", 16)], ids=str
)
def test_under_random_traffic_both_models_give_the_logits_of_the_whole_text(
    kind, window, write, open_model, monkeypatch
):
    path, small = (
        write(kind, window=window),
        {"micro_batch_size": 64, "cells": 768, "shifts_cells": False},
    )
    options = small if window else {}
    target = open_model(path, rollback_states=2, checkpoints=2, snapshots=2, **options)
    draft = open_model(path, rollback_states=0, checkpoints=6, **options)
    assert (type(draft.memory).__name__ == "WindowedHybridMemory") == bool(window)
    check_logits(monkeypatch, [target], open_model(path, cells=512), stride=3)
    check_logits(monkeypatch, [draft], open_model(path, cells=512), stride=5)
    caching = Caching(is_on=True, host_bytes=2**22)
    engine = build_engine(target, draft, speculate=4, vocabulary=VOCABULARY, caching=caching)
    sampled = engine._speculator._local[0]._sample

    def sometimes_wrong(proposal, logits):
        drafted = sampled(proposal, logits)
        return drafted._replace(token=drafted.token + (drafted.token % 5 == 0))

    monkeypatch.setattr(engine._speculator._local[0], "_sample", sometimes_wrong)

    def check():
        for sequence in audit(engine._cache, engine):
            assert target.memory.length(sequence.id) == sequence.length

    driver = Driver(engine)
    Traffic(driver, 1, slots=4).run(120, check)
    timings = [result.ending.timings for result in driver.results.values()]
    assert sum(each.accepted for each in timings) > 20
    assert sum(each.proposed - each.accepted for each in timings) > 20


@pytest.mark.parametrize("batch", [4, 5])
def test_a_tiny_micro_batch_shortens_the_rollback_instead_of_aborting(batch, write, open_model):
    model = open_model(write("delta-net"), micro_batch_size=batch)
    model.decode([Span(0, 0, [5] * batch, 1)])
    assert model.memory.limits.max_rollback == batch - 2
