"""Priorities, fairness between keys, and the bounds on a queue."""

import random

from tests.support.scripted import job
from tests.support.waiting import wait_for


def names(stem, count):
    return [f"{stem}{number}" for number in range(count)]


def take(worker, held, count=1):
    claimed = list(worker.claim(count, held).jobs)
    held += claimed
    return claimed


def test_a_key_that_floods_the_queue_takes_turns_with_a_later_one(fleet):
    worker, held = fleet.worker("w"), []
    fleet.enqueue(*names("a", 200), scope="a")
    take(worker, held, 50)
    fleet.enqueue(*names("b", 3), scope="b")
    assert fleet.status("b1").queue_position == 4
    assert take(worker, held, 8) == ["a50", "b0", "a51", "b1", "a52", "b2", "a53", "a54"]


def test_interactive_work_overtakes_background_work_without_starving_it(fleet):
    worker, held = fleet.worker("w"), []
    fleet.enqueue(*names("b", 10), priority="background")
    for request_id in names("i", 40):  # there is always an interactive request waiting
        fleet.enqueue(request_id)
        take(worker, held)
    assert [place for place, name in enumerate(held) if name[0] == "b"] == [7, 16, 25, 34]


def test_a_full_queue_refuses_the_key_that_filled_it_and_not_another(fleet):
    fleet.enqueue(*names("a", 5), scope="a")
    for request_id in ("a", "b"):
        fleet.reserve(request_id, scope=request_id)
    assert fleet.submit(job("a"), max_ahead=5) >= 0
    assert fleet.submit(job("b"), max_ahead=5) is None
    assert fleet.queue.job_ids == ["a0", "b", "a1", "a2", "a3", "a4"]


def test_each_lane_keeps_its_order_through_claims_and_cancels(fleet):
    worker, held, rng, cancelled = fleet.worker("w"), [], random.Random(1), set()
    for number in range(400):
        scope, priority = rng.choice("abc"), rng.choice(["interactive", "background"])
        fleet.enqueue(f"{scope}{priority[0]}-{number:03}", scope=scope, priority=priority)
        if rng.random() < 0.1:
            cancelled.add(victim := rng.choice(fleet.queue.job_ids))
            fleet.run(fleet.gateway.cancel(victim))
        take(worker, held, rng.choice([0, 0, 1]))
    take(worker, held, 400)
    assert len(held) == 400 - len(cancelled)
    for lane in {name[:2] for name in held}:
        order = [name for name in held if name.startswith(lane)]
        assert order == sorted(order)
    assert fleet.redis.keys("paceline:turn:*") == []


def test_a_request_ends_after_its_longest_wait(fleet):
    fleet.worker("w")
    fleet.enqueue("a", longest_wait=0.05)
    fleet.enqueue("b", longest_wait=60)
    wait_for(lambda: fleet.watch("a", "b") == [1, 0])
    assert (fleet.events("a")[0].code, fleet.queue.job_ids) == ("queue_timeout", ["b"])


def test_a_keys_limit_counts_open_requests_alone(fleet):
    fleet.enqueue("a", "b", scope="k", limit=2)
    assert fleet.reserve("a", scope="k", limit=2) == "reserved"  # its own call, repeated
    assert fleet.reserve("c", scope="k", limit=2) == "over_limit"
    fleet.run(fleet.gateway.cancel("a"))
    fleet.redis.delete("paceline:request:b")  # as if it had expired
    fleet.enqueue("c", "d", scope="k", limit=2)
