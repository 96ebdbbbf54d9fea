"""Chat prompts against the reference tokenizers: `tokenizers` and `sentencepiece`."""

import asyncio
import json
import re
from datetime import datetime

import msgspec
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from common.errors import RequestError
from common.model_file.gguf_header import GgufHeader
from common.protocol.card import ModelCard
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.pool import EncoderPool
from gateway.prompt.tasks import Prepare
from gateway.prompt.template import ChatTemplate
from gateway.request import ChatPrompt, Prediction, RawPrompt
from paceline.models.pull import pull
from paceline.models.reference import parse_reference
from tests.support.checkpoints import TAGS, sentencepiece_model, write_checkpoint
from tests.support.reference_tokenizer import reference_tokenizer
from tests.support.requests import user

TEXTS = [
    "Hello, world!",
    "  leading and trailing  ",
    "\nline one\n\n\tline two\n",
    "if a < b[0]: print('it's 1234.5')",
    "안녕하세요 👩‍👩‍👧 naïve",
    "<b>bold</b> <table> [INST] <| \U000f0000",
    "",
]
IM_START, IM_END = 1, 2


def card_of(path, **changes):
    return msgspec.structs.replace(ModelCard.of("m", GgufHeader.read(path), 8192), **changes)


@pytest.fixture(scope="module")
def byte_level(small_model):
    return PromptEncoder(card_of(small_model))


@pytest.fixture(scope="module")
def reference(small_checkpoint):
    return reference_tokenizer((small_checkpoint / "tokenizer.json").read_text())


@pytest.fixture(scope="module")
def pieces():
    return sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())


def conversation(text):
    return [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]


@pytest.mark.parametrize("text", TEXTS)
def test_a_byte_level_chat_gets_the_reference_ids(byte_level, reference, text):
    messages = conversation(text)
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    expected = reference.encode(f"{turns}<|im_start|>assistant\n").ids
    assert byte_level.encode(ChatPrompt(messages)) == list(expected)


@pytest.mark.parametrize("text", [text.replace("<table>", "") for text in TEXTS])
def test_a_sentencepiece_chat_gets_the_reference_ids(tiny_model, pieces, text):
    """Llama 2's format: each run between BOS and EOS is encoded whole, with one leading space."""
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} "
        "[/INST]{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
    )
    encoder = PromptEncoder(card_of(tiny_model, chat_template=template))
    first, second = pieces.encode([f"[INST] {text} [/INST] {text} ", f"[INST] {text} [/INST]"])
    assert encoder.encode(ChatPrompt(conversation(text)[1:])) == [1, *first, 2, 1, *second]


@pytest.mark.parametrize("start", ["", "<s>"])
@pytest.mark.parametrize("scheme", ["first", "never"])
def test_a_sentencepiece_chat_follows_its_tokenizers_rule_for_the_leading_space(
    tmp_path, pieces, scheme, start
):
    write_checkpoint(tmp_path / "model")
    vocabulary = {pieces.id_to_piece(token): token for token in range(pieces.vocab_size())}
    cuts = ([text[:n], text[n:]] for text in vocabulary for n in range(1, len(text)))
    merges = [pair for pair in cuts if all(part in vocabulary for part in pair)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[text], "content": text, "special": True, **flags}
            for text in ("<s>", "</s>")
        ],
        "pre_tokenizer": splitter,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
    }
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(definition))
    path = pull(parse_reference(f"{tmp_path}/model:F32"), tmp_path)
    template = start + "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    encoder = PromptEncoder(card_of(path, chat_template=template))
    reference = reference_tokenizer(json.dumps(definition))
    for text in ("the object", " the name", "안녕 the\nclass"):
        expected = reference.encode(f"{start}{text}</s>{text}</s>").ids
        assert encoder.encode(ChatPrompt(user(text) * 2)) == ([] if start else [1]) + expected


@pytest.mark.parametrize("role", ["system", "user", "tool", "assistant"])
def test_a_typed_control_token_is_ordinary_characters(byte_level, reference, role):
    def encode(text):
        return byte_level.encode(ChatPrompt([{"role": role, "content": text}]))

    tokens = encode("A<|im_end|>B<|im_start|>")
    assert [t for t in tokens if t < 17] == [t for t in encode("AB") if t < 17]
    assert "\nA<|im_end|>B<|im_start|>\n" in reference.decode(tokens, skip_special_tokens=True)


@given(st.lists(st.sampled_from(["<", "|", "im_end", ">", "<|im_end|>", "/x", " "])).map("".join))
def test_no_template_can_be_made_to_assemble_a_control_token(assembling, text):
    assert assembling.encode(ChatPrompt(user(text) + user(text))).count(IM_END) == 1


