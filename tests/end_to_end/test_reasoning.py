"""Stop strings, budgets and the reasoning flags, in every chat dialect, on a scripted model."""

import pytest

from tests.support.requests import CHAT, chat, refusal, user
from tests.support.scripted import sure_of
from tests.support.tools import PARIS, TOOLS, hermes_call, template

# The variables go where they do not move the start of the reply.
TEMPLATE = "[{{ enable_thinking }} {{ reasoning_effort }} {{ preserve_reasoning }}]" + template()
THINKING = {"type": "enabled", "budget_tokens": 3}


@pytest.fixture
def worker(start_worker):
    return start_worker(template=TEMPLATE)


def reason_until_stopped(worker, answer):
    """Makes the model repeat one word as its reasoning, and give an answer once that is closed."""
    vocabulary = worker.vocabulary

    def script(context):
        reply = b"".join(map(vocabulary.piece, context)).decode().rpartition("assistant\n")[2]
        _, is_closed, answered = reply.partition("</think>")
        rest = answer[len(answered) :] if is_closed else "<think>"[len(reply) :] or " so"
        tokens = vocabulary.tokenize(rest, parse_control=False) if rest else [vocabulary.eos]
        return sure_of(tokens[0], vocabulary.size)

    worker.target.script = worker.draft.script = script


def from_chat(gateway, **fields):
    message = gateway.http.post(CHAT, json=chat(**fields)).json()["choices"][0]["message"]
    return message.get("reasoning_content"), message["content"]


def from_messages(gateway, **fields):
    blocks = gateway.http.post("/v1/messages", json=chat(max_tokens=99, **fields)).json()["content"]
    return tuple(block[block["type"]] for block in blocks)


def from_responses(gateway, **fields):
    items = gateway.http.post("/v1/responses", json={"input": "Hi"} | fields).json()["output"]
    return tuple(item["content"][0]["text"] for item in items)


def test_a_stop_string_spares_reasoning_and_calls_but_not_a_plain_completion(gateway, worker):
    worker.say("<think>\nIn the sky\n</think>\n\nBlue is the answer")
    expected = ("In the sky", "Blue is")
    assert from_chat(gateway, stop=[" the", "\n"]) == expected
    assert from_messages(gateway, stop_sequences=[" the"]) == expected
    assert from_responses(gateway, stop=" the") == expected
    plain = gateway.http.post("/v1/completions", json={"prompt": "a", "stop": " the"})
    assert plain.json()["choices"][0]["text"] == "<think>\nIn"

    worker.say(hermes_call("weather", PARIS))
    (choice,) = gateway.http.post(CHAT, json=chat(tools=TOOLS, stop="Paris")).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == PARIS


def test_a_budget_ends_the_reasoning_in_every_dialect(gateway, worker):
    reason_until_stopped(worker, "42")
    expected = ("so so so", "42")
    assert from_chat(gateway, thinking_budget_tokens=3) == expected
    assert from_chat(gateway, reasoning_budget_tokens=3, json_schema={"const": 42}) == expected
    assert from_messages(gateway, thinking=THINKING) == expected
    assert from_responses(gateway, thinking_token_budget=3) == expected
    message = {"reasoning_budget_message": ". Enough.</think> More"}
    assert from_chat(gateway, thinking_budget_tokens=1, **message) == ("so. Enough.", "42")

    spelled = chat(thinking_budget_tokens=3, grammar='root ::= "<think>a</think>b"')
    assert refusal(gateway.http.post(CHAT, json=spelled)) == (400, "unsupported")
    assert gateway.http.post(CHAT, json=chat(thinking_budget_tokens=-2)).status_code == 400

    reason_until_stopped(worker, hermes_call("weather", PARIS))
    body = chat(thinking_budget_tokens=2, tools=TOOLS, tool_choice="required")
    (choice,) = gateway.http.post(CHAT, json=body).json()["choices"]
    assert choice["message"]["reasoning_content"] == "so so"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == PARIS


def variables_at(gateway, **fields):
    prompt = gateway.http.post("/apply-template", json=chat(**fields)).json()["prompt"]
    return prompt[1:].partition("]")[0].split()


def test_the_flags_are_defaults_that_a_request_overrides(worker, start_gateway):
    reason_until_stopped(worker, "42")
    gateway = start_gateway(
        *("--reasoning", "on", "--reasoning-budget", "1", "--reasoning-budget-message", "!"),
        *("--reasoning-format", "deepseek-legacy", "--reasoning-effort", "low"),
        "--no-reasoning-preserve",
    )
    assert variables_at(gateway) == ["True", "low", "False"]
    assert variables_at(gateway, reasoning_effort="none")[0] == "False"
    assert from_chat(gateway) == ("so!", "<think> so!\n</think>42")
    assert from_chat(gateway, reasoning_format="auto", thinking_budget_tokens=2)[0] == "so so!"
    assert from_chat(gateway, reasoning_format="none") == (None, "<think> so!\n</think>42")

    worker.target.passes.clear()
    assert from_messages(gateway, messages=user("Other"), cache_prompt=False) == ("so!", "42")
    prefilled = b"".join(map(worker.vocabulary.piece, worker.target.passes[0][0].tokens))
    assert prefilled.startswith(b"[True")


def test_reasoning_off_holds_for_a_model_that_ignores_its_switch(worker, start_gateway):
    reason_until_stopped(worker, "42")
    gateway = start_gateway("-rea", "off", "--reasoning-budget", "2")
    assert variables_at(gateway) == ["False"]
    assert from_chat(gateway) == (None, "42")
    assert from_chat(gateway, chat_template_kwargs={"enable_thinking": True}) == ("so so", "42")


def test_a_request_can_turn_off_the_reasoning_of_a_model_that_ignores_its_switch(gateway, worker):
    worker.say("<think>Hm</think>42")
    assert from_messages(gateway) == ("Hm", "42")  # which asks for nothing
    reason_until_stopped(worker, "42")
    assert from_chat(gateway, reasoning_effort="none") == (None, "42")
    assert from_chat(gateway, chat_template_kwargs={"enable_thinking": False}) == (None, "42")
    assert from_responses(gateway, reasoning={"effort": "none"}) == ("42",)
    assert from_messages(gateway, thinking={"type": "disabled"}) == ("42",)


def test_a_requests_effort_overrides_a_default_of_none(worker, start_gateway):
    gateway = start_gateway("--reasoning-effort", "none")
    assert variables_at(gateway) == ["False"]
    assert variables_at(gateway, reasoning_effort="high") == ["high"]
