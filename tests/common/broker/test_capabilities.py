"""Jobs go only to workers that have the capabilities they need. "stops" and "seeds" are made up."""

import random

import pytest
import rq
from msgspec.structs import replace
from rq.serializers import JSONSerializer

from common.broker.rq_records import read_job
from common.protocol.capabilities import CAPABILITIES
from common.protocol.messages import CacheSummary, Finished, Tokens, encode
from common.protocol.prefixes import prefix_hashes
from tests.support.broker import CARD, SLOTS, commit
from tests.support.scripted import job
from tests.support.waiting import wait_for

SIDE_QUEUE = f"{CARD.queue}+stops"


@pytest.fixture(autouse=True)
def made_up_capabilities(monkeypatch):
    monkeypatch.setitem(CAPABILITIES, "stops", lambda job: bool(job.stop))
    monkeypatch.setitem(CAPABILITIES, "seeds", lambda job: job.sampling.seed != 0)


def worker_with(fleet, name, *capabilities):
    worker = fleet.worker(name)
    worker.capabilities = set(capabilities)
    worker.heartbeat(SLOTS, "")
    return worker


def submit(fleet, *ids, key=None, priority="interactive", max_ahead=1000, **options):
    """Queues jobs. One whose id begins with "s" needs the capability "stops"."""
    for request_id in ids:
        fleet.reserve(request_id, scope=key)
        each = job(request_id, stop=["."] if request_id[0] == "s" else [], **options)
        refusal = fleet.submit(each, priority, max_ahead)
    return refusal


def claims(worker, room=10, held=()):
    return list(worker.claim(room, held).jobs)


def test_a_worker_leaves_alone_a_job_that_it_cannot_do_and_takes_the_next(fleet):
    old, new = worker_with(fleet, "old"), worker_with(fleet, "new", "stops")
    submit(fleet, "s", "plain")
    assert old.claim(1, []).jobs.keys() == {"plain"}
    assert old.claim(1, ["plain"]) == ({}, False)
    assert read_job(new.claim(1, []).jobs["s"].data).stop == ["."]


def test_a_job_needs_all_of_its_capabilities_in_one_worker(fleet):
    submit(fleet, "s", seed=1)
    for number, capabilities in enumerate([["stops"], ["seeds"], ["stops2", "my_seeds"]]):
        assert claims(worker_with(fleet, f"w{number}", *capabilities)) == []
    assert claims(fleet.worker("has every declared one")) == ["s"]


@pytest.mark.parametrize(
    ("fields", "version"),
    [({}, 1), ({"grammar": "g"}, 2), ({"logprobs": 0}, 2), ({"least_indent": 1}, 2)],
)
def test_a_job_with_baseline_needs_stays_in_the_main_queue(fleet, fields, version):
    worker = fleet.worker("w")
    fleet.redis.hdel("paceline:worker:w", "capabilities")
    fleet.reserve("a")
    fleet.submit(replace(job("a"), **fields))
    assert fleet.queue.job_ids == ["a"]
    assert read_job(worker.claim(1, []).jobs["a"].data).version == version


def test_a_job_in_a_side_queue_wakes_the_models_workers(fleet):
    with fleet.worker("w").subscribe() as subscription:
        submit(fleet, "s")
        wait_for(lambda: (subscription.get_message() or {}).get("type") == "message")


def test_a_job_that_no_worker_can_do_fails_with_the_capabilitys_name(fleet):
    worker_with(fleet, "old")
    submit(fleet, "s", "plain")
    wait_for(lambda: fleet.watch("s", "plain", patience=0.05) == [1, 0])
    (ending,) = fleet.events("s")
    assert (ending.code, ending.message[-13:]) == ("no_worker", "needs: stops.")


def test_a_job_outwaits_the_patience_while_a_capable_worker_is_busy(fleet):
    worker_with(fleet, "new", "stops")
    submit(fleet, "s")
    assert [fleet.watch("s", patience=0) for _ in range(3)] == [[0]] * 3


def test_the_bound_counts_side_queues_only_if_a_worker_serves_them(fleet):
    worker_with(fleet, "old")
    submit(fleet, "s0", "s1", "s2")
    assert submit(fleet, "s3", max_ahead=3) >= 0
    assert submit(fleet, "a", max_ahead=3) is None
    fleet.run(fleet.gateway.cancel("a"))
    worker_with(fleet, "new", "stops")
    assert submit(fleet, "b", max_ahead=3) >= 0


def test_positions_and_counts_span_a_models_queues(fleet):
    submit(fleet, "a0", "s1", "a2", "s3", key="a")
    submit(fleet, "sb", key="b")
    order = ["a0", "sb", "s1", "a2", "s3"]
    assert [fleet.status(each).queue_position for each in order] == [1, 2, 3, 4, 5]
    assert fleet.run(fleet.gateway.fleet()).waiting == {CARD.name: 5}
    assert claims(fleet.worker("w")) == order


