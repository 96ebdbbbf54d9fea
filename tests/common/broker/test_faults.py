"""Workers that fail: the notes that they leave, and where their requests go."""

import pytest
from msgspec.structs import replace

from common.broker.scripts import KEYS
from common.broker.worker_side import WorkerBroker, record_fault
from common.protocol.messages import (
    Declined,
    Failed,
    Logprob,
    Progress,
    Tokens,
    Weights,
    WorkerFault,
)
from tests.support.broker import CARD, SLOTS, commit
from tests.support.scripted import job
from tests.support.waiting import wait_for

X, NAN = Tokens([1], "x"), Declined("worker_error", "NaN")
Q8, Q4, OTHER = Weights("q8", "m", "8"), Weights("q4", "m", "4"), Weights("other", "o", "o")


def join(fleet, name, weights=Q8):
    worker = WorkerBroker(fleet.redis, name, CARD, 30.0, weights)
    worker.heartbeat(SLOTS, "")
    return worker


def take(worker, request_id="a"):
    """Claims a request, once it is no longer left to a peer, and returns its attempt."""
    return wait_for(lambda: worker.claim(1, []).jobs.get(request_id)).attempt


def begin(fleet, weights=Q8):
    """Starts the reply "a" on a worker that it returns."""
    first = join(fleet, "first", weights)
    fleet.enqueue("a")
    take(first)
    commit(first, "a", X)
    return first


def test_the_fleet_shows_the_latest_faults_until_they_expire(fleet):
    faults = [WorkerFault(f"w{number}", "model", "damaged") for number in range(70)]
    for fault in faults:
        record_fault(fleet.redis, fault)
    assert fleet.run(fleet.gateway.fleet()).faults == faults[-64:]
    assert 0 < fleet.redis.ttl(KEYS["faults"]) <= 300


def test_a_declined_request_goes_to_another_worker_and_blames_the_first_if_it_is_served(fleet):
    first, second = begin(fleet), join(fleet, "second")
    for _ in range(2):  # a commit may be repeated
        commit(first, "a", X, NAN, first=2)
    assert (fleet.events("a"), first.claim(1, []).jobs) == ([X, X], {})
    assert first.heartbeat(SLOTS, "").served_elsewhere == 0
    commit(second, "a", X, first=3, attempt=take(second))
    assert [first.heartbeat(SLOTS, "").served_elsewhere for _ in range(2)] == [1, 1]


def test_a_request_that_only_another_quantization_can_serve_blames_nobody(fleet):
    first, second = begin(fleet), join(fleet, "second", Q4)
    commit(first, "a", NAN, first=2)
    commit(second, "a", X, first=2, attempt=take(second))
    assert first.heartbeat(SLOTS, "").served_elsewhere == 0


@pytest.mark.parametrize(("count", "tries"), [(1, 1), (2, 2), (5, 3)])
def test_a_request_that_fails_everywhere_fails_alone(fleet, count, tries):
    workers = [join(fleet, f"w{number}") for number in range(count)]
    fleet.enqueue("a")
    for worker in workers[:tries]:
        commit(worker, "a", NAN, attempt=take(worker))
    assert (fleet.events("a"), fleet.status("a").outcome) == ([Failed(NAN.code, "NaN")], "error")
    assert not any(worker.heartbeat(SLOTS, "").served_elsewhere for worker in workers)


def test_a_begun_reply_never_goes_to_another_model_and_blocks_no_job(fleet):
    first, other = begin(fleet), join(fleet, "other", OTHER)
    first.is_draining = True
    assert not first.heartbeat(SLOTS, "").has_successor
    first.retire()
    fleet.enqueue("b")
    assert list(other.claim(2, []).jobs) == ["b"]
    other.heartbeat(SLOTS, "")
    assert fleet.status("a").state == "queued"
    other.patience_seconds = 0
    other.heartbeat(SLOTS, "")
    assert "another model or adapter" in fleet.events("a")[-1].message


def test_a_reply_with_no_token_goes_to_any_model(fleet):
    first = join(fleet, "first")
    fleet.enqueue("a")
    take(first)
    commit(first, "a", Tokens([], "", progress=Progress(9, 0, 4, 1)))
    first.retire()
    assert list(join(fleet, "other", OTHER).claim(1, []).jobs) == ["a"]


def test_a_prompt_that_one_model_began_to_score_goes_to_no_other(fleet):
    first = join(fleet, "first")
    fleet.reserve("a")
    fleet.submit(replace(job("a"), scores_prompt=True, logprobs=0))
    take(first)
    commit(first, "a", Tokens([], "", prompt_logprobs=[Logprob(1, b"x", 0.0, [])]))
    first.retire()
    assert join(fleet, "other", OTHER).claim(1, []).jobs == {}
    assert take(join(fleet, "same")) == 2


def test_a_begun_reply_prefers_the_same_weights_and_then_takes_another_quantization(fleet):
    first, same, q4 = begin(fleet), join(fleet, "same"), join(fleet, "q4", Q4)
    first.retire()
    assert q4.claim(1, []).jobs == {}
    assert list(same.claim(1, []).jobs) == ["a"]
    same.retire()
    join(fleet, "frozen")
    assert take(q4) == 3


@pytest.mark.parametrize(("before", "after"), [(None, Q8), (Q8, None)])
def test_a_reply_fails_over_to_and_from_a_worker_that_publishes_no_weights(fleet, before, after):
    begin(fleet, before).retire()
    assert list(join(fleet, "next", after).claim(1, []).jobs) == ["a"]


def test_a_worker_is_told_once_of_other_weights_under_its_name(fleet):
    for name, weights in (("a", Q8), ("b", Q4), ("c", OTHER), ("d", None)):
        join(fleet, name, weights)
    worker = WorkerBroker(fleet.redis, "new", CARD, 30.0, Q8)
    told = [worker.heartbeat(SLOTS, "").other_weights for _ in range(2)]
    assert told == [{"q4": True, "other": False}, {}]
