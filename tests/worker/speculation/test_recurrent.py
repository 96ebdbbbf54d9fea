"""Recurrent targets and draft models, on a scripted memory that has llama.cpp's hazards."""

from functools import partial

import pytest
from msgspec.structs import replace

from tests.support.processes import metric_total
from tests.support.scripted import (
    Rig,
    ScriptedModel,
    always_wrong,
    babble,
    cpu_cost,
    flat_cost,
    job,
    perfect,
    right_sometimes,
)
from tests.worker.kv.traffic import POOL_CELLS, Traffic, audit, count_calls
from worker.config import Caching
from worker.costs.curve import CostCurve
from worker.engine import step_plan
from worker.kv.pool import KvPool
from worker.sampling.grammar import Constraint
from worker.speculation.planning.planner import EqualFixedPlanner, FixedPlanner

HYBRID, NO_ROLLBACK = (3, 0), (0, 4)  # the longest rollback, and the checkpoints
USUALLY = right_sometimes(babble, 0.8)


@pytest.fixture(autouse=True)
def few_knots(monkeypatch):
    """A curve with a knot for each batch size takes most of a test's time to update."""

    def curve(model):
        sizes = 1, 2, 4, 5, 8, 9, 12, 13, 16, 32, model.max_batch_size
        return CostCurve({size: model.cost(size) for size in sizes}, model.max_batch_size)

    monkeypatch.setattr(ScriptedModel, "curve", property(curve))


def lengths(model):
    return [[len(span.tokens) for span in spans] for spans in model.passes]


def four_jobs(max_tokens=40, **options):
    return [job(name, name.encode() * 5, max_tokens, **options) for name in "abcd"]


def run_checked(rig, jobs):
    rig.run(*jobs)
    for each in jobs:
        assert rig.results[each.id].ids == Rig().run(each).ids
    return rig


def seconds(jobs, **options):
    (rig := Rig(**options)).run(*jobs)
    return rig.clock.now


@pytest.mark.parametrize("speculate", [3, "auto"])
def test_four_slots_verify_drafts_of_one_length_in_one_pass(speculate):
    rig = Rig(draft=USUALLY, states=HYBRID, speculate=speculate, cost=flat_cost)
    passes = lengths(run_checked(rig, four_jobs()).target)
    assert all(len(set(each)) == 1 for each in passes)
    assert passes.count([4] * 4) >= 8
    assert all(result.ending.timings.accepted > 15 for result in rig.results.values())


@pytest.mark.parametrize("speculate", [3, "auto"])
@pytest.mark.parametrize("reason", ["near max_tokens", "no proposal", "grammar"])
def test_a_slot_that_cannot_draft_is_padded_and_stops_no_other(reason, speculate, monkeypatch):
    def draft(context):  # it has no idea how the odd request goes on
        return perfect(babble)(context) if context[0] != ord("x") else 0 * babble(context)

    odd = job("odd", b"xxxxx", 2 if reason == "near max_tokens" else 12)
    options = {"min_confidence": 0.5} if reason == "no proposal" else {}
    if reason == "grammar":
        never = property(lambda _: False, lambda *_: None)
        monkeypatch.setattr(Constraint, "allows_drafts", never, raising=False)
        odd = replace(odd, grammar="start: /[a-z]+/", shows_tags=True)
    rig = Rig(draft=draft, states=HYBRID, speculate=speculate, cost=flat_cost, **options)
    run_checked(rig, [odd, *four_jobs(100)[:3]])
    assert rig.results["odd"].ending.timings.proposed == 0
    assert lengths(rig.target)[1] == [4] * 4


def test_padding_never_preempts_a_request_in_a_pool_that_is_nearly_full():
    rig = run_checked(Rig(draft=USUALLY, states=HYBRID, speculate=3, cells=180), four_jobs())
    assert "paceline_num_preemptions_total 0.0" in rig.engine.metrics.text()


@pytest.mark.parametrize(("cost", "is_drafted"), [(flat_cost, True), (cpu_cost, False)])
def test_one_slots_draft_is_verified_only_if_it_pays_for_the_padding(cost, is_drafted):
    jobs = four_jobs()
    jobs[0] = replace(jobs[0], prediction=Rig().run(jobs[0]).ids)
    rig = run_checked(Rig(states=HYBRID, speculate="auto", cost=cost), jobs)
    assert (rig.results["a"].ending.timings.accepted > 10) == is_drafted


