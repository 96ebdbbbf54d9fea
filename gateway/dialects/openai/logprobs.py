"""Writes a plain completion's `logprobs`: a list for each property of the tokens."""

from collections.abc import Sequence
from itertools import accumulate

from common.protocol.messages import Logprob
from gateway.dialects.fields import Json
from gateway.dialects.shared_json import token_text


def completion_logprobs(logprobs: Sequence[Logprob], offset: int) -> Json:
    """`offset` is where the first token begins in the choice's text."""
    offsets = accumulate((characters_of([each]) for each in logprobs[:-1]), initial=offset)
    return {
        "tokens": list(map(token_text, logprobs)),
        "token_logprobs": [each.logprob for each in logprobs],
        "top_logprobs": list(map(_by_text, logprobs)),
        "text_offset": [max(each, 0) for each in offsets][: len(logprobs)],
    }


def prompt_logprobs(logprobs: Sequence[Logprob], text: str) -> Json:
    """The tokens end with the text. They may begin earlier, with a BOS or a leading space."""
    lists = completion_logprobs(logprobs, len(text) - characters_of(logprobs))
    lists["token_logprobs"][0] = lists["top_logprobs"][0] = None  # nothing predicts the first
    return lists


def characters_of(logprobs: Sequence[Logprob]) -> int:
    """Counts the characters that begin in these tokens."""
    return sum(byte & 0xC0 != 0x80 for each in logprobs for byte in each.piece)


def _by_text(logprob: Logprob) -> dict[str, float]:
    """Of tokens that look alike, the likeliest is kept."""
    by_text: dict[str, float] = {}
    for each in (*logprob.top, logprob):
        by_text.setdefault(token_text(each), each.logprob)
    return by_text
