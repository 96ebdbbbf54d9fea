"""When the events of quick steps are sent together."""

import pytest

from common.protocol.messages import CacheSummary, Finished, Logprob, TokenOrigin, Tokens
from worker.link.outbox import Outbox, Status

STATUS = Status([], CacheSummary(), wants_jobs=True)
TOKEN = Tokens([1], "x")


def calls(steps):
    """Takes (time, events) for each step. Returns (time, times of its steps) for each call."""
    outbox, held, sent = Outbox([]), [], []

    def send_if_due(now):
        if outbox.due_at <= now:
            sent.append((outbox.due_at, held[:]))
            held.clear()
            outbox.take()

    for now, events in steps:
        send_if_due(now)
        outbox.put(events, STATUS, now)
        held.append(now)
        send_if_due(now)
    send_if_due(1e9)
    return sent


def stream(step_seconds, count=60):
    return [(number * step_seconds, [("a", TOKEN)]) for number in range(count)]


@pytest.mark.parametrize(("step_seconds", "together"), [(0.005, 5), (0.01, 3), (0.02, 2)])
def test_quick_steps_share_a_call_and_none_waits_over_25_ms(step_seconds, together):
    sent = calls(stream(step_seconds))
    assert {len(times) for _, times in sent[1:-1]} == {together}
    assert max(at - times[0] for at, times in sent) < 0.025
    assert sum(len(times) for _, times in sent) == 60


def test_slow_steps_never_wait():
    assert all(times == [at] for at, times in calls(stream(0.03)))


def test_a_step_that_is_late_holds_up_no_token_for_over_25_ms():
    (_, (at, times), _) = calls([*stream(0.005, 3), (5.0, [("a", TOKEN)])])
    assert times == [0.005, 0.01]
    assert at < 0.03


@pytest.mark.parametrize("event", [("b", TOKEN), ("a", Finished("stop"))], ids=["first", "ending"])
def test_a_first_token_or_an_ending_goes_at_once(event):
    assert calls([*stream(0.001, 3), (0.003, [event])])[-1] == (0.003, [0.001, 0.002, 0.003])


def test_the_first_text_goes_at_once_after_tokens_that_had_none():
    steps = [(0.0, [("a", Tokens([1], ""))]), (0.001, [("a", TOKEN)])]
    assert calls(steps) == [(0.0, [0.0]), (0.001, [0.001])]


@pytest.mark.parametrize("requests", [15, 16])
def test_the_steps_of_many_requests_are_joined_with_nothing_lost(requests):
    def step(token, text):
        logprobs = [Logprob(token, text.encode(), -1.0, [])]
        return Tokens([token], text, [TokenOrigin("target", text)], logprobs=logprobs)

    outbox, names, end = Outbox([]), list(map(str, range(requests))), Finished("stop")
    first, second = step(1, "a"), step(2, "b")
    for event in (first, second, end):
        outbox.put([(name, event) for name in names], STATUS, 0.0)
    both = Tokens(
        [1, 2], "ab", first.origins + second.origins, None, first.logprobs + second.logprobs
    )
    expected = [both, end] if requests == 16 else [first, second, end]
    events, _ = outbox.take()
    assert all([event for name, event in events if name == each] == expected for each in names)
