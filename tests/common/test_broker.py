"""The Lua scripts on a real Redis. RQ's own classes read back what the scripts write."""

import asyncio
import subprocess
import sys

import msgspec
import pytest
import rq
from rq.serializers import JSONSerializer

from common.broker.connection import connect_async
from common.broker.gateway_side import GatewayBroker
from common.broker.rq_records import read_job
from common.broker.scripts import key
from common.broker.worker_side import Entry, WorkerBroker
from common.card import ModelCard
from common.gguf_header import GgufHeader
from common.messages import Finished, SlotReport, Tokens
from tests.support.scripted import job
from tests.support.waiting import wait_for

CARD = ModelCard.of("model", GgufHeader({}), 100)
SLOTS = [SlotReport()] * 2


class Fleet:
    def __init__(self, server, runner):
        self.redis = server.client
        self.run = runner.run
        self.gateway = GatewayBroker(connect_async(server.url))
        self.queue = rq.Queue(CARD.queue, connection=self.redis, serializer=JSONSerializer)

    def worker(self, name, lease=30.0):
        worker = WorkerBroker(self.redis, name, CARD, lease)
        worker.heartbeat(SLOTS, "")
        return worker

    def enqueue(self, *ids):
        for request_id in ids:
            assert self.run(self.gateway.reserve(request_id, CARD.name))
            self.run(self.gateway.enqueue(job(request_id, logit_bias={5: 1.5}), CARD.queue))

    def events(self, request_id):
        return [delivery.event for delivery in self.run(self.gateway.events_after(request_id, 0))]

    def status(self, request_id):
        return self.run(self.gateway.status(request_id))


@pytest.fixture
def fleet(redis_server):
    with asyncio.Runner() as runner:
        fleet = Fleet(redis_server, runner)
        yield fleet
        runner.run(fleet.gateway.close())


def commit(worker, request_id, *events, first=1):
    entries = [Entry.of(request_id, number, event) for number, event in enumerate(events, first)]
    return worker.commit(entries, [request_id], SLOTS).unwanted


def test_jobs_are_claimed_whole_in_order_and_only_as_far_as_there_is_room(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a", "b", "c")
    jobs = worker.claim(2, []).jobs
    assert [read_job(data) for data, _ in jobs.values()] == [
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


def test_a_claim_whose_answer_was_lost_is_handed_over_again(fleet):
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
        patch.setattr("common.broker.worker_side.COURTESY_SECONDS", 60)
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


def test_a_hole_in_the_stream_ends_the_request_with_an_error(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    assert commit(worker, "a", Tokens([1], "late"), Finished("stop"), first=5) == ["a"]
    assert [event.code for event in fleet.events("a")] == ["request_lost"]


def test_a_cancel_reaches_a_worker_that_missed_the_message(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    assert commit(worker, "a") == []
    fleet.run(fleet.gateway.cancel("a"))
    assert commit(worker, "a") == ["a"]


def test_a_request_cancelled_before_it_is_queued_never_is(fleet):
    fleet.run(fleet.gateway.reserve("a", CARD.name))
    fleet.run(fleet.gateway.cancel("a"))
    fleet.run(fleet.gateway.enqueue(job("a"), CARD.queue))
    assert (fleet.queue.count, fleet.events("a")) == (0, [Finished("abort")])


@pytest.mark.parametrize("finder", ["gateway", "another worker", "gateway after rq"])
def test_a_dead_workers_request_fails_and_the_worker_is_fenced_off(fleet, finder):
    worker = fleet.worker("w", lease=0.5)
    fleet.enqueue("a")
    assert worker.claim(1, []).jobs
    if finder == "gateway after rq":
        wait_for(lambda: fleet.queue.started_job_registry.count == 0)

    def look():
        fleet.worker("other") if finder == "another worker" else fleet.run(
            fleet.gateway.watch(["a"])
        )
        return fleet.events("a")

    wait_for(look)
    assert commit(worker, "a", Tokens([1], "x"), first=2) == ["a"]
    assert [event.code for event in fleet.events("a")] == ["worker_lost"]
    assert fleet.queue.failed_job_registry.count == 0


def test_a_queued_request_fails_once_no_worker_has_come_back(fleet):
    fleet.worker("w", lease=0.1).retire()
    fleet.enqueue("a")
    wait_for(lambda: fleet.run(fleet.gateway.watch(["a"])) == [1])
    assert (fleet.events("a")[0].code, fleet.queue.count) == ("no_worker", 0)


def test_a_worker_that_beats_again_after_a_stall_of_redis_keeps_its_request(fleet):
    worker = fleet.worker("w")
    fleet.enqueue("a")
    worker.claim(1, [])
    for _ in range(2):
        fleet.redis.delete(key("report", "w"))  # as when its lease ran out during the stall
        assert fleet.run(fleet.gateway.watch(["a", "a"])) == [0, 0]
        worker.heartbeat(SLOTS, "")
        assert not fleet.redis.hexists(key("request", "a"), "missed_at")
    assert commit(worker, "a", Tokens([1], "x")) == []


@pytest.mark.parametrize("how", ["empty", "cancel"])
def test_a_request_that_an_operator_removes_with_rq_fails(fleet, how):
    fleet.worker("w")
    fleet.enqueue("a")
    fleet.queue.empty() if how == "empty" else fleet.queue.fetch_job("a").cancel()
    fleet.run(fleet.gateway.watch(["a"]))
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
    fleet.run(fleet.gateway.cancel("cancelled"))
    worker.retire()
    assert lasting() == set()
    assert fleet.redis.keys("rq:*") == []


def test_a_job_of_another_protocol_version_is_refused(fleet):
    worker = fleet.worker("w")
    fleet.run(fleet.gateway.reserve("a", CARD.name))
    fleet.run(fleet.gateway.enqueue(msgspec.structs.replace(job(), version=2), CARD.queue))
    with pytest.raises(ValueError, match="protocol version 2"):
        read_job(worker.claim(1, []).jobs["a"].data)
