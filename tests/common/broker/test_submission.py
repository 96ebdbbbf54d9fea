"""All of a request's choices are reserved, counted and queued together, within its key's bounds."""

import dataclasses

import pytest
from msgspec.structs import replace

from common.broker.gateway_side import RequestOptions
from common.broker.rq_records import read_job
from common.broker.submission import Bounds, Submission
from common.errors import RequestError
from common.protocol.messages import Finished, Tokens
from tests.support.broker import CARD, commit
from tests.support.scripted import job
from tests.support.waiting import wait_for


def choices(name, count, **fields):
    first = replace(job(f"{name}0"), family=f"{name}0", **fields)
    seeded = [replace(first.sampling, seed=seed) for seed in range(count)]
    return [replace(first, id=f"{name}{each.seed}", sampling=each) for each in seeded]


def reserve(fleet, jobs, **options):
    return fleet.reserve(jobs[0].id, others=" ".join(each.id for each in jobs[1:]), **options)


def submit(fleet, jobs, bounds, conversation=b"", seconds=60, **options):
    """Returns the bound that refused the jobs, or None."""
    assert reserve(fleet, jobs, **options) == "reserved"
    submission = Submission.of(jobs, CARD)
    submission = dataclasses.replace(submission, conversation=conversation, store_seconds=seconds)
    if no_room := fleet.run(fleet.gateway.enqueue(submission, bounds)):
        fleet.run(fleet.gateway.leave([each.id for each in jobs], fleet.reader))
    return no_room and no_room.bound


def test_workers_read_each_choice_as_it_was_given(fleet):
    jobs = choices("a", 3, prompt=list(range(40_000)), stop=['"}]]']) + choices("b", 2)
    submit(fleet, jobs, Bounds(1))
    assert fleet.queue.job_ids == ["a0", "a1", "a2", "b0", "b1"]
    claimed = fleet.worker("w").claim(5, []).jobs
    assert [read_job(claimed[each.id].data) for each in jobs] == jobs
    assert [fleet.status(name).prompt_tokens for name in ("a2", "b0")] == [
        40_000,
        len(job().prompt),
    ]


def test_all_choices_are_queued_or_none_and_a_repeated_call_adds_nothing(fleet):
    first = choices("a", 3)
    assert submit(fleet, first, Bounds(2)) is None
    assert fleet.run(fleet.gateway.enqueue(Submission.of(first, CARD), Bounds(9))) is None
    assert submit(fleet, choices("b", 3), Bounds(2)) == "queue"
    assert fleet.queue.job_ids == ["a0", "a1", "a2"]
    assert fleet.redis.keys("*:b?") == []


def test_each_choice_takes_its_own_turn_among_other_keys(fleet):
    submit(fleet, choices("a", 3), Bounds(9), scope="a")
    submit(fleet, choices("b", 4), Bounds(9), scope="b")
    assert fleet.queue.job_ids == ["a0", "b0", "a1", "b1", "a2", "b2", "b3"]


def test_all_choices_are_reserved_or_none(fleet):
    assert reserve(fleet, choices("a", 2), scope="k", limit=3) == "reserved"
    assert reserve(fleet, choices("b", 2), scope="k", limit=3) == "over_limit"
    assert fleet.redis.smembers("paceline:open:k") == {b"a0", b"a1"}
    assert fleet.redis.keys("*:b?") == []


def test_a_keys_jobs_count_until_they_end(fleet):
    long = {"prompt": list(range(20_000))}
    bounds = Bounds(99, requests=Submission.of(choices("a", 3, **long), CARD).size)
    assert submit(fleet, choices("a", 2, **long), bounds, scope="k") is None
    assert submit(fleet, choices("b", 2, **long), bounds, scope="k") == "requests"
    assert submit(fleet, choices("c", 2, **long), bounds, scope="another") is None
    fleet.run(fleet.gateway.cancel("a0"))
    wait_for(lambda: submit(fleet, choices("b", 2, **long), bounds, scope="k") is None)


@pytest.mark.parametrize(("conversation", "bound"), [(b"", "requests"), (b"{}", "stored")])
def test_a_reply_counts_until_it_expires(fleet, conversation, bound):
    worker, bounds = fleet.worker("w"), Bounds(99, requests=50_000, stored=50_000)
    submit(fleet, choices("a", 1), bounds, conversation, seconds=2, retention=2)
    worker.claim(1, [])
    commit(worker, "a0", *[Tokens([1], "x" * 1000)] * 60, Finished("length"))
    fleet.redis.zadd(f"paceline:account:due:{bound}:", {"a0": 0})  # as in a second from now
    assert submit(fleet, choices("b", 1), bounds, conversation) == bound
    wait_for(lambda: submit(fleet, choices("b", 1), bounds, conversation) is None)
    assert fleet.status("a0") is None
    assert fleet.redis.zrange(f"paceline:account:due:{bound}:", 0, -1) == [b"b0"]


def test_requests_that_are_stopped_before_the_queue_count_too(fleet):
    def reserve_in(max_bytes):
        call = fleet.gateway.reserve("b", fleet.reader, CARD.name, RequestOptions(), max_bytes)
        return fleet.run(call)

    reserve(fleet, choices("a", 10))
    fleet.run(fleet.gateway.cancel("a0"))
    assert [reserve_in(5_000), reserve_in(50_000)] == ["no_room", "reserved"]


def test_a_request_whose_reservation_has_gone_is_refused_so_that_its_client_retries(fleet):
    jobs = choices("a", 2)
    reserve(fleet, jobs)
    fleet.run(fleet.gateway.leave([each.id for each in jobs], fleet.reader))
    with pytest.raises(RequestError, match="Send it again") as refusal:
        fleet.run(fleet.gateway.enqueue(Submission.of(jobs, CARD), Bounds(10)))
    assert (refusal.value.status, fleet.queue.job_ids) == (503, [])