@pytest.mark.parametrize(
    ("states", "cost", "clients", "share"),
    [
        (HYBRID, flat_cost, 4, 0.6),
        (HYBRID, cpu_cost, 4, 0.3),
        ((3, 1), flat_cost, 1, 0.95),
        (NO_ROLLBACK, flat_cost, 1, 0.9),
        (NO_ROLLBACK, flat_cost, 4, 0.95),
        (NO_ROLLBACK, cpu_cost, 4, 0.3),
    ],
)
def test_auto_is_about_level_with_the_best_fixed_length(states, cost, clients, share):
    jobs, draft = four_jobs(100)[:clients], right_sometimes(babble, share)
    options = {"states": states, "cost": cost}
    fixed = [seconds(jobs, draft=draft, speculate=n, **options) for n in (1, 3)]
    best = min(seconds(jobs, **options), *fixed)
    assert seconds(jobs, draft=draft, speculate="auto", **options) < 1.1 * best


@pytest.mark.parametrize("states", [(3, 1), NO_ROLLBACK])
def test_a_likely_draft_goes_beyond_the_rollback_states_and_a_rejection_is_run_again(states):
    reply = Rig().run(job(max_tokens=120)).ids
    edited = [*reply[:60], ord("#"), *reply[61:]]
    rig = Rig(states=states, speculate="auto", cost=flat_cost)
    run_checked(rig, [job(max_tokens=120, prediction=edited)])
    starts = [spans[0].position for spans in rig.target.passes]
    assert len(starts) < 20
    assert len(set(starts)) < len(starts)


@pytest.mark.parametrize(("draft", "length"), [(always_wrong, 4), (perfect(babble), 9)])
def test_no_checkpoint_is_taken_of_a_state_that_was_just_rolled_back(draft, length):
    """llama.cpp cannot share such a state, so it would be saved and restored."""
    rig = Rig(draft=draft, states=(3, 1), speculate=8)
    rig.admit(*four_jobs()[:2])
    rig.step(3)
    rig.cancel("b")
    rig.step()
    assert lengths(rig.target)[-2:] == [[4, 4], [length]]


def test_a_replay_comes_at_once_so_that_all_slots_verify_together():
    rig = Rig(draft=USUALLY, states=NO_ROLLBACK, speculate=3)
    rig.admit(*four_jobs(100))
    rig.step(24)
    verified = [spans for spans in rig.target.passes if spans[0].outputs > 1]
    assert 8 <= len(verified) < 18
    assert {len(spans) for spans in verified} == {4}


def test_a_prompt_has_a_turn_after_each_draft_though_all_are_replayed():
    rig = Rig(draft=always_wrong, states=NO_ROLLBACK, speculate=3)
    rig.admit(*four_jobs(100)[:2])
    rig.step(3)
    rig.admit(job("long", b"x" * 2000, 5, is_background=True))
    rig.step(9)
    assert [each[0] if len(each) == 2 else "prompt" for each in lengths(rig.target)[3:]] == [
        *(4, 2, "prompt") * 3
    ]


def test_a_replay_counts_as_the_replys_time_and_not_as_a_prompt():
    rig = Rig(draft=always_wrong, states=NO_ROLLBACK, speculate=3, cost=flat_cost)
    rig.admit(*four_jobs(20))
    rig.step()
    started_at = rig.clock.now
    while not rig.engine.is_idle:
        assert "prompt" not in [slot.state for slot in rig.engine.report()]
        rig.step()
    total = partial(metric_total, rig.engine.metrics.text())
    assert total("prompt_tokens_total") == 4 * 5
    assert total("decode_seconds_total") == pytest.approx(rig.clock.now - started_at)
    assert total("plain_decode_seconds_total") == pytest.approx(19 * flat_cost(4), rel=0.1)


