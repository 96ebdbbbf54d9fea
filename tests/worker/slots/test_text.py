"""Stop strings, and characters that tokens split."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.slots.text import ReplyText


def stream(pieces, stops=()):
    text, sent = ReplyText(stops), []
    for piece in pieces:
        sent.append(text.add(piece))
        if text.stop:
            break
    return [*sent, text.flush()]


@pytest.mark.parametrize(
    ("pieces", "stops", "sent"),
    [
        ([b"a", b"ST", b"OP", b"b"], ["STOP"], ["a", "", "", ""]),
        ([b"ST", b"ART"], ["STOP"], ["", "START", ""]),
        ([b"?\n"], ["\n"], ["?", ""]),
        ([b"aa", b"ab"], ["aab"], ["", "a", ""]),
        ([b"xS"], ["STOP"], ["x", "S"]),
        ([b"\xed\x95", b"\x9c"], [], ["", "한", ""]),
        ([b"a\xed\x95"], [], ["a", ""]),
        ([b"\xff", b"a"], [], ["\ufffd", "a", ""]),
    ],
)
def test_text_is_sent_as_soon_as_it_is_certain(pieces, stops, sent):
    assert stream(pieces, stops) == sent


ALPHABET = "ab한\u200d👩"


@given(
    st.text(ALPHABET, max_size=20),
    st.lists(st.text(ALPHABET, min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(0, 80)),
)
def test_the_text_is_the_same_however_it_is_split(text, stops, cuts):
    data = text.encode()
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), 81])]
    expected = next(
        (
            text[: end - max(map(len, ended))]
            for end in range(len(text) + 1)
            if (ended := [stop for stop in stops if text[:end].endswith(stop)])
        ),
        text,
    )
    assert "".join(stream(pieces, stops)) == expected
