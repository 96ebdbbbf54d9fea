"""Drafts by n-gram match."""

from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scripted import Rig, always_wrong, babble, job, perfect, says
from worker.speculation.drafters.ngram import Source
from worker.speculation.merging import agreed, winner
from worker.speculation.proposal import DraftToken

PASSAGE = Rig().run(job(max_tokens=200, temperature=3.0)).text.encode()


def matched(text, proposed=b"", count=4):
    tokens = list(text)
    source = Source(tokens, tokens, "lookup")
    source.find([])
    match = source.find(proposed)
    return list(islice(source.continuation(match, proposed), count)) if match.strength else []


def continuation(text, proposed=b""):
    return bytes(each.token for each in matched(text, proposed))


@pytest.mark.parametrize(
    ("text", "proposed", "expected"),
    [
        (b"abcdef-ab", b"", b"cdef"),
        (b"abcd1234-cd5678-abcd", b"", b"1234"),  # the longer match beats the later one
        (b"ab1234-ab5678+ab", b"", b"5678"),
        (b"abcdefg-", b"abc", b"defg"),
        (b"-ababab", b"", b"abab"),
        (b"abc", b"", b""),
    ],
)
def test_lookup_goes_on_as_the_best_match_did(text, proposed, expected):
    assert continuation(text, proposed) == expected


def test_confidence_grows_with_the_match():
    short, long = (matched(b"abcdefgh.-" + end) for end in (b"h", b"efgh"))
    assert short[0].confidence < short[1].confidence < long[0].confidence < 1


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60))
def test_a_growing_text_always_finds_a_true_match_if_there_is_one(tokens):
    growing = []
    source = Source(growing, growing, "lookup")
    for token in tokens:
        growing.append(token)
        strength, position = source.find([])
        assert bool(strength) == (token in growing[:-1])
        if strength:
            length = max(strength - 1, 1)  # being near the last place is worth one token
            assert growing[position - length : position] == growing[-length:]


def test_two_drafters_that_agree_are_surer_and_otherwise_the_surer_one_wins():
    drafted = DraftToken(1, 0.6, "draft_model")
    assert agreed(drafted, DraftToken(1, 0.5, "lookup"), "lookup").confidence == pytest.approx(0.8)
    for theirs, token in ((0.3, 1), (0.9, 2)):
        best = winner(lambda each: each.confidence, drafted, DraftToken(2, theirs, "lookup"))
        assert (best.token, best.confidence < max(0.6, theirs)) == (token, True)


def test_a_sure_model_with_a_poor_record_loses_to_a_match():
    sure, match = DraftToken(1, 0.99, "draft_model"), DraftToken(2, 0.5, "lookup")
    assert [winner(lambda _, c=chance: c, sure, match).token for chance in (0.9, 0.1)] == [1, 2]


@pytest.mark.parametrize("draft", [None, always_wrong])
def test_an_edit_is_drafted_from_its_prompt_and_lookup_finds_its_place_again(draft):
    edited = PASSAGE[:90] + b"<NEW>" + PASSAGE[110:]
    rig = Rig(says(edited, len(PASSAGE)), draft, speculate="auto")
    result = rig.run(job(prompt=PASSAGE, max_tokens=300))
    assert result.text.encode() == edited
    assert result.steps < len(edited) / 5
    assert 'accepted_tokens_total{drafter="lookup"} 1' in rig.engine.metrics.text()


def test_a_fixed_length_without_a_draft_model_looks_up():
    result = Rig(says(PASSAGE, len(PASSAGE)), speculate=3).run(job(prompt=PASSAGE, max_tokens=100))
    assert result.text.encode() == PASSAGE[:100]
    assert 25 < result.steps < 35


def test_the_draft_model_rests_while_lookup_is_right_and_takes_over_after():
    def script(context):
        return (says(PASSAGE, len(PASSAGE)) if len(context) < 2 * len(PASSAGE) else babble)(context)

    rig = Rig(script, perfect(script), speculate="auto")
    result = rig.run(job(prompt=PASSAGE, max_tokens=500))
    drafted_at = [span.position for (span,) in rig.draft.passes if span.outputs]
    assert sum(position < 2 * len(PASSAGE) - 20 for position in drafted_at) < len(PASSAGE) / 3
    assert result.steps < 500 / 6


def test_lookup_that_is_never_right_costs_next_to_nothing():
    plain, auto = Rig(), Rig(speculate="auto")
    for rig in (plain, auto):
        rig.run(job(prompt=PASSAGE, max_tokens=500, temperature=5.0))
    assert auto.clock.now < 1.01 * plain.clock.now


def test_the_end_of_a_long_prompt_is_found_at_once():
    assert continuation(b"." * 20_000 + b"abcdef-ab") == b"cdef"
