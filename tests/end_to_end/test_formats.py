"""A chat format with channels, through a gateway and a worker."""

from tests.support.requests import user
from tests.support.tools import PARIS, TEMPLATES, TOOLS

# The scripted model finds the start of its reply by ChatML's header.
TEMPLATE = (TEMPLATES / "openai-gpt-oss-120b.jinja").read_text() + "<|im_start|>assistant\n\n"
THOUGHT = "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{PARIS}"


def test_gpt_oss_calls_a_tool_answers_and_takes_another_turn(gateway, start_worker):
    worker, messages = start_worker(template=TEMPLATE), user("Weather?")
    gateway.wait_for_line("the chat format of scripted: Harmony")

    def reply(text, **options):
        worker.say(THOUGHT + text)
        completion = gateway.sdk.chat.completions.create(
            model="any", messages=messages, temperature=0, **options
        )
        messages.append(completion.choices[0].message.model_dump(exclude_none=True))
        assert messages[-1]["reasoning_content"] == "Look it up."
        return completion

    first = reply(CALL, tools=TOOLS)
    (call,) = messages[-1]["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": PARIS}
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Sunny"})
    second = reply("<|channel|>final<|message|>It is sunny.", tools=TOOLS)
    assert messages[-1]["content"] == "It is sunny."
    assert second.usage.prompt_tokens_details.cached_tokens > 0.95 * first.usage.prompt_tokens
    messages += user("Thanks")
    assert reply("<|channel|>final<|message|>Welcome.").choices[0].message.content == "Welcome."
    assert gateway.output.count("the chat format of") == 1
