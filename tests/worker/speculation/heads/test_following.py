"""A head's cells and hidden states follow the target's, whatever the cache does with those."""

import random

import pytest

from tests.support.scripted import ScriptedModel, babble, job, right_sometimes
from tests.support.scripted_head import KINDS, HeadRig
from tests.worker.kv.traffic import POOL_CELLS, audit, count_calls
from tests.worker.speculation.heads.greedy_traffic import GreedyTraffic
from worker.config import Caching
from worker.kv.pool import KvPool

CACHING = Caching(is_on=True, host_bytes=10**6)


def alone(request):
    context = list(request.prompt)
    for _ in range(min(request.max_tokens, POOL_CELLS - len(context))):
        context.append(int(babble(context).argmax()))
    return context[len(request.prompt) :]


def assert_cells_are_exact(rig, sequence):
    """Every token but the backlog has its cell, made from the right state."""
    head, track = rig.head, rig.follower.tracks.get(sequence.id)
    cells = head.memory.held[sequence.id][: sequence.length]
    assert len(cells) == min(track.written if track else sequence.length, sequence.length)
    for at, cell in enumerate(cells):
        assert (cell.position, cell.token) == (at, sequence.tokens[at])
    for at in {0, *range(len(cells) - 1, 0, -7)} if cells else ():
        assert head.contexts[cells[at].state] == tuple(sequence.tokens[: at + 1 - head.lag])


@pytest.mark.slow
@pytest.mark.parametrize("states", [None, (3, 4)], ids=["attention", "recurrent"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_right_head_is_never_wrong_under_random_traffic(kind, states, monkeypatch):
    target = ScriptedModel(babble, cells=POOL_CELLS, ids=10, states=states)
    rig = HeadRig(kind, target=target, caching=CACHING)
    calls = count_calls(monkeypatch, KvPool, "fork", "restore")

    def check():
        for sequence in audit(rig.parts.target, rig.engine) if rig.head.memory else ():
            assert_cells_are_exact(rig, sequence)
        assert not rig.head.memory or rig.head.memory.used <= target.used_cells + 4

    traffic = GreedyTraffic(rig, seed=len(kind) + bool(states), slots=4)
    traffic.run(350, check)
    traffic.assert_texts(alone)
    timings = [result.ending.timings for result in rig.results.values()]
    assert sum(each.accepted for each in timings) == sum(each.proposed for each in timings) > 300
    assert len(calls) == 2
    assert "paceline_num_preemptions_total 0.0" not in rig.engine.metrics.text()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_head_that_is_switched_at_random_keeps_within_its_cells(seed, monkeypatch):
    """Drafts are rejected, chunks are shifted, and lookup drafts too. Memories check each call."""
    target = ScriptedModel(babble, cells=POOL_CELLS, ids=(8, 256)[seed % 2])
    caching = Caching(is_on=True, host_bytes=10**6, min_reused_chunk=8)
    kind, draw = list(KINDS)[seed % 3], random.Random(seed)
    rig = HeadRig(
        kind, right_sometimes(babble, 0.8), target=target, speculate="auto", caching=caching
    )
    calls = count_calls(monkeypatch, KvPool, "fork", "splice", "restore")

    def review(payoff, step_seconds):
        payoff.is_worth_it ^= draw.random() < (0.01 if payoff.is_worth_it else 0.1)

    def check():
        sequences = audit(rig.parts.target, rig.engine)
        assert set(rig.follower.tracks) <= {each.id for each in sequences}
        if memory := rig.head.memory:
            assert memory.used <= target.used_cells + 4
            assert not any(memory.held[free] for free in rig.parts.target.pool._free_ids)

    monkeypatch.setattr("worker.speculation.heads.payoff.Payoff.review", review)
    traffic = GreedyTraffic(rig, seed, slots=4)
    traffic.run(450, check)
    traffic.assert_texts(alone)
    assert len(calls) == 3
    assert sum(result.ending.timings.accepted for result in rig.results.values()) > 100


@pytest.mark.parametrize(("kind", "cached"), [("chain", 29), ("block", 30), ("shared", 30)])
def test_only_a_chain_head_has_a_prefixs_last_token_computed_again(kind, cached):
    rig = HeadRig(kind, caching=CACHING)
    rig.run(job("first", b"s" * 30 + b"one"))
    timings = rig.run(job("second", b"s" * 30 + b"two")).ending.timings
    assert timings.cached == cached
    assert timings.accepted == timings.proposed > 20


def test_a_next_turn_starts_from_the_state_that_was_kept():
    rig = HeadRig("chain", caching=CACHING)
    text = [*b"hello", *rig.run(job("first", b"hello", 9)).ids]
    assert rig.run(job("second", [*text, *b"more"])).ending.timings.cached == len(text) - 1
    assert_cells_are_exact(rig, rig.parts.target.cached[-1])


@pytest.mark.parametrize("kind", ["chain", "block"])
def test_a_head_goes_on_without_the_tokens_that_it_missed(kind):
    rig = HeadRig(kind)
    rig.admit(job(max_tokens=60))
    rig.step(3)
    rig.follower.switch(False)
    passes, seen = len(rig.head.passes), rig.parts.target.running[0].length
    rig.step(5)
    assert len(rig.head.passes) == passes
    rig.follower.switch(True)
    missed = rig.parts.target.running[0].length
    rig.step(3)
    positions = [cell.position for cell in rig.head.memory.held[0]]
    assert positions[: seen + 3] == [*range(seen), *range(missed, missed + 3)]
    rig.run()
    timings = rig.results["a"].ending.timings
    assert timings.accepted == timings.proposed > 35


def test_nan_in_the_target_clears_the_head_too():
    def script(context):
        return babble(context) * (float("nan") if ord("!") in context else 1)

    rig = HeadRig("chain", target=ScriptedModel(script), caching=CACHING)
    clears, clear = [], rig.head.memory.clear
    rig.head.memory.clear = lambda zeroes: (clears.append(zeroes), clear())
    rig.admit(job("good"))
    rig.step(3)
    rig.run(job("bad", b"x!"))
    timings = rig.results["good"].ending.timings
    assert rig.results["good"].ids == alone(job())
    assert timings.accepted == timings.proposed > 20
    assert clears == [True] * len(clears) != []
