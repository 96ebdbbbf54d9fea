"""Which worker gets a job, by what each has cached."""

import pytest

from common.protocol.messages import CacheSummary
from common.protocol.prefixes import length_of, prefix_hashes
from tests.support.broker import SLOTS
from tests.support.scripted import job
from tests.support.waiting import wait_for
from worker.kv.token_lists import common_length

TEXT = list(range(1000))


def publish_cache(worker, *texts, scope="", held=(), token_seconds=0.03, turnover=1.0):
    hashes = frozenset(each for text in texts for each in prefix_hashes(scope, text))
    worker.cache_summary = CacheSummary(hashes, token_seconds, turnover)
    worker.commit([], dict.fromkeys(held, 1), SLOTS)


def submit(fleet, request_id, prompt, **options):
    fleet.reserve(request_id)
    fleet.submit(job(request_id, prompt, **options))


@pytest.fixture
def pair(fleet):
    holder, other = fleet.worker("holder"), fleet.worker("other")
    publish_cache(holder, TEXT)
    publish_cache(other, TEXT[:100])
    return holder, other


def takes(worker, held=()):
    return list(worker.claim(len(SLOTS) - len(held), held).jobs)


def fill(fleet, worker):
    """Gives a worker a request for each slot."""
    held = [f"busy{number}" for number in range(len(SLOTS))]
    fleet.enqueue(*held)
    taken = []
    wait_for(lambda: taken.extend(takes(worker, taken)) or taken == held)
    return held


def test_prefix_hashes_tell_a_common_prefix_to_within_a_few_percent():
    for length in (16, 100, 777, 30_000):
        text = list(range(length))
        shared = set(prefix_hashes("", [*text, -1] * 2)) & set(prefix_hashes("", [*text, -2] * 2))
        assert length - max(16, length // 32) < max(map(length_of, shared)) <= length
        assert common_length([*text, -1] * 2, [*text, -2] * 2) == length
    assert not set(prefix_hashes("a", TEXT)) & set(prefix_hashes("b", TEXT))


def test_a_job_is_left_to_the_worker_with_its_longest_prefix_and_blocks_no_other(fleet, pair):
    holder, other = pair
    submit(fleet, "known", [*TEXT, 1])
    submit(fleet, "new", [7] * 100)
    assert (takes(other), takes(holder)) == (["new"], ["known"])


@pytest.mark.parametrize("scope", ["another key", None])
def test_a_prefix_that_a_job_may_not_use_does_not_attract_it(fleet, pair, scope):
    submit(fleet, "a", TEXT, scope=scope)
    assert takes(pair[1]) == ["a"]


def test_a_frozen_holder_strands_nothing(fleet, pair):
    submit(fleet, "a", TEXT)
    assert takes(pair[1]) == []
    assert wait_for(lambda: takes(pair[1])) == ["a"]


def test_a_dead_holder_attracts_nothing_and_leaves_no_prefix_hashes(fleet):
    publish_cache(fleet.worker("dead", lease=0.3), TEXT)
    other = fleet.worker("other")
    publish_cache(other)
    wait_for(lambda: not fleet.redis.exists("paceline:worker:dead"))
    submit(fleet, "a", TEXT)
    assert takes(other) == ["a"]
    wait_for(lambda: other.heartbeat(SLOTS, "") and not fleet.redis.keys("paceline:marks:*"))


@pytest.mark.parametrize(("turnover", "taken"), [(1.0, []), (60.0, ["a"])])
def test_a_full_holder_is_waited_for_only_if_that_beats_a_prefill(fleet, pair, turnover, taken):
    holder, other = pair
    publish_cache(holder, TEXT, held=fill(fleet, holder), turnover=turnover)
    submit(fleet, "a", TEXT)
    assert takes(other) == taken


def test_a_full_holder_that_never_frees_a_slot_is_given_up_on(fleet, pair):
    holder, other = pair
    publish_cache(holder, TEXT, held=fill(fleet, holder), turnover=0.01)
    publish_cache(other, token_seconds=0.001)
    submit(fleet, "a", TEXT)
    assert takes(other) == []
    assert wait_for(lambda: takes(other)) == ["a"]


def test_load_spreads_when_all_share_a_system_prompt(fleet, pair):
    holder, other = pair
    submit(fleet, "a", [*TEXT, 1])
    assert takes(holder) == ["a"]
    submit(fleet, "b", [*TEXT, 2])
    assert takes(other) == ["b"]


def test_a_regenerate_waits_for_the_worker_whose_stop_is_yet_to_take_effect(fleet, pair):
    holder, other = pair
    submit(fleet, "a", TEXT)
    assert takes(holder) == ["a"]
    fleet.run(fleet.gateway.cancel("a"))
    submit(fleet, "again", TEXT)
    assert (takes(other), takes(holder, ["a"])) == ([], ["again"])


def test_prefix_hashes_follow_the_cache_and_return_to_an_emptied_redis(fleet, pair):
    holder, _ = pair

    def hashes():
        return {each.decode() for each in fleet.redis.smembers("paceline:marks:holder")}

    publish_cache(holder, TEXT[:500])
    assert hashes() == set(prefix_hashes("", TEXT[:500]))
    fleet.redis.flushall()
    holder.heartbeat(SLOTS, "")
    assert not holder.is_summary_sent
    holder.commit([], {}, SLOTS)
    assert hashes() == set(prefix_hashes("", TEXT[:500]))
