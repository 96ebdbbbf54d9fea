"""Samplers, echo, progress and llama-server's other options, from a request to its reply."""

import json
import math

import numpy as np
import pytest

from tests.support.requests import CHAT, Resumed, Stream, chat, new_id, user
from tests.support.waiting import wait_for

COMPLETIONS = "/v1/completions"
LONG_PROMPT = " ".join(map(str, range(100, 200)))
LIKELY = {" red": 0.5, " blue": 0.3, "\n": 0.2}


def post(gateway, route, **body):
    response = gateway.http.post(route, json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def with_three_words(worker):
    """Has the model give the same three tokens the same probabilities after any text."""
    logits = np.full(worker.vocabulary.size, -40, np.float32)
    for text, probability in LIKELY.items():
        logits[worker.vocabulary.tokenize(text, parse_control=False)] = math.log(probability)
    worker.target.script = worker.draft.script = lambda context: logits
    return worker


@pytest.fixture
def words(worker):
    return with_three_words(worker)


def text_for(gateway, **fields):
    body = {"prompt": "Say", "temperature": 0, "n_predict": 5} | fields
    return post(gateway, "/completion", **body)["content"]


def test_each_sampler_changes_the_text_as_it_should(gateway, words):
    plain, dry = " red" * 5, {"dry_multiplier": 1}
    assert text_for(gateway) == plain
    assert text_for(gateway, **dry) == " red red red blue red"
    assert text_for(gateway, **dry, dry_allowed_length=3, dry_base=0) == " red red red red blue"
    assert text_for(gateway, **dry, dry_penalty_last_n=2) == plain
    assert text_for(gateway, **dry, dry_sequence_breakers=["ed"]) == plain
    assert text_for(gateway, **dry, dry_sequence_breakers='["ed"]') == plain
    assert text_for(gateway, **dry, samplers=["top-k", "tfs_z", "temp"]) == plain
    assert text_for(gateway, xtc_probability=1, xtc_threshold=0.25) == " blue" * 5
    assert text_for(gateway, xtc_probability=1, samplers="tx") == plain
    assert text_for(gateway, xtc_probability=1, samplers="xtc;temp") == "\n" * 5
    assert text_for(gateway, typical_p=0.1) == " blue" * 5
    assert text_for(gateway, top_n_sigma=1, temperature=50, seed=1) == plain


def test_flags_give_the_samplers_defaults(start_gateway, words):
    flags = ["--dry-multiplier", "1", "--dry-penalty-last-n", "-1", "--xtc-threshold", "0.25"]
    flags += ["--dry-sequence-breaker", ",", "--dry-sequence-breaker", r"\x65d"]
    gateway = start_gateway(*flags, "--samplers", "dry;xtc;temperature")
    assert text_for(gateway) == " red" * 5
    assert text_for(gateway, dry_sequence_breakers=[]) == " red red red blue red"
    assert text_for(gateway, xtc_probability=1, dry_multiplier=0, top_k=1) == " blue" * 5
    shown = gateway.get("/props")["default_generation_settings"]["params"]
    assert (shown["dry_multiplier"], shown["samplers"]) == (1, ["dry", "xtc", "temperature"])


def test_sampled_text_is_the_same_after_a_failover(gateway, words, start_worker):
    samplers = {"dry_multiplier": 0.8, "xtc_probability": 0.5, "typical_p": 0.9, "top_n_sigma": 9}
    body = chat(temperature=1, seed=7, max_tokens=40, **samplers)
    expected = Stream(gateway, body).finish().text
    words.hold()
    stream = Stream(gateway, body)
    words.allow(3)
    words.wait_until_held()
    successor = start_worker()
    with_three_words(successor)
    words.link.drain(30)
    assert stream.finish().text == expected
    assert gateway.get(f"/v1/requests/{stream.id}")["failovers"] == 1


def test_logit_bias_takes_text(gateway, words):
    assert text_for(gateway, logit_bias=[[" red", False]]) == " blue" * 5
    assert text_for(gateway, logit_bias={" red blue": -1}) == "\n" * 5
    assert text_for(gateway, logit_bias=[[" blue", 0.3]]) == " red" * 5
    assert text_for(gateway, logit_bias=[[" blue blue", 0.3]]) == " blue" * 5


def test_post_sampling_probs_are_those_of_the_tokens_that_survive(gateway, words):
    fields = {"max_tokens": 1, "top_k": 2, "temperature": 0.5, "seed": 1, "n_probs": 5}
    plain = post(gateway, "/completion", prompt="Say", **fields)
    fields["post_sampling_probs"] = True
    own = post(gateway, "/completion", prompt="Say", **fields)
    as_chat = post(gateway, CHAT, messages=user("Say"), **fields)["choices"][0]["logprobs"]
    expected = {" red": 25 / 34, " blue": 9 / 34}
    for (entry,) in (own["completion_probabilities"], as_chat["content"]):
        assert {top["token"]: top["prob"] for top in entry["top_probs"]} == pytest.approx(expected)
        assert entry["prob"] == pytest.approx(expected[entry["token"]])
    assert own["content"] == plain["content"]


def test_echo_gives_the_prompt_and_its_logprobs_before_the_reply(gateway, words):
    prompt = "<|im_start|> blue 🦦\n red"
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    (choice,) = gateway.sdk.completions.create(model="any", **body).choices
    scores = choice.logprobs
    assert choice.text == prompt + " red"
    assert scores.tokens[:2] + scores.tokens[-3:] == ["<|im_start|>", " blue", "\n", " red", " red"]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    known = np.exp([scores.token_logprobs[at] for at in (1, -3, -2, -1)])
    assert known == pytest.approx([0.3, 0.2, 0.5, 0.5])
    assert list(scores.top_logprobs[1]) == [" red", " blue"]
    assert scores.text_offset[:2] + scores.text_offset[-3:] == [0, 12, 19, 20, 24]

    parts = [chunk["choices"][0] for chunk in post(gateway, COMPLETIONS, **body, stream=True)]
    assert [part["text"] for part in parts] == [prompt, " red", ""]
    for name, values in scores.model_dump().items():
        assert parts[0]["logprobs"][name] + parts[1]["logprobs"][name] == values


@pytest.mark.parametrize("logprobs", [None, 0])
def test_echo_with_no_new_tokens_gives_each_choice_its_own_prompt(gateway, words, logprobs):
    ids = words.vocabulary.tokenize("Say blue", parse_control=False)
    body = {"prompt": [ids, "A"], "n": 2, "echo": True, "max_tokens": 0, "logprobs": logprobs}
    reply = post(gateway, COMPLETIONS, **body, stop=list(LIKELY))
    assert [each["text"] for each in reply["choices"]] == ["Say blue"] * 2 + ["A"] * 2
    assert {each["finish_reason"] for each in reply["choices"]} == {"length"}
    assert reply["usage"]["completion_tokens"] == 0
    if logprobs is not None:
        scores = [each["logprobs"]["token_logprobs"] for each in reply["choices"]]
        assert scores == [[None, pytest.approx(math.log(0.3))]] * 2 + [[None]] * 2


def test_a_prompt_is_scored_once_across_a_failover_and_a_resume(gateway, worker, start_worker):
    body = {"prompt": LONG_PROMPT, "echo": True, "logprobs": 0, "max_tokens": 2, "temperature": 0}
    expected = post(gateway, COMPLETIONS, **body, stream=True)
    worker.hold()
    body |= {"stream": True, "request_id": new_id(), "return_progress": True}
    with gateway.http.stream("POST", COMPLETIONS, json=body) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data: {"))
        worker.allow(2)
        progress = [json.loads(next(lines)[6:])["prompt_progress"] for _ in range(3)]
        assert 0 < progress[-1]["processed"] < progress[-1]["total"]
        start_worker()
        worker.link.drain(30)
        first = [json.loads(line[6:]) for line in lines]
    for chunks in (first, Resumed(gateway, body["request_id"]).finish().chunks):
        choices = [chunk["choices"] for chunk in chunks if "prompt_progress" not in chunk]
        assert choices == [chunk["choices"] for chunk in expected]


@pytest.mark.parametrize(
    ("route", "prompt"),
    [
        (CHAT, {"messages": user(LONG_PROMPT)}),
        (COMPLETIONS, {"prompt": LONG_PROMPT}),
        ("/completion", {"prompt": LONG_PROMPT}),
        ("/v1/responses", {"input": LONG_PROMPT}),
    ],
)
def test_progress_comes_before_the_text_to_clients_that_ask(gateway, words, route, prompt):
    body = prompt | {"max_output_tokens": 2, "stream": True}
    chunks = post(gateway, route, **body, return_progress=True)
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    processed, total = [report["processed"] for report in reports], reports[0]["total"]
    assert processed == sorted({0, *processed, total})
    assert len(processed) > 2
    assert list(reports[0]) == ["total", "cache", "processed", "time_ms"]
    wait_for(lambda: not gateway.busy_slots())
    again = post(gateway, route, **body, return_progress=True)
    assert {c["prompt_progress"]["cache"] for c in again if "prompt_progress" in c} == {total - 1}
    assert not any("prompt_progress" in chunk for chunk in post(gateway, route, **body))


def test_llama_servers_clients_find_a_fingerprint_a_count_and_prompt_objects(gateway, worker):
    reply = post(gateway, CHAT, **chat(max_tokens=1))
    chunks = post(gateway, COMPLETIONS, prompt="a", max_tokens=2, stream=True)
    (fingerprint,) = {each["system_fingerprint"] for each in (reply, *chunks)}
    assert fingerprint.startswith("paceline-")
    count = {"object": "response.input_tokens", "input_tokens": reply["usage"]["prompt_tokens"]}
    for route in (f"{CHAT}/input_tokens", "/chat/completions/input_tokens"):
        assert post(gateway, route, **chat()) == count
    assert text_for(gateway, prompt={"prompt_string": "Hi"}) == text_for(gateway, prompt="Hi")
    prompts = ["a b", {"prompt_string": "a b c", "multimodal_data": []}, [5]]
    results = post(gateway, "/completion", prompt=prompts, n_predict=1)
    assert [each["tokens_evaluated"] for each in results] == [2, 3, 1]


def test_a_harness_can_tokenize_through_the_gateway(gateway, worker):
    end = gateway.get("/tokenizer_info")["eos_token"]
    tokens = post(gateway, "/tokenize", prompt=end, add_special_tokens=False)["tokens"]
    assert tokens == [worker.vocabulary.eos]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": {"prompt_string": "a", "multimodal_data": ["AA"]}}, "prompt.multimodal_data"),
        ({"prompt": [1, {"prompt_string": "a"}]}, "prompt"),
        ({"echo": True, "suffix": "b"}, "echo"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"xtc_probability": 2}, "xtc_probability"),
        ({"dry_allowed_length": -1}, "dry_allowed_length"),
        ({"dry_sequence_breakers": "\n"}, "dry_sequence_breakers"),
        ({"dry_sequence_breakers": list(map(str, range(65)))}, "dry_sequence_breakers"),
        ({"samplers": ["best"]}, "samplers"),
        ({"samplers": ["adaptive_p"], "adaptive_target": 0.5}, "adaptive_target"),
        ({"logit_bias": {"a" * 70_000: 1}}, "logit_bias"),
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name(gateway, fields, param):
    response = gateway.http.post(COMPLETIONS, json={"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
