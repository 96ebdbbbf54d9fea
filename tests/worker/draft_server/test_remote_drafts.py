"""A worker and its remote drafters, on scripted models and a fake clock."""

import random
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from common.protocol.drafts import (
    LEASE_SECONDS,
    DrafterMessage,
    Open,
    Progress,
    Run,
    pack,
    read_from_drafter,
)
from tests.support.processes import metric_total
from tests.support.scripted import SIZE, Rig, always_wrong, babble, job, perfect, says
from tests.support.simulated_drafter import RemoteRig
from worker.config import Caching
from worker.draft_server.engine import IDLE_SECONDS

PROMPT = bytes(range(128, 228))
LONG = {"prompt": PROMPT, "max_tokens": 300}


def blurred(context):
    """Like a real draft model: mostly right, unsure when it is not, and then often second best."""
    rng = np.random.default_rng(zlib.crc32(np.array(context, np.int32).tobytes()))
    return babble(context) + rng.normal(0, 1, SIZE).astype(np.float32)


def slow_draft(tokens):
    return 0.016 + 0.001 * tokens


def timed(rig, *jobs):
    start = rig.clock.now
    return rig.run(*jobs).ids, rig.clock.now - start


def metric(rig, name, **labels):
    return metric_total(rig.engine.metrics.text(), name, **labels)


def accepted(rig):
    return metric(rig, "spec_decode_num_accepted_tokens_total", drafter="remote_drafter")


def waited(rig):
    return metric(rig, "remote_draft_wait_seconds_total")


@pytest.fixture(scope="module")
def alone():
    """The ids and the time of a worker with no draft model."""
    return timed(Rig(speculate="auto"), job(**LONG))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_k": 20, "seed": 5}])
def test_remote_draft_tokens_are_accepted_and_change_no_text(sampling):
    request = job(**LONG, frequency_penalty=0.1, logit_bias={ord("e"): -5}, **sampling)
    rig = RemoteRig()
    rig.add(babble)
    assert rig.run(request).ids == Rig().run(request).ids
    verified = metric(rig, "spec_decode_num_draft_tokens_total", drafter="remote_drafter")
    assert accepted(rig) == verified > 150  # it has the same noise, bias and penalties


def test_drafting_ahead_beats_the_same_model_in_the_worker(alone):
    local = Rig(draft=blurred, speculate="auto", draft_cost=slow_draft)
    remote = RemoteRig()
    remote.add(blurred, cost=slow_draft)
    ids, seconds = timed(remote, job(**LONG))
    assert ids == alone[0]
    assert seconds < 0.9 * timed(local, job(**LONG))[1] < 0.9 * alone[1]


def test_drafts_for_other_outcomes_save_time(monkeypatch):
    def seconds():
        rig = RemoteRig()
        rig.add(blurred, cost=slow_draft, delay=0.01)
        return timed(rig, job(**LONG))[1]

    with_branches = seconds()
    monkeypatch.setattr("worker.draft_server.request.BRANCHES", 1)
    assert with_branches < 0.95 * seconds()


@pytest.mark.parametrize("delay", [0.001, 0.01, 0.05, 0.2, 1.0])
@pytest.mark.parametrize("cost", [slow_draft, lambda tokens: 0.3 * tokens], ids=["quick", "slow"])
def test_no_delay_or_slowness_makes_a_worker_slower(alone, delay, cost):
    rig = RemoteRig()
    rig.add(blurred, delay=delay, cost=cost)
    ids, seconds = timed(rig, job(**LONG))
    assert ids == alone[0]
    assert seconds < 1.02 * alone[1]
    if delay > 0.1:
        assert waited(rig) == 0


@pytest.mark.parametrize("delay", [0.001, 0.01, 0.1])
def test_only_changes_travel_after_the_prompt(delay):
    rig = RemoteRig()
    rig.add(blurred, cost=slow_draft, delay=delay)
    result = rig.run(job(**LONG))
    updates = [update for message in rig.channel.sent for update in message.updates]
    (opening,) = (update for update in updates if isinstance(update, Open))
    told = [token for update in updates if isinstance(update, Progress) for token in update.tokens]
    assert opening.tokens == list(PROMPT)
    assert told == result.ids[: len(told)]
    assert rig.channel.carried_bytes < 400 * result.steps
    assert rig.channel.carried_messages < 3.5 * result.steps


def test_a_frozen_drafter_costs_one_short_wait_and_is_used_again_when_it_thaws():
    rig = RemoteRig()
    drafter = rig.add(blurred)
    rig.admit(job(**LONG))
    rig.step(20)
    drafter.is_frozen, before = True, waited(rig)
    rig.step(60)
    assert waited(rig) - before < 0.05
    assert rig.clock.now - drafter.engine._requests["worker", 0].heard_at > LEASE_SECONDS
    drafter.is_frozen, before = False, accepted(rig)
    rig.run()
    assert accepted(rig) - before > 50
    assert rig.results["a"].ids == Rig().run(job(**LONG)).ids


