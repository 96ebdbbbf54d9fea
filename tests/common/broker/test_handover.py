"""How a request passes from one worker to the next, in Redis."""

import pytest

from common.broker.scripts import key
from common.errors import RequestError
from common.protocol.messages import Finished, Tokens, encode
from tests.support.broker import SLOTS, commit
from tests.support.waiting import wait_for

X = Tokens([1], "x")


@pytest.mark.parametrize("finder", ["gateway", "another worker", "gateway after rq"])
def test_a_dead_workers_request_goes_to_the_front_and_the_worker_is_fenced_off(fleet, finder):
    worker = fleet.worker("w", lease=0.5)
    fleet.enqueue("a", "b")
    assert worker.claim(1, []).jobs
    commit(worker, "a", X)
    if finder == "gateway after rq":
        wait_for(lambda: fleet.queue.started_job_registry.count == 0)

    def look():
        fleet.worker("other") if finder == "another worker" else fleet.watch("a")
        return fleet.status("a").state == "queued"

    wait_for(look)
    assert [each.get_status() for each in fleet.queue.get_jobs()] == ["queued", "queued"]
    assert (fleet.queue.job_ids, fleet.queue.failed_job_registry.count) == (["a", "b"], 0)
    assert commit(worker, "a", X, first=2) == ["a"]
    claimed = fleet.worker("other").claim(1, []).jobs["a"]
    assert (claimed.events, claimed.attempt, fleet.status("a").failovers) == ([encode(X)], 2, 1)


def test_a_worker_gets_its_own_request_back_only_once_it_has_dropped_it(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    worker.retire()
    worker.heartbeat(SLOTS, "")
    assert worker.claim(1, ["a"]) == ({}, True)
    assert list(worker.claim(1, []).jobs) == ["a"]
    assert commit(worker, "a", X, attempt=1) == ["a"]  # a call that was held up on its way
    assert fleet.events("a") == []


def test_a_request_that_a_worker_drops_unasked_is_queued_again(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    commit(worker, "a", Tokens([], "held back"), Finished("abort"))
    assert (fleet.events("a"), fleet.status("a").state) == ([], "queued")


def test_a_request_that_kills_workers_fails_and_its_batch_mates_do_not(fleet):
    fleet.enqueue("mate1", "crasher", "mate2")
    batches, survivor, held = [], fleet.worker("survivor"), []
    survivor.is_draining = True  # so that no job is left to it as the less busy one
    survivor.heartbeat(SLOTS, "")
    for number in range(20):
        worker = fleet.worker(f"w{number}")
        batch = list(worker.claim(4, []).jobs)
        if "crasher" in batch:
            batches.append(len(batch))
            worker.retire(has_failed=True)
        held += [] if "crasher" in batch else batch
    assert batches == [3, 3, 1, 1]
    assert [(each.code, each.message[:12]) for each in fleet.events("crasher")] == [
        ("worker_lost", "Every worker")
    ]
    assert sorted(held) == ["mate1", "mate2"]


def test_a_quarantined_request_runs_alone_until_it_produces_a_token(fleet):
    fleet.enqueue("quarantined")
    for name in "ab":
        worker = fleet.worker(name)
        worker.claim(1, [])
        worker.retire(has_failed=True)
    fleet.enqueue("new")
    worker = fleet.worker("w")
    assert list(worker.claim(2, []).jobs) == ["quarantined"]
    assert worker.claim(1, ["quarantined"]).jobs == {}
    commit(worker, "quarantined", X, attempt=3)
    assert list(worker.claim(1, ["quarantined"]).jobs) == ["new"]


@pytest.mark.parametrize(("has_failed", "attempts"), [(True, 10), (False, 15)])
def test_a_request_that_gains_tokens_outlives_many_deaths_and_any_drains(
    fleet, has_failed, attempts
):
    fleet.enqueue("a")
    for attempt in range(1, 16):
        worker = fleet.worker(f"w{attempt}")
        if worker.claim(1, []).jobs:
            commit(worker, "a", X, first=attempt, attempt=attempt)
        worker.retire(has_failed=has_failed)
    assert fleet.status("a").completion_tokens == attempts


def test_nothing_is_handed_over_while_a_worker_of_release_0_1_could_claim_it(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    fleet.worker("old")
    fleet.redis.hdel(key("report", "old"), "role")
    worker.is_draining = True
    assert not worker.heartbeat(SLOTS, "").has_successor
    worker.retire()
    assert [event.code for event in fleet.events("a")] == ["worker_lost"]


def test_a_request_that_gains_a_token_before_each_crash_fails_alone(fleet):
    fleet.enqueue("mate", "crasher")
    survivor = None
    for number in range(12):
        worker = fleet.worker(f"w{number}")
        wait_for(lambda worker=worker: worker.claim(2, []).jobs or not fleet.queue.count)
        jobs = worker.claim(2, []).jobs
        for name, job in jobs.items():
            commit(worker, name, X, first=len(job.events) + 1, attempt=job.attempt)
        if list(jobs) == ["mate"]:
            survivor = worker
        else:
            worker.retire(has_failed=True)
    assert fleet.events("crasher")[-1].code == "worker_lost"
    assert (fleet.status("mate").state, fleet.status("mate").worker) == ("running", survivor.name)


def test_a_draining_worker_takes_what_another_hands_over_and_nothing_new(fleet):
    first, second = fleet.worker("first"), fleet.worker("second")
    fleet.enqueue("begun", "new")
    assert list(first.claim(1, []).jobs) == ["begun"]
    first.retire()
    second.is_draining = True
    assert list(second.claim(2, []).jobs) == ["begun"]


def test_a_grace_that_ran_out_while_redis_was_down_is_renewed_once(fleet):
    fleet.enqueue("a", reader_grace=30)
    fleet.run(fleet.gateway.leave(["a"], fleet.reader))
    for state in ("queued", "finished"):
        fleet.redis.zincrby("paceline:unread", -60, "a")
        fleet.worker("w")
        assert fleet.status("a").state == state


def test_a_request_has_only_so_many_readers(fleet):
    fleet.enqueue("a")
    readers = [fleet.gateway.new_reader() for _ in range(16)]
    for reader in [*readers[:15], readers[0]]:
        assert fleet.run(fleet.gateway.follow("a", reader)).state == "queued"
    with pytest.raises(RequestError, match="16 readers"):
        fleet.run(fleet.gateway.follow("a", readers[15]))
