"""The sampling flags that take lists."""

import pytest

from paceline.settings.sampling_values import breakers, samplers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\n,é:,\x2c ", ("\n", "é:", ", ")),
        ("a,,,b,a", ("a", ",", "b")),
        ("none", ()),
        ("a,none,\n", ("\n",)),
    ],
)
def test_breakers_may_have_escapes_and_commas(text, expected):
    assert breakers(text) == expected


@pytest.mark.parametrize("text", ["top_k;typ_p;temperature", "Top-K, typical,temp", "kyt"])
def test_samplers_have_llama_servers_spellings(text):
    assert samplers(text) == ["top_k", "typ_p", "temperature"]


@pytest.mark.parametrize("text", ["", "top_k;mirostat", "kz"])
def test_an_unknown_sampler_is_refused_with_the_known_ones(text):
    with pytest.raises(ValueError, match="penalties;dry;"):
        samplers(text)