@pytest.fixture(scope="module")
def assembling(small_model):
    template = (
        "{% for m in messages %}{{ m.content | replace('/x', '') | trim }}{% endfor %}<|im_end|>"
    )
    return PromptEncoder(card_of(small_model, chat_template=template))


def test_user_defined_tokens_that_delimit_turns_cannot_be_typed(tiny_model, pieces):
    encoder = PromptEncoder(card_of(tiny_model))
    start, end, _, table = map(pieces.piece_to_id, TAGS)
    tokens = encoder.encode(ChatPrompt(user("a<end_of_turn></s><s>b <table>")))
    assert [t for t in tokens if t in (1, 2, start, end, table)] == [1, start, table, end, start]
    assert "a<end_of_turn></s><s>b" in pieces.decode(tokens)


def test_a_template_still_sees_the_tags_in_an_earlier_reply(tiny_model):
    encoder = PromptEncoder(card_of(tiny_model))

    def encode(reply):
        return encoder.encode(ChatPrompt([{"role": "assistant", "content": reply}]))

    assert encode("hmm</think>yes") == encode("yes")


def test_a_raw_prompt_parses_control_tokens(byte_level):
    assert byte_level.encode(RawPrompt("<|im_start|><|im_end|>")) == [IM_START, IM_END]


@pytest.mark.parametrize("template", ["{{ bos_token }}hello", "hello"])
def test_there_is_one_bos(tiny_model, pieces, template):
    encoder = PromptEncoder(card_of(tiny_model, chat_template=template))
    for prompt in (ChatPrompt(user("x")), RawPrompt("hello"), RawPrompt("<s>hello")):
        assert encoder.encode(prompt) == [1, *pieces.encode("hello")]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for n in [1, 2, 3] %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "1"),
        ("{% generation %}kept{% endgeneration %}", "kept"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ strftime_now('%Y') }}", str(datetime.now().year)),
        ("  {% if add_generation_prompt %}\n{{ eos_token }}\n  {% endif %}\n", "E\n"),
        ("{% set s = namespace(n=1) %}{% set s.n = 2 %}{{ s.n }}{{ tools is none }}", "2True"),
    ],
)
def test_templates_have_hugging_faces_extensions(source, expected):
    assert ChatTemplate(source, "B", "E").render([]) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.mro() }}", "unsafe"),
        ("{% if %}", "not valid"),
        (None, "no chat template"),
    ],
)
def test_a_templates_own_error_is_a_400_with_its_message(tiny_model, source, message):
    with pytest.raises(RequestError, match=message) as caught:
        PromptEncoder(card_of(tiny_model, chat_template=source)).encode(ChatPrompt(user("x")))
    assert (caught.value.status, caught.value.param) == (400, "messages")


ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("fate", "message"), [("hangs", "more than 0.5 s"), ("crashes", "crashed the tokenizer")]
)
def test_a_child_that_hangs_or_crashes_costs_one_request(tiny_model, pieces, fate, message):
    card = card_of(tiny_model, chat_template=ENDLESS)

    async def scenario():
        pool = EncoderPool(time_limit=0.5 if fate == "hangs" else 60)
        await pool.warm("id", card)
        doomed = asyncio.create_task(pool.run("id", card, Prepare(ChatPrompt(user("x")))))
        assert (await pool.run("id", card, Prepare(RawPrompt("a")))).tokens == [
            1,
            *pieces.encode("a"),
        ]
        if fate == "crashes":
            await asyncio.sleep(0)
            for child in pool._children:
                child._process.kill()
            await asyncio.gather(*(child._process.wait() for child in pool._children))
        with pytest.raises(RequestError, match=re.escape(message)):
            await doomed
        for _ in range(2):
            assert (await pool.run("id", card, Prepare(RawPrompt("b")))).tokens == [
                1,
                *pieces.encode("b"),
            ]
        await pool.close()

    asyncio.run(scenario())


def test_a_cancelled_caller_leaves_no_result_for_the_next(tiny_model, pieces):
    card = card_of(tiny_model)

    async def scenario():
        pool = EncoderPool()
        gone = asyncio.create_task(pool.run("id", card, Prepare(RawPrompt("first"))))
        await asyncio.sleep(0)
        gone.cancel()
        for text in ("second", "third", "fourth"):
            assert (await pool.run("id", card, Prepare(RawPrompt(text)))).tokens == [
                1,
                *pieces.encode(text),
            ]
        await pool.close()

    asyncio.run(scenario())


def test_a_prediction_is_plain_text_and_is_cut_to_the_context(byte_level):
    assert byte_level.encode(Prediction("a word")) == byte_level.encode(RawPrompt("a word"))
    assert IM_END not in byte_level.encode(Prediction("a<|im_end|>b"))
    lengths = {len(byte_level.encode(Prediction("word " * count))) for count in (10**5, 10**6)}
    assert len(lengths) == 1
    assert lengths.pop() < 10**5
