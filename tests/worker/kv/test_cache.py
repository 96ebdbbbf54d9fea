"""Exactly how much prefill the prompt cache saves, on a scripted model."""

import random

import pytest

from common.protocol.prefixes import prefix_hashes
from tests.support.scripted import Rig, babble, job, perfect
from worker.config import Caching


def words(count, seed):
    draw = random.Random(seed)
    return [draw.randrange(256) for _ in range(count)]


def cached_rig(host_bytes=0, reuse=0, **options):
    caching = Caching(is_on=True, host_bytes=host_bytes, min_reused_chunk=reuse)
    return Rig(caching=caching, **options)


def evaluated(model):
    return sum(len(span.tokens) for spans in model.passes for span in spans)


def prefill(rig, prompt, **options):
    """Runs a prompt, and returns how many tokens the target evaluated. Checks `cached` too."""
    request = job(f"r{len(rig.results)}", prompt, 1, **options)
    before, result = evaluated(rig.target), rig.run(request)
    assert result.ids == Rig().run(request).ids
    assert evaluated(rig.target) - before == len(prompt) - result.ending.timings.cached
    return evaluated(rig.target) - before


SYSTEM = words(600, "system")


def test_four_requests_that_arrive_together_prefill_their_system_prompt_once_in_both_models():
    rig = cached_rig(draft=perfect(babble), cells=1024)
    requests = [job(str(n), [*SYSTEM, n, *words(9, n)], 21) for n in range(4)]
    rig.admit(*requests)
    assert {slot.state for slot in rig.engine.report()} == {"prompt"}
    rig.run()
    assert evaluated(rig.target) == 600 + 4 * (10 + 20)
    assert evaluated(rig.draft) < 1.1 * evaluated(rig.target)
    assert [rig.results[str(n)].ending.timings.cached for n in range(4)] == [0, 600, 600, 600]
    assert all(rig.results[each.id].ids == Rig().run(each).ids for each in requests)


def test_requests_that_wait_for_a_shared_prefix_continue_its_prefill_after_a_cancel():
    rig = cached_rig()
    rig.admit(*(job(str(n), [*SYSTEM, n], 1) for n in range(3)))
    rig.step(3)
    rig.cancel("0")
    rig.run()
    assert evaluated(rig.target) == 602


@pytest.mark.parametrize("is_background", [False, True])
def test_a_short_prompt_is_not_held_up_by_the_long_one_that_it_follows(is_background):
    rig = cached_rig()
    leader = job("leader", SYSTEM[:40] + words(2000, 1), is_background=is_background)
    rig.admit(job("other", words(1500, 0)), leader, job("short", SYSTEM[:40] + words(10, 2)))
    rig.step(3)
    assert rig.results["short"].ids


def test_a_prompt_is_in_the_cache_summary_from_its_replys_first_token_on():
    rig = cached_rig()
    rig.admit(job("a", SYSTEM[:40]), job("private", SYSTEM[40:60], scope=None))
    rig.step(2)
    assert rig.engine.cache_summary().hashes == set(prefix_hashes("", SYSTEM[:40]))


def test_turn_five_evaluates_only_its_new_tokens():
    rig, text = cached_rig(draft=perfect(babble)), []
    for turn in range(4):
        text += words(50, turn)
        text += rig.run(job(str(turn), text, 30)).ids
    assert prefill(rig, text + words(20, "new")) == 21  # a reply's last token was never fed


def test_a_regenerate_after_stop_evaluates_one_token():
    rig = cached_rig()
    rig.admit(job("a", SYSTEM, 500))
    rig.step(30)
    rig.cancel("a")
    assert rig.engine.report()[0].pool_used_cells == 0
    assert prefill(rig, SYSTEM) == 1


def test_nothing_after_a_stop_inside_an_accepted_draft_is_cached():
    stop = Rig().run(job(prompt=SYSTEM)).text[2:4]
    rig = cached_rig(draft=perfect(babble), speculate=8)
    result = rig.run(job(prompt=SYSTEM, stop=[stop]))
    assert rig.target.used_cells == len(SYSTEM) + len(result.ids) - 1


def test_the_least_recently_used_sequence_is_evicted_first_and_from_its_end():
    rig, texts = cached_rig(cells=700), [words(200, n) for n in range(4)]
    for number in (0, 1, 2, 0, 3):
        prefill(rig, texts[number])
    assert [prefill(rig, texts[number]) for number in (0, 2, 3)] == [1, 1, 1]
    assert 100 <= prefill(rig, texts[1]) < 150


def test_cached_cells_count_as_free():
    rig = cached_rig(cells=700)
    prefill(rig, SYSTEM)
    report = rig.engine.report()[0]
    assert (report.pool_used_cells, report.pool_cached_cells) == (0, 600)
    assert len(rig.run(job(prompt=words(600, "other"), max_tokens=100)).ids) == 100
    assert "paceline_num_preemptions_total 0.0" in rig.engine.metrics.text()


