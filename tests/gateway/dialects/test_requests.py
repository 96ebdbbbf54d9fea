"""From a body to a complete job."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import RequestError
from common.model_file.gguf_header import GgufHeader
from common.protocol.card import ModelCard
from common.protocol.messages import Job, encode
from gateway.dialects.openai.requests import parse_chat, parse_completion
from gateway.request import MixedPrompt, RawPrompt
from tests.support.requests import user

CARD = msgspec.structs.replace(ModelCard.of("m", GgufHeader({}), 100), vocabulary_size=50)


def job_for(card=CARD, flags=None, **fields):
    generation = parse_chat({"messages": user("x")} | fields).generation
    return generation.to_job([1] * 10, card, flags or {})


def test_a_request_beats_the_flags_which_beat_the_model_which_beats_the_fallback():
    card = msgspec.structs.replace(
        CARD, recommended_sampling={"temperature": 0.1, "top_k": 1, "top_p": 0.1}
    )
    sampling = job_for(card, {"temperature": 0.2, "top_k": 2}, temperature=0.3).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) == (
        0.3,
        2,
        0.1,
        0.05,
    )


def test_a_job_always_has_a_seed():
    assert job_for(seed=5).sampling.seed == 5
    assert job_for().sampling.seed != job_for().sampling.seed
    assert job_for(seed=-1).sampling.seed != job_for(seed=-1).sampling.seed


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, 90),
        ({"max_tokens": None}, 90),
        ({"max_tokens": -1}, 90),
        ({"max_tokens": 5000}, 90),
        ({"max_tokens": 7.0}, 7),
        ({"max_tokens": "7"}, 7),
        ({"n_predict": 7}, 7),
        ({"max_tokens": 9, "max_completion_tokens": 7}, 7),
    ],
)
def test_max_tokens_has_several_spellings_and_stays_within_the_context(fields, expected):
    assert job_for(**fields).max_tokens == expected


@pytest.mark.parametrize(
    ("prediction", "text"),
    [
        ({"type": "content", "content": "ab"}, "ab"),
        ({"content": [{"type": "text", "text": "a"}, "b"]}, "ab"),
        ({"type": "content", "content": ""}, None),
        (None, None),
    ],
)
def test_a_prediction_is_a_string_or_parts(prediction, text):
    found = parse_chat({"messages": user("x"), "prediction": prediction}).generation.prediction
    assert (found and found.text) == text


@pytest.mark.parametrize(
    ("prediction", "param"),
    [
        ("ab", "prediction"),
        ({"type": "content"}, "prediction.content"),
        ({"type": "file", "content": "a"}, "prediction.type"),
        ({"content": [{"type": "image_url"}]}, "prediction.content[0]"),
        ({"content": ["a"] * 5000}, "prediction"),
    ],
)
def test_a_bad_prediction_is_named(prediction, param):
    with pytest.raises(RequestError) as refusal:
        job_for(prediction=prediction)
    assert refusal.value.param == param


def test_ordinary_variations_of_messages_are_understood():
    parts = [{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts, "name": None},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
        {"role": "tool", "content": "", "tool_call_id": "1"},
    ]
    assert parse_chat({"messages": messages}).generation.prompts[0].messages == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": ""},
        {"role": "tool", "content": "", "tool_call_id": "1"},
    ]


def test_options_at_their_neutral_values_and_unknown_fields_change_nothing():
    neutral = {"n": 1, "tools": [], "logprobs": False, "response_format": {"type": "text"}}
    nulls = dict.fromkeys(["stop", "temperature", "logit_bias", "stream_options", "grammar"])
    fixed = {"seed": 1, "request_id": "a"}
    assert job_for(**fixed, **neutral, **nulls, user="u", novel={"x": 1}) == job_for(**fixed)
    assert (
        parse_completion({"prompt": "a", "grammar": "", "json_schema": {}}).generation.format
        is None
    )
    assert job_for(**fixed, tools=[{}], tool_choice="none", stop=[""]) == job_for(**fixed)


@pytest.mark.parametrize("bias", [{"3": -1, "4": False}, [[3, -1.0], [4, False]]])
def test_logit_bias_comes_in_openais_form_or_llama_servers(bias):
    sampling = job_for(logit_bias=bias).sampling
    assert (sampling.logit_bias, sampling.banned) == ({3: -1.0}, [4])


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "ftp:x"}}]}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [*user("x"), {"role": "user"}]}, "messages[1].content"),
        ({"messages": user(5)}, "messages[0].content"),
        ({"messages": IMAGE}, "messages[0].content[0]"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
        ({"messages": user("x") * 4097}, "messages"),
        ({"messages": user(["x"] * 3000) * 2}, "messages"),
        ({"bad_words": ["x"]}, "bad_words"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 2.5}, "top_k"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"stop": [5]}, "stop[0]"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"logit_bias": {"word": "high"}}, "logit_bias"),
        ({"logit_bias": {"50": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"request_id": "a b\r\n"}, "request_id"),
        ({"stream": "maybe"}, "stream"),
        ({"n": 65}, "n"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tools": [{"name": "f"}] * 2}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"name": "f"}], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.schema"),
        ({"json_schema": {"type": "object"}, "grammar": 'root ::= "a"'}, "grammar"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"functions": [{"name": "f"}]}, "functions"),
    ],
)
def test_bad_or_unsupported_input_is_a_400_that_names_the_field(fields, param):
    with pytest.raises(RequestError) as caught:
        job_for(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert f"`{param}`" in caught.value.message


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a", [RawPrompt("a")]),
        (["a", "7"], [RawPrompt("a"), RawPrompt("7")]),
        ([1, 2], [MixedPrompt([1, 2])]),
        ([1, "a"], [MixedPrompt([1, "a"])]),
        ([[1], "a"], [MixedPrompt([1]), RawPrompt("a")]),
    ],
)
def test_a_completion_takes_texts_and_token_ids(prompt, expected):
    assert parse_completion({"prompt": prompt}).generation.prompts == expected


@pytest.mark.parametrize(
    "fields", [{"prompt": []}, {"prompt": [1, [2]]}, {"prompt": ["a"] * 9, "n": 8}]
)
def test_no_prompts_and_too_many_are_refused(fields):
    with pytest.raises(RequestError, match="`prompt`"):
        parse_completion(fields)


FIELDS = "messages temperature top_k seed stop max_tokens logit_bias stream_options n tool_choice"
FIELDS += " tools response_format logprobs chat_template_kwargs"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "1", "type"]), inner)
    ),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(FIELDS.split()), JSON, max_size=2))
def test_any_body_gives_a_job_that_a_worker_can_read_or_a_400(fields):
    try:
        outcome = job_for(**fields)
    except RequestError as error:
        outcome = error
    if isinstance(outcome, RequestError):
        assert (outcome.status, bool(outcome.param)) == (400, True)
    else:
        assert msgspec.json.decode(encode(outcome), type=Job) == outcome
