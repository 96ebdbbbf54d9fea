"""Lookup across requests, and its index."""

import random

import pytest
from msgspec.structs import replace

from tests.support.scripted import EOS, Rig, babble, flat_cost, job, sure_of
from worker.config import Caching
from worker.speculation.reply_index import ReplyIndex, owner_of

RECALLING = {"caching": Caching(is_on=True), "speculate": "auto"}
# No pair of characters comes twice, so lookup within a request finds next to nothing.
OPENING, CLOSING = b"ABCDEFGHIJKLMNOPQRST", b"UVWXYZ0123456789"
FORM = len(OPENING) + 4 + len(CLOSING)


def fills_in_a_form(context):
    """The prompt is four characters, which the reply holds backwards, in a fixed frame."""
    reply = [*OPENING, *context[3::-1], *CLOSING, EOS]
    return sure_of(reply[min(len(context) - 4, FORM)])


def form_rig(**options):
    return Rig(fills_in_a_form, cost=flat_cost, **RECALLING | options)


def steps(rig, prompt, scope="", **fields):
    result = rig.run(replace(job(prompt.decode(), prompt, 60, scope=scope), **fields))
    assert result.text.encode() == OPENING + prompt[::-1] + CLOSING
    return result.steps


def test_a_reply_of_a_known_shape_takes_few_passes():
    rig = form_rig()
    counts = [steps(rig, prompt) for prompt in (b"abcd", b"efgh", b"ijkl", b"mnop")]
    assert counts[0] >= FORM
    assert counts[-1] <= 11
    assert 'accepted_tokens_total{drafter="recall"} 0' not in rig.engine.metrics.text()


def test_drafts_end_where_earlier_replies_part():
    rig = Rig(fills_in_a_form, **RECALLING)
    for first in range(ord("a"), ord("z") - 4, 4):
        timings = rig.run(job(str(first), range(first, first + 4), 60)).ending.timings
    assert timings.accepted >= FORM - 14
    assert timings.proposed - timings.accepted <= 3


@pytest.mark.parametrize(
    ("writer", "reader", "is_shared"),
    [
        ({"scope": "one"}, {"scope": "one"}, True),
        ({"scope": "one"}, {"scope": "two"}, False),
        ({"scope": "one"}, {"scope": ""}, False),
        ({"scope": None}, {"scope": ""}, False),
        ({"scope": ""}, {"scope": None}, False),
        ({"scope": None}, {"scope": None}, False),
        ({"reply_scope": "one"}, {"reply_scope": "one"}, True),
        ({"reply_scope": "one"}, {"reply_scope": "two"}, False),
        ({"reply_scope": "one", "scope": None}, {"reply_scope": "one"}, False),
    ],
)
def test_replies_help_only_within_their_scope(writer, reader, is_shared):
    rig = form_rig()
    steps(rig, b"abcd", **writer)
    assert (steps(rig, b"efgh", **reader) < FORM) == is_shared


@pytest.mark.parametrize("options", [{"caching": Caching()}, {"speculate": 4}])
def test_it_is_off_with_the_prompt_cache_and_at_a_fixed_length(options):
    rig = form_rig(**options)
    steps(rig, b"abcd")
    assert steps(rig, b"efgh") >= FORM


def test_a_request_that_is_still_running_helps_too():
    rig = form_rig()
    rig.admit(job("first", b"abcd", 60))
    rig.step(len(OPENING))
    rig.admit(job("second", b"efgh", 60))
    rig.step(6)
    assert rig.results["first"].ending is None
    assert len(rig.results["second"].ids) >= len(OPENING)


def test_prompts_are_not_indexed():
    rig = form_rig()
    rig.run(job("long", b"abcd" + OPENING + b"dcba" + CLOSING[:-1], 60))
    assert steps(rig, b"efgh") >= FORM


def test_it_never_changes_the_text():
    jobs = [job(str(n), b"same", 80, temperature=0.3, seed=n % 3) for n in range(9)]
    rigs = Rig(babble, cost=flat_cost, **RECALLING), Rig(babble, speculate=None)
    drafted, plain = ([rig.run(each) for each in jobs] for rig in rigs)
    assert [each.ids for each in drafted] == [each.ids for each in plain]
    assert drafted[-1].steps < plain[-1].steps / 2


def test_the_index_follows_a_new_habit_and_ignores_one_exception():
    index, context = ReplyIndex(), tuple(range(20))
    for token in [7] * 50 + [8]:
        index.add(1, context, token)
    token, chance = index.predict(1, context)
    assert token == 7
    assert 0.8 < chance < 1
    for _ in range(30):
        index.add(1, context, 8)
    assert index.predict(1, context)[0] == 8


def test_a_full_index_keeps_what_is_recent_and_never_mixes_scopes():
    index, dice = ReplyIndex(entries=64), random.Random(0)
    mine, theirs = owner_of("mine"), owner_of("theirs")
    contexts = [tuple(dice.choices(range(1000, 10**5), k=16)) for _ in range(500)]
    for token, context in enumerate(contexts):
        index.add(mine, context, token)
    known = [
        token for token, context in enumerate(contexts) if index.predict(mine, context) is not None
    ]
    assert known
    assert min(known) > 400
    assert all(index.predict(mine, contexts[token])[0] == token for token in known)
    assert not any(index.predict(theirs, context) for context in contexts)
