"""Which vocabularies make a pair."""

import pytest

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from tests.support.checkpoints import TOKENS, sentencepiece_model
from worker.speculation.pairing import check_pair


def check(target, draft):
    check_pair(GgufHeader.read(target), GgufHeader.read(draft))


def test_a_little_padding_is_allowed_and_more_is_refused_with_both_sizes(
    make_tiny_model, tiny_model
):
    check(tiny_model, make_tiny_model(vocab_size=TOKENS + 128))
    with pytest.raises(SetupError, match="target has 600 tokens, and the draft 729"):
        check(tiny_model, make_tiny_model(vocab_size=TOKENS + 129))


def test_another_kind_of_tokenizer_is_named(small_model, tiny_model):
    with pytest.raises(SetupError, match=r"'gpt2'.*'llama'"):
        check(small_model, tiny_model)


def test_the_first_token_that_differs_is_named(make_tiny_model, tiny_model):
    other = make_tiny_model(tokenizer=sentencepiece_model(tags=("<a>", "<b>", "<c>", "<d>")))
    with pytest.raises(SetupError, match="token 5 is '</think>' in the target and '<c>'"):
        check(tiny_model, other)