def test_prompts_and_replies_take_turns_and_lose_no_time_by_it(monkeypatch):
    def run():
        rig = Rig(states=HYBRID)
        rig.admit(*four_jobs()[:2])
        rig.step(2)
        return run_checked(rig, [job("long", b"x" * 200, 5), job("short", b"y" * 50, 5)])

    apart = run()
    is_prompt = [max(each) > 1 for each in lengths(apart.target)[2:]]
    last = len(is_prompt) - is_prompt[::-1].index(True)
    assert is_prompt[:last] == [False, True] * (last // 2)
    monkeypatch.setattr(step_plan, "_go_apart", lambda *_: False)
    assert apart.clock.now <= run().clock.now


def test_drafts_of_unequal_lengths_would_change_the_text(monkeypatch):
    """So the scripted memory has llama.cpp's hazard, and the tests here can fail."""
    to_verify = FixedPlanner.to_verify

    def first_is_shorter(planner):
        first, *others = to_verify(planner)
        return [min(first, 1), *others]

    monkeypatch.setattr(EqualFixedPlanner, "to_verify", first_is_shorter)
    rig = Rig(draft=always_wrong, states=HYBRID, speculate=2)
    gone, *jobs = four_jobs()
    rig.admit(gone, *jobs[:2])
    rig.step()
    rig.cancel(gone.id)
    rig.run(jobs[2])  # its state takes the place before the oldest request's
    is_right = [rig.results[each.id].ids == Rig().run(each).ids for each in jobs]
    assert is_right == [False, True, True]


@pytest.mark.parametrize(("checkpoints", "longest_lag"), [(4, 5), (16, 2)])
def test_a_recurrent_draft_model_drafts_what_one_with_cells_would(checkpoints, longest_lag):
    plain = run_checked(Rig(draft=USUALLY), four_jobs())
    rig = run_checked(Rig(draft=USUALLY, draft_states=(0, checkpoints)), four_jobs())
    assert lengths(rig.target) == lengths(plain.target)
    assert 1 < max(map(max, lengths(rig.draft)[1:])) <= longest_lag


def test_a_recurrent_draft_model_prefills_little_of_a_prompt_that_comes_again():
    rig = Rig(draft=USUALLY, draft_states=(0, 4), caching=Caching(is_on=True))
    run_checked(rig, [job("first", range(200))])
    rig.draft.passes.clear()
    run_checked(rig, [job("again", range(200))])
    assert lengths(rig.draft)[0] == [9]


def test_the_curve_learns_what_states_and_micro_batches_cost():
    rig = Rig(draft=USUALLY, states=HYBRID, speculate="auto", cost=flat_cost)

    def copy_states():
        spans = lengths(rig.target)[-1]
        rig.clock.now += 0.004 * (len(spans) + sum(min(each, 4) for each in spans) - 2)

    rig.target.during_pass = copy_states
    for number in range(12):
        jobs = four_jobs(30)[: 1 + number % 4]
        rig.run(
            *(replace(j, id=f"{number}{j.id}", prompt=j.prompt[n:]) for n, j in enumerate(jobs))
        )
    costs = rig.parts.target.pool.costs
    for slots in (1, 4):
        expected = flat_cost(4 * slots) + 0.004 * (5 * slots - 2)
        seconds = costs.seconds(4 * slots) + costs.attention_seconds([20] * slots, 4)
        assert seconds - costs.graph_reuse_seconds == pytest.approx(expected, rel=0.08)
    assert costs.state_seconds(4, 4) > 0.03


class AwkwardTraffic(Traffic):
    """Its replies end inside a draft, follow a grammar, or are choices of one request."""

    def _request(self):
        draw, request = self._random, super()._request()
        if self.requests and draw.random() < 0.3:
            last = self.requests[-1]
            sampling = replace(last.sampling, seed=draw.randrange(5))
            return replace(last, id=request.id, family=last.family or last.id, sampling=sampling)
        if draw.random() < 0.4:
            grammar = 'start: /[a-z]{3,9}/ "forced text" /[a-z]{20}/'
            return replace(request, grammar=grammar, shows_tags=True, ignore_eos=False)
        return replace(request, stop=[draw.choice("abcdefgh")])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_under_random_traffic_every_state_is_that_of_its_tokens(seed, monkeypatch):
    states = (HYBRID, (2, 1), NO_ROLLBACK)[seed % 3]
    rig = Rig(
        draft=right_sometimes(babble, 0.9),
        cells=(POOL_CELLS, 2 * POOL_CELLS)[seed % 5 > 0],
        ids=(5, 10)[seed // 3],
        cost=flat_cost,
        states=states,
        draft_states=(None, (0, 4), (0, 12))[seed // 2],
        speculate=(3, "auto")[seed % 2],
        caching=Caching(is_on=True, host_bytes=10**6),
    )
    calls = count_calls(monkeypatch, KvPool, "fork", "restore")

    def check():
        for cache, engine in ((rig.parts.target, rig.engine), (rig.parts.draft, None)):
            pool, memory = cache.pool, cache.pool.model.memory
            assert memory.used == pool.model.cells - pool.empty_cells
            assert not getattr(memory, "checkpoints", None)
            assert all(memory.tokens(each.id) == each.tokens for each in audit(cache, engine))

    traffic = (Traffic, AwkwardTraffic)[seed in (2, 3, 4)](rig, seed, slots=4)
    traffic.run(350, check)
    traffic.assert_texts(lambda request: Rig().run(request).ids)
    verified = [spans for spans in rig.target.passes if any(span.outputs > 1 for span in spans)]
    assert all(len({len(span.tokens) for span in spans}) == 1 for spans in verified)
    assert len(calls) == 2
    if seed % 5:
        assert sum(len(spans) == 4 for spans in verified) >= 3
    else:
        assert "paceline_num_preemptions_total 0.0" not in rig.engine.metrics.text()
