"""Real models behind `paceline up`, used through the openai and anthropic SDKs."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import pydantic
import pytest

from benchmarks.structured import SCHEMAS, check_reply
from tests.support.processes import SMALL_BATCHES, Server, run_paceline
from tests.support.requests import user
from tests.support.tools import TOOLS, WEATHER

QUESTION = "What is the weather in Paris?"
# With no grammar, a model this small may copy tags or refuse. Only the tool gives it the number.
PROSE = {"grammar": 'root ::= "The temperature in Paris is " [0-9]{2}'}
# llama.cpp's logits for Q8_0 weights vary with the shape of a batch.
LOGPROB_TOLERANCE = 0.35


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    continent: Literal["Europe", "Asia", "Africa"]


class Answer(pydantic.BaseModel):
    capital: City


@pytest.fixture(scope="module")
def server(medium_model, small_model):
    models = ("-m", medium_model, "-md", small_model)
    server = Server("up", *models, "--speculate", "3", "--temp", "0", *SMALL_BATCHES)
    yield server
    server.close()


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def test_each_sdk_parses_a_reply_into_a_model(server, claude):
    question = user("Give the capital of France as JSON, with its name and continent.")
    options = {"model": "any", "messages": question}
    with server.sdk.chat.completions.stream(**options, response_format=Answer) as stream:
        streamed = stream.get_final_completion()
    answers = [
        server.sdk.chat.completions.parse(**options, response_format=Answer)
        .choices[0]
        .message.parsed,
        streamed.choices[0].message.parsed,
        server.sdk.responses.parse(model="any", input=question, text_format=Answer).output_parsed,
        claude.messages.parse(**options, max_tokens=99, output_format=Answer).parsed_output,
    ]
    assert {answer.capital.name for answer in answers} <= {"Paris", "France"}


def test_json_object_and_gbnf(server):
    def ask(text, **options):
        reply = server.sdk.chat.completions.create(model="any", messages=user(text), **options)
        return reply.choices[0].message.content

    text = ask('Repeat: {"a": 1}', response_format={"type": "json_object"}, max_tokens=99)
    assert isinstance(json.loads(text), dict)
    gbnf = 'root ::= "I say " ("yes" | "no") " " [0-9]{2}'
    assert ask("Is water wet?", extra_body={"grammar": gbnf}).rstrip("0123456789") in (
        "I say yes ",
        "I say no ",
    )


def test_a_tool_round_trip_with_openais_sdk(server):
    messages, options = user(QUESTION), {"model": "any", "tools": TOOLS[:1], "max_tokens": 60}
    first = server.sdk.chat.completions.create(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **options
    ).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)["city"]) == (
        "tool_calls",
        "Paris",
    )
    messages += [
        first.message,
        {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees."},
    ]
    answer = server.sdk.chat.completions.create(
        messages=messages, tool_choice="none", extra_body=PROSE, **options
    )
    assert "23" in answer.choices[0].message.content


def test_a_tool_round_trip_with_anthropics_sdk(claude):
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    messages, options = user(QUESTION), {"model": "any", "tools": tools, "max_tokens": 60}
    with claude.messages.stream(
        messages=messages, tool_choice={"type": "tool", "name": "weather"}, **options
    ) as stream:
        (use,) = stream.get_final_message().content
    assert use.input["city"] == "Paris"
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "It is 23 degrees."}
    messages += [{"role": "assistant", "content": [use]}, *user([result])]
    answer = claude.messages.create(
        messages=messages, tool_choice={"type": "none"}, extra_body=PROSE, **options
    )
    assert "23" in answer.content[0].text


def test_a_last_assistant_message_is_continued(claude):
    messages = [
        *user("Count from one to five."),
        {"role": "assistant", "content": "One, two, three,"},
    ]
    assert (
        claude.messages.create(model="any", messages=messages, max_tokens=1).content[0].text
        == " four"
    )


def test_logprobs_agree_with_and_without_a_draft(server, medium_model, cleanup):
    plain = Server("up", "-m", medium_model, "--speculate", "off", "--temp", "0", *SMALL_BATCHES)
    cleanup.callback(plain.close)
    options = {"model": "any", "messages": user("List the days of the week."), "max_tokens": 24}
    replies = [
        each.sdk.chat.completions.create(**options, logprobs=True) for each in (server, plain)
    ]
    drafted, alone = (reply.choices[0].logprobs.content for reply in replies)
    assert replies[0].timings["draft_n_accepted"] > 5
    compared = 0
    for ours, theirs in zip(drafted, alone, strict=False):
        # Where the replies diverge, each has its likeliest token, so this checks for a near-tie.
        assert ours.logprob == pytest.approx(theirs.logprob, abs=LOGPROB_TOLERANCE)
        compared += 1
        if ours.token != theirs.token:
            break
    assert compared > 5


def test_sampled_replies_match_their_schemas_under_ones_own_template(
    small_model, tmp_path, cleanup
):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    )
    (path := tmp_path / "é.jinja").write_text(f"\ufeff{source}<|im_start|>assistant\n\n")
    server = Server("up", "-m", small_model, "--chat-template-file", path, *SMALL_BATCHES)
    cleanup.callback(server.close)
    assert (
        server.http.post("/apply-template", json={"messages": user("x")})
        .json()["prompt"]
        .startswith("<|im_start|>user")
    )
    with ThreadPoolExecutor(4) as clients:
        outcomes = list(clients.map(lambda name: check_reply(server.url, name, 0, 100), SCHEMAS))
    assert outcomes.count("valid") + outcomes.count("cut") == len(SCHEMAS)
    assert outcomes.count("valid") > len(SCHEMAS) / 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), (b"{% if %}", "not valid"), (b" ", "empty"), (b"\xff", "decode")],
)
def test_a_bad_template_file_is_named_before_any_model_is_fetched(tmp_path, content, cause):
    if content:
        (tmp_path / "t.jinja").write_bytes(content)
    done = run_paceline("plan", "-m", "no/such", "--chat-template-file", tmp_path / "t.jinja")
    assert (done.returncode, "t.jinja" in done.stderr, cause in done.stderr) == (2, True, True)
