"""The Lua scripts on a real Redis. RQ's own classes read back what the scripts write."""

import subprocess
import sys
import zlib

import msgspec
import pytest
import rq

from common.broker.rq_records import read_job
from common.broker.scripts import key
from common.broker.worker_side import Entry
from common.protocol.messages import Finished, Tokens, encode
from tests.support.broker import CARD, SLOTS, commit
from tests.support.scripted import job
from tests.support.waiting import wait_for


def test_jobs_are_claimed_whole_in_order_and_only_as_far_as_there_is_room(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a", "b", "c")
    jobs = worker.claim(2, []).jobs
    assert [read_job(claimed.data) for claimed in jobs.values()] == [
        job(i, logit_bias={5: 1.5}) for i in "ab"
    ]
    assert (fleet.status("b").worker, fleet.status("c").queue_position) == ("w", 1)


def test_rq_reads_the_queue_the_executions_and_the_worker(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a", "b", "c")
    worker.claim(2, [])

    (waiting,) = fleet.queue.get_jobs()
    assert (waiting.id, waiting.get_status(), waiting.args[0]["prompt"]) == ("c", "queued", [62])
    assert waiting.description == "1 prompt tokens"
    assert sorted(fleet.queue.started_job_registry.get_job_ids()) == ["a", "b"]
    started = fleet.queue.fetch_job("a")
    assert (started.get_status(), started.worker_name) == ("started", "w")
    assert [execution.worker_name for execution in started.get_executions()] == ["w"]

    commit(worker, "a", Finished("stop"))
    (listed,) = rq.Worker.all(queue=fleet.queue)
    assert (listed.name, listed.get_state(), listed.successful_job_count) == ("w", "busy", 1)
    assert fleet.queue.fetch_job("a") is None


def test_rq_info_shows_waiting_jobs_and_workers(fleet, redis_server):
    worker = fleet.worker("w")
    fleet.enqueue("a", "b", "c")
    worker.claim(1, [])
    command = [sys.executable, "-m", "rq.cli", "info", "--raw", "--url", redis_server.url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"queue {CARD.queue} 2, 1 executing" in output
    assert f"busy {CARD.queue}" in output


def test_a_claim_whose_result_was_lost_returns_its_job_again(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a", "b")
    worker.claim(1, [])
    assert list(worker.claim(1, []).jobs) == ["a"]
    assert list(worker.claim(1, ["a"]).jobs) == ["b"]


def test_a_new_job_is_left_to_a_less_busy_worker_but_not_for_long(fleet, monkeypatch):
    busy = fleet.worker("busy")
    fleet.enqueue("a")
    busy.claim(1, [])
    fleet.worker("frozen")
    fleet.enqueue("b")
    with monkeypatch.context() as patch:
        patch.setattr("common.broker.worker_side.BALANCING_SECONDS", 60)
        assert busy.claim(1, ["a"]) == ({}, True)
    assert list(wait_for(lambda: busy.claim(1, ["a"]).jobs)) == ["b"]


def test_replaying_a_commit_is_harmless(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    events = [Tokens([1, 2], 'a \x00 "한" /\\'), Tokens([3], "b"), Finished("stop")]
    for count in (1, 2, 2, 3, 3):
        commit(worker, "a", *events[:count])
    assert fleet.events("a") == events
    assert fleet.status("a").completion_tokens == 3


def test_a_commit_after_a_gap_writes_nothing_and_says_where_redis_is(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    commit(worker, "a", Tokens([1], "x"))
    result = worker.commit([Entry.of("a", 5, Finished("stop"))], {"a": 1}, SLOTS)
    assert (result.behind, result.to_cancel, len(fleet.events("a"))) == ({"a": 1}, [], 1)


def test_a_job_that_release_0_1_queued_is_served_and_published_as_that_expects(fleet):
    data = (
        '["paceline.generate", null, [{"version": 1, "id": "a", "prompt": [62], "max_tokens": 40, '
        '"sampling": {"seed": 3}, "stop": [], "ignore_eos": false, "prediction": [], '
        '"token_origins": false}], {}]'
    )
    record = {"version": 1, "state": "queued", "gateway": "old", "model": CARD.name}
    record |= {"last_event": 0, "prompt_tokens": 1, "queue": CARD.queue, "queued_at": 1}
    fleet.redis.hset(key("request", "a"), mapping=record)
    fleet.redis.hset("rq:job:a", mapping={"data": zlib.compress(data.encode()), "status": "queued"})
    fleet.redis.rpush(fleet.queue.key, "a")
    fleet.enqueue("b")
    worker, events = fleet.worker("w"), [Tokens([1], "x"), Finished("stop")]
    with fleet.redis.pubsub() as subscription:
        subscription.subscribe(key("to_gateway", "old"))
        assert read_job(worker.claim(1, []).jobs["a"].data) == job(seed=3)
        commit(worker, "a", *events)
        _, *messages = (wait_for(subscription.get_message)["data"] for _ in range(3))
    assert messages == [b"a %d %b" % (n, encode(event)) for n, event in enumerate(events, 1)]


def test_a_cancel_reaches_a_worker_that_missed_the_message(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    assert commit(worker, "a") == []
    fleet.run(fleet.gateway.cancel("a"))
    assert commit(worker, "a") == ["a"]


def test_a_request_cancelled_before_it_is_queued_never_is(fleet):
    fleet.reserve("a")
    fleet.run(fleet.gateway.cancel("a"))
    fleet.submit(job("a"))
    assert (fleet.queue.count, fleet.events("a")) == (0, [Finished("abort")])


def test_a_queued_request_fails_once_no_worker_has_come_back(fleet):
    fleet.worker("w", lease=0.1).retire()
    fleet.enqueue("a")
    assert fleet.watch("a", "a") == [0, 0]
    wait_for(lambda: fleet.watch("a", patience=0.1) == [1])
    assert (fleet.events("a")[0].code, fleet.queue.count) == ("no_worker", 0)


def test_a_worker_that_beats_again_after_a_stall_of_redis_keeps_its_request(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    for _ in range(2):
        fleet.redis.delete(key("report", "w"))  # as when its lease ran out during the stall
        assert fleet.watch("a", "a") == [0, 0]
        worker.heartbeat(SLOTS, "")
        assert not fleet.redis.hexists(key("request", "a"), "missed_at")
    assert commit(worker, "a", Tokens([1], "x")) == []


@pytest.mark.parametrize("how", ["empty", "cancel"])
def test_a_request_that_an_operator_removes_with_rq_fails(fleet, how):
    fleet.worker("w")
    fleet.enqueue("a")
    fleet.queue.empty() if how == "empty" else fleet.queue.fetch_job("a").cancel()
    fleet.watch("a")
    assert fleet.events("a")[0].code == "request_lost"


def test_a_job_that_expired_in_the_queue_is_skipped(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a", "b")
    fleet.redis.delete(key("request", "a"))
    assert list(worker.claim(1, []).jobs) == ["b"]


def test_every_key_expires_or_goes_with_its_owner(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("done", "running", "cancelled")
    worker.claim(2, [])
    commit(worker, "done", Tokens([1], "x"), Finished("length"))
    commit(worker, "running", Tokens([1], "x"))

    def lasting():
        return {name.decode() for name in fleet.redis.keys("*") if fleet.redis.ttl(name) < 0}

    assert lasting() == {"rq:queues", "rq:workers", f"rq:workers:{CARD.queue}", fleet.queue.key}
    for request_id in ("running", "cancelled"):
        fleet.run(fleet.gateway.cancel(request_id))
    worker.retire()
    assert lasting() == set()
    assert fleet.redis.keys("rq:*") == []


def test_a_job_of_another_protocol_version_is_refused(fleet):
    worker = fleet.worker("w")
    fleet.reserve("a")
    fleet.submit(msgspec.structs.replace(job(), version=99))
    with pytest.raises(ValueError, match="protocol version 99"):
        read_job(worker.claim(1, []).jobs["a"].data)