@pytest.mark.parametrize("seed", range(3))
def test_a_worker_with_every_capability_sees_the_order_of_a_single_queue(fleet, seed):
    def order(kinds):
        fleet.redis.flushall()
        worker, held, rng = fleet.worker("w"), [], random.Random(seed)
        for number in range(120):
            key, priority = rng.choice("abc"), rng.choice(["interactive", "background"])
            kind = kinds[rng.random() < 0.2]
            submit(fleet, f"{kind}{number}", key=key, priority=priority)
            held += claims(worker, rng.choice([0, 0, 0, 1, 3]), held)
        return [name[1:] for name in held + claims(worker, 120, held)]

    assert order("ps") == order("sp") == order("pp")


def test_a_side_job_keeps_its_turn_when_other_workers_empty_the_main_queue(fleet):
    old, held = worker_with(fleet, "old"), []
    submit(fleet, *(f"a{number}" for number in range(20)), key="a")
    held += claims(old, 19)
    submit(fleet, "s", key="b")
    held += claims(old, 1, held)
    submit(fleet, "c0", "c1", key="c")
    assert claims(fleet.worker("new")) == ["s", "c0", "c1"]


def test_no_job_is_left_to_an_idle_or_caching_worker_that_cannot_do_it(fleet):
    new, prompt = worker_with(fleet, "new", "stops"), list(range(1000))
    new.cache_summary = CacheSummary(token_seconds=1.0)
    submit(fleet, "busy")
    assert claims(new) == ["busy"]
    old = worker_with(fleet, "old")
    old.cache_summary = CacheSummary(frozenset(prefix_hashes("", prompt)))
    old.commit([], {}, SLOTS)
    submit(fleet, "plain", "s", prompt=prompt)
    assert claims(new, held=["busy"]) == ["s"]


def test_a_job_fails_over_only_to_a_capable_worker(fleet):
    old, new = worker_with(fleet, "old"), worker_with(fleet, "new", "stops")
    submit(fleet, "s")
    assert claims(new) == ["s"]
    commit(new, "s", Tokens([1], "x"))
    new.retire(has_failed=True)
    assert claims(old) == []
    assert fleet.worker("next").claim(1, []).jobs["s"].events == [encode(Tokens([1], "x"))]


def test_any_worker_finds_a_dead_workers_side_job_which_then_fails_as_lost(fleet):
    submit(fleet, "s")
    assert claims(fleet.worker("new", lease=0.5)) == ["s"]
    old = worker_with(fleet, "old")
    wait_for(lambda: old.heartbeat(SLOTS, "") and fleet.status("s").state == "queued")
    wait_for(lambda: fleet.watch("s", patience=0.05) == [1])
    (ending,) = fleet.events("s")
    assert (ending.code, ending.message[-13:]) == ("worker_lost", "needs: stops.")


def test_a_draining_worker_stays_until_a_successor_can_do_its_jobs(fleet):
    draining = worker_with(fleet, "draining", "stops")
    submit(fleet, "s")
    assert claims(draining) == ["s"]
    draining.is_draining = True
    worker_with(fleet, "old")
    assert not draining.heartbeat(SLOTS, "").has_successor
    worker_with(fleet, "new", "stops")
    assert draining.heartbeat(SLOTS, "").has_successor


def test_a_draining_worker_is_the_last_resort_only_for_what_no_other_can_do(fleet):
    first = fleet.worker("first")
    submit(fleet, "plain", "s", "s-new")
    assert claims(first, 2) == ["plain", "s"]
    first.retire()
    worker_with(fleet, "old")
    draining = worker_with(fleet, "draining", "stops")
    draining.is_draining = True
    assert claims(draining) == ["s"]


def test_rq_reads_a_side_queue_and_its_workers(fleet):
    submit(fleet, "s")
    worker_with(fleet, "new", "stops")
    side = rq.Queue(SIDE_QUEUE, connection=fleet.redis, serializer=JSONSerializer)
    assert side in rq.Queue.all(connection=fleet.redis)
    assert [each.id for each in side.get_jobs()] == ["s"]
    assert [worker.name for worker in rq.Worker.all(queue=side)] == ["new"]


def test_a_side_queue_leaves_no_key_once_its_jobs_have_ended_or_been_cancelled(fleet):
    submit(fleet, "s0", "s1")
    worker = fleet.worker("w")
    assert claims(worker, 1) == ["s0"]
    commit(worker, "s0", Finished("stop"))
    fleet.run(fleet.gateway.cancel("s1"))
    assert (fleet.events("s1"), claims(worker)) == ([Finished("abort")], [])
    worker.retire()
    assert fleet.redis.keys("rq:*") + fleet.redis.keys("paceline:turn:*") == []