def test_a_request_moves_to_another_drafter_when_its_own_dies(alone):
    rig = RemoteRig()
    rig.add(blurred, "first")
    rig.admit(job(**LONG))
    rig.step(10)
    del rig.channel.drafters["first"]
    second = rig.add(blurred, "second")
    rig.run()
    assert second.engine.drafted > 100
    assert rig.results["a"].ids == alone[0]


def test_a_lost_message_is_made_good(alone):
    rig = RemoteRig()
    rig.add(blurred)
    rig.channel.is_lost = lambda message: len(rig.channel.sent) in (1, 30)
    assert rig.run(job(**LONG)).ids == alone[0]
    assert (
        sum(isinstance(update, Open) for each in rig.channel.sent for update in each.updates) == 3
    )
    assert accepted(rig) > 100


def garbled(change):
    def tamper(message):
        if isinstance(message, DrafterMessage):
            return replace(message, runs=[replace(run, **change(run)) for run in message.runs])
        return message

    return tamper


GARBLINGS = {
    "out of range": lambda run: {"tokens": [SIZE + token for token in run.tokens]},
    "negative": lambda run: {"tokens": [-1 for _ in run.tokens]},
    "huge": lambda run: {"tokens": [2**40 for _ in run.tokens]},
    "stale": lambda run: {"length": max(run.length - 3, 0)},
    "another text": lambda run: {"digest": run.digest + 1},
    "another request": lambda run: {"handle": run.handle + 1},
    "no confidences": lambda run: {"confidences": b""},
    "wrong and sure": lambda run: {"tokens": [35] * 50, "confidences": b"\xff" * 50},
}


@pytest.mark.parametrize("garbling", GARBLINGS)
def test_a_garbling_drafter_costs_only_the_speed_up(alone, garbling):
    rig = RemoteRig()
    rig.add(blurred).tamper = garbled(GARBLINGS[garbling])
    ids, seconds = timed(rig, job(**LONG))
    assert ids == alone[0]
    assert accepted(rig) == 0
    assert seconds < 1.03 * alone[1]


def test_a_drafter_that_is_sure_and_wrong_does_not_drown_lookup():
    text = list(random.Random(1).randbytes(400))
    request, script = job(prompt=text, max_tokens=400), says(text, len(text))
    rig = RemoteRig(script)
    rig.add(always_wrong)
    assert timed(rig, request)[1] < 1.1 * timed(Rig(script, speculate="auto"), request)[1]


_RUNS = st.builds(
    Run,
    handle=st.integers(0, 1),
    length=st.integers(0, 130),
    digest=st.integers(-(2**63), 2**63 - 1),
    tokens=st.lists(st.integers(-1, 300), max_size=4),
    confidences=st.binary(max_size=4),
)
_MESSAGES = st.builds(
    DrafterMessage, st.just("drafter"), st.floats(), st.lists(_RUNS), st.lists(st.integers(0, 2))
)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(_MESSAGES.map(pack) | st.binary(), max_size=8))
def test_no_message_changes_the_text(alone, messages):
    rig = RemoteRig()
    drafter = rig.add(blurred)
    rig.admit(job(prompt=PROMPT, max_tokens=60))
    for data in messages:
        rig.step()
        drafter.outgoing.append((rig.clock.now, data))
    rig.run()
    assert rig.results["a"].ids == alone[0][:60]


def test_a_drafter_of_another_version_is_not_heard():
    report = RemoteRig().add(blurred).engine.report([], {}, 0.0)
    assert read_from_drafter(pack(report)) == report
    assert read_from_drafter(pack(replace(report, version=2))) is None


def four_jobs(max_tokens=60):
    return [job(name, prompt=PROMPT + name.encode(), max_tokens=max_tokens) for name in "abcd"]


def test_one_pass_drafts_for_all_requests():
    rig, plain = RemoteRig(), Rig()
    drafter = rig.add(lambda context: perfect(babble)(context))
    for each in (rig, plain):
        each.run(*four_jobs(120))  # long enough to overlap, though their prefills come in turn
    assert [rig.results[n].ids for n in "abcd"] == [plain.results[n].ids for n in "abcd"]
    assert sum(len(spans) >= 4 for spans in drafter.model.passes) > len(drafter.model.passes) / 2


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [2, 2]),
        ({"delay": 0.1}, [4, 0]),
        ({"cost": lambda tokens: 0.015 + 0.008 * tokens}, [3, 1]),
    ],
    ids=["alike", "far", "slower"],
)
def test_drafters_share_requests_by_speed_and_load(options, shares):
    rig = RemoteRig()
    drafters = [rig.add(blurred, "first"), rig.add(blurred, "second", **options)]
    rig.admit(*four_jobs())
    rig.step(8)
    assert [drafter.engine.requests for drafter in drafters] == shares


