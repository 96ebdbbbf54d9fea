"""A reply that one engine began and another ends, and the watchdog that decides when to give up."""

import pytest
from msgspec.structs import replace

from tests.support.scripted import EOS, Rig, babble, job, perfect, says
from worker.link.watchdog import Watchdog

PENALTIES = {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repeat_penalty": 1.3}
HAN = [259, "한".encode()[2]]
CASES = {
    "sampled": (babble, job(temperature=1.0, seed=5, **PENALTIES)),
    "a stop string": (says([*b"aSTOb", 260, *b"c", 260, 261, *b"d"]), job(stop=["STOP"])),
    "half of one at the end": (says([*b"ab", 260, *b"O", EOS]), job(stop=["STOP"])),
    "characters": (says([*HAN, *"👩‍👧".encode(), *HAN, *b"x"]), job()),
}


@pytest.mark.parametrize("case", CASES)
def test_a_reply_taken_over_at_any_token_is_the_same(case):
    script, request = CASES[case]
    whole = Rig(script).run(request)
    for steps in range(1, whole.steps - 1):
        first = Rig(script)
        first.admit(request)
        first.step(steps)
        begun = first.results["a"]
        rest = Rig(script, perfect(script)).run(replace(request, written=begun.ids))
        assert (begun.ids + rest.ids, begun.text + rest.text) == (whole.ids, whole.text)
        assert (rest.ending.reason, rest.ending.timings.inherited) == (whole.ending.reason, steps)


def test_a_reply_that_has_outgrown_its_new_workers_pool_ends_with_length():
    result = Rig(cells=16).run(replace(job(), written=[97] * 20))
    assert (result.ids, result.ending.reason) == ([], "length")


def seconds_until_stalled(watchdog, start, turn):
    return next(n for n in range(9999) if watchdog.is_stalled(start + n, turn, has_work=True))


def test_a_loop_counts_as_stalled_after_the_limit_or_ten_of_its_longest_steps():
    assert seconds_until_stalled(Watchdog(60, 1), 0, turn=1) == 61
    slow = Watchdog(60, 1)
    assert not any(slow.is_stalled(now, 1, has_work=True) for now in range(51))
    assert seconds_until_stalled(slow, 51, turn=2) == 501


def test_neither_idling_nor_a_suspended_process_counts_as_a_stall():
    watchdog = Watchdog(60, 1)
    assert not any(watchdog.is_stalled(now, 1, has_work=False) for now in range(100))
    assert not watchdog.is_stalled(3600, 1, has_work=True)