@pytest.mark.parametrize("options", [{}, {"host_bytes": 10**6, "cells": 700}, {"reuse": 8}])
def test_no_prefix_is_reused_across_scopes(options):
    rig = cached_rig(**options)
    assert [prefill(rig, SYSTEM, scope=scope) for scope in ("a", "b", "")] == [600] * 3


def test_a_request_that_opts_out_neither_uses_the_cache_nor_adds_to_it():
    rig = cached_rig(host_bytes=10**6)
    assert prefill(rig, SYSTEM, scope=None) == 600
    assert rig.target.used_cells == 0
    assert [prefill(rig, SYSTEM), prefill(rig, SYSTEM, scope=None)] == [600, 600]


@pytest.mark.parametrize(("host_bytes", "expected"), [(10**6, 1), (0, 300), (1300, 300)])
def test_more_conversations_than_the_pool_holds_are_restored_from_host_memory(host_bytes, expected):
    rig, texts = cached_rig(host_bytes, cells=512), [words(300, n) for n in range(6)]
    for text in texts:
        prefill(rig, text)
    assert [prefill(rig, text) for text in texts] == [expected] * 6
    assert rig.engine._cache.host.size <= host_bytes


def test_a_restored_conversation_shares_its_system_prompt_again():
    rig = cached_rig(10**6, cells=1300)
    texts = [SYSTEM[:400] + words(400, n) for n in range(4)]
    for text in texts:
        prefill(rig, text)
    rig.admit(job("a", texts[0]), job("b", texts[1]))
    assert rig.engine.report()[0].pool_used_cells < 400 + 2 * 400


@pytest.mark.parametrize("scope", ["", None])
def test_a_paused_request_resumes_from_host_memory(scope):
    rig = cached_rig(10**6, cells=256)
    requests = [job(name, words(20, name), 180, scope=scope) for name in "ab"]
    rig.run(*requests)
    assert "paceline_num_preemptions_total 1.0" in rig.engine.metrics.text()
    assert evaluated(rig.target) == 2 * 199
    assert all(rig.results[each.id].ids == Rig().run(each).ids for each in requests)
    assert (rig.engine._cache.host.size == 0) == (scope is None)


def test_background_work_is_paused_before_a_younger_interactive_request():
    rig = cached_rig(cells=256)
    rig.admit(job("old", b"a", 200, is_background=True), job("young", b"b", 200))
    rig.step(150)
    assert [slot.state for slot in rig.engine.report()[:2]] == ["paused", "decode"]


LONG = words(1500, "long")
EDITS = {
    "a dropped turn": (LONG[:50] + LONG[250:], 1),
    "a changed line": (LONG[:50] + words(12, 1) + LONG[60:], 13),
    "an inserted line": (LONG[:50] + words(30, 1) + LONG[50:], 31),
    "two changes": (words(5, 1) + LONG[9:700] + words(7, 2) + LONG[730:], 13),
    "a chunk that is too short": (LONG[:50] + LONG[300:363] + LONG[500:], 64),
}


@pytest.mark.parametrize("edit", EDITS)
def test_cache_reuse_prefills_only_what_is_new(edit):
    prompt, new_tokens = EDITS[edit]
    on, off = cached_rig(reuse=64, cells=1600), cached_rig()
    prefill(on, LONG), prefill(off, LONG)
    assert prefill(on, prompt) == new_tokens
    assert prefill(off, prompt) >= len(prompt) - 50


def test_cache_reuse_leaves_alone_the_cells_of_a_running_request():
    rig, running = cached_rig(reuse=64), job("running", LONG, 200)
    prefill(rig, LONG)
    rig.admit(running)
    rig.step(2)
    rig.run(job("edit", EDITS["a dropped turn"][0], 1))
    assert rig.results["edit"].ending.timings.cached == 50
    assert rig.results["running"].ids == Rig().run(running).ids


def test_a_request_that_outgrows_the_drafts_pool_goes_on_at_the_targets_own_speed():
    def seconds_for_the_last_100_tokens(**options):
        rig = cached_rig(speculate="auto", **options)
        rig.admit(job(prompt=words(40, 0), max_tokens=400))
        while len(rig.results["a"].ids) < 300:
            rig.step()
        start = rig.clock.now
        rig.run()
        return rig.clock.now - start, rig.results["a"]

    seconds, result = seconds_for_the_last_100_tokens(draft=perfect(babble), draft_cells=200)
    plain_seconds, plain = seconds_for_the_last_100_tokens()
    assert result.ids == plain.ids
    assert result.ending.timings.accepted > 100
    assert seconds <= 1.02 * plain_seconds