@pytest.mark.parametrize("garbling", ["wrong and sure", "out of range", "another text"])
def test_a_useless_drafter_loses_its_requests_to_a_good_one(garbling):
    rig = RemoteRig()
    bad, good = rig.add(blurred, "bad"), rig.add(blurred, "good", delay=0.005)
    bad.tamper = garbled(GARBLINGS[garbling])
    rig.admit(job(**LONG))
    rig.step(2)
    assert (bad.engine.requests, good.engine.requests) == (1, 0)
    rig.step(90)
    assert (bad.engine.requests, good.engine.requests) == (0, 1)


def test_a_request_that_one_drafter_has_no_room_for_goes_to_another():
    rig = RemoteRig()
    near, far = rig.add(blurred, "near", cells=260), rig.add(blurred, "far", delay=0.02)
    rig.admit(*four_jobs()[:2])
    rig.step(10)
    assert (near.engine.requests, far.engine.requests) == (1, 1)


def test_a_hiccup_is_forgiven():
    rig = RemoteRig()
    near, _ = rig.add(blurred, "near"), rig.add(blurred, "far", delay=0.03)
    rig.admit(job(**LONG))
    rig.step(10)
    near.is_frozen = True
    rig.step(8)
    rig.cancel("a")
    near.incoming.clear()
    near.is_frozen = False
    rig.idle(2)
    drafted = near.engine.drafted
    rig.run(job("b", prompt=PROMPT))
    assert near.engine.drafted > drafted


def test_no_stamp_can_blow_up_the_round_trip():
    rig = RemoteRig()
    drafter = rig.add(blurred)
    drafter.outgoing += [(rig.clock.now, pack(DrafterMessage("drafter", -float("inf"), [])))] * 5000
    rig.run(job(**LONG))
    assert accepted(rig) > 100


@pytest.mark.parametrize("limit", [{"slots": 2}, {"cells": 260}, {"cells": 50}, {"ids": 8}])
def test_a_drafter_takes_what_it_has_room_for(limit):
    rig, plain = RemoteRig(), Rig()
    drafter = rig.add(blurred, **limit)
    for each in (rig, plain):
        each.run(*[replace(request, max_tokens=150) for request in four_jobs()])
    assert [rig.results[n].ids for n in "abcd"] == [plain.results[n].ids for n in "abcd"]
    assert (drafter.engine.drafted > 0) == (limit != {"cells": 50})


@pytest.mark.parametrize("ending", ["cancel", "dead worker", "lost close"])
def test_a_request_that_ends_frees_the_drafters_cells(ending):
    rig = RemoteRig()
    drafter = rig.add(blurred)
    rig.admit(job(**LONG, scope=None))
    rig.step(5)
    drafter.engine.keep_only({"worker"}, drafter.clock.now)
    assert drafter.model.used_cells > len(PROMPT)
    rig.channel.is_lost = lambda message: ending != "cancel"
    rig.cancel("a")
    rig.idle(IDLE_SECONDS + 1 if ending == "lost close" else 0.1)
    drafter.engine.keep_only(() if ending == "dead worker" else {"worker"}, drafter.clock.now)
    assert (drafter.engine.requests, drafter.model.used_cells) == (0, 0)
    assert drafter.engine.pool.free_ids == drafter.model.memory.limits.sequences


@pytest.mark.parametrize(("scope", "is_reused"), [("one", True), ("another", False)])
def test_a_drafter_prefills_a_prompt_once_within_a_scope(scope, is_reused):
    rig = RemoteRig(caching=Caching(is_on=True))
    drafter = rig.add(blurred)
    rig.run(job(prompt=PROMPT, scope="one"))
    drafter.model.passes.clear()
    rig.run(job("b", prompt=PROMPT + b"more", scope=scope))
    assert drafter.model.passes[-1][0].position > len(PROMPT)
    assert is_reused == all(span.position for spans in drafter.model.passes for span in spans)


@pytest.mark.parametrize("sizes", [(SIZE, SIZE + 20), (SIZE + 20, SIZE)])
def test_padded_vocabularies_work_both_ways(sizes):
    reply = [97, 98, sizes[0] - 1, *range(99, 122)]
    rig = RemoteRig(says(reply, size=sizes[0]), sizes=sizes)
    rig.add(says([97, 98, sizes[1] - 1, *reply[3:]], size=sizes[1]), size=sizes[1])
    assert rig.run(job()).ids[:-1] == reply
    assert accepted(rig) > 10


def test_a_workers_own_draft_model_rests_while_a_remote_one_serves_and_stands_in_after():
    rig = RemoteRig(draft=blurred, draft_cost=slow_draft)
    drafter = rig.add(blurred, cost=slow_draft)
    rig.admit(job(prompt=PROMPT, max_tokens=600))
    rig.step(60)
    assert len(rig.draft.passes) < 20
    drafter.is_frozen = True
    rig.run()
    assert metric(rig, "spec_decode_num_accepted_tokens_total", drafter="draft_model") > 100
