"""Untidy chats under each of llama.cpp's templates: nothing is refused, lost or moved, and a chat
that grows keeps its prompt."""

import random
import re
from itertools import pairwise

import pytest

from gateway.prompt.tidy import Tidier
from tests.gateway.prompt.test_templates import (
    SOURCES,
    TOOLS,
    render,
    renderer_of,
    without_reminders,
)

NOT_FOR_CHATS = re.compile("-tts|-ASR|translategemma")
NAMES = [name for name in SOURCES if not NOT_FOR_CHATS.search(name)]
KINDS = ["system", "user", "assistant", "call", "tool"]
TOOL = TOOLS[1:]
# Even in a tidy chat, a new question makes these rewrite earlier turns: they drop the tags of
# reasoning, or move the tools or the system message to that question.
REWRITE_AT_A_QUESTION = re.compile(r"Qwen3\.5|StepFun|DeepSeek-V3\.2|Mistral-(Small|Nemo)")
CHATS = 5  # for each template, with and without tools


def chat_of(kinds, *, thinks=False):
    """Returns a message of each kind, with a word of its own."""
    messages, call_id = [], "orphan"
    for index, kind in enumerate(kinds.split()):
        message = {"role": kind, "content": f"Word{index}x"}
        if kind == "call":
            call_id = f"call{index:05}"
            function = {"name": "edit", "arguments": {"path": message["content"]}}
            calls = [{"id": call_id, "type": "function", "function": function}]
            message = {"role": "assistant", "content": "", "tool_calls": calls}
            message |= {"reasoning_content": "Hm."} if thinks else {}
        messages.append(message | ({"tool_call_id": call_id} if kind == "tool" else {}))
    return messages


def prompt_of(name, kinds, tools, **options):
    return without_reminders(render(name, chat_of(kinds, **options), tools)[0], r"Word\d+x")


def words_in(prompt):
    return [int(number) for number in re.findall(r"Word(\d+)x", prompt)]


def first_rewrite(name, kinds, tools, **options):
    """Grows a chat, and returns the first request whose prompt, up to its last message, the next
    one does not begin with. A request never ends in a reply."""
    kinds = kinds.split()
    ends = [n + 1 for n, kind in enumerate(kinds) if kind not in ("assistant", "call")]
    requests = [" ".join(kinds[:end]) for end in ends if set(kinds[:end]) != {"system"}]
    prompts = [prompt_of(name, request, tools, **options) for request in requests]
    for request, (before, after) in zip(requests, pairwise(prompts), strict=False):
        if not after.startswith(before[: before.rindex("Word")]):
            return request
    return None


def untidy_chats(name, tools):
    rng = random.Random(name)
    kinds = KINDS if tools else KINDS[:3]
    for _ in range(CHATS):
        yield " ".join([*rng.choices(kinds, k=rng.randint(1, 7)), rng.choice(["user", "system"])])


@pytest.mark.parametrize("name", NAMES)
def test_any_chat_renders_whole_and_in_order_and_grows_only_at_its_end(name):
    is_rewritten = first_rewrite(name, "system user call tool assistant user", TOOL) is not None
    assert is_rewritten == bool(REWRITE_AT_A_QUESTION.search(name))
    for tools in ([], TOOL):
        for kinds in untidy_chats(name, tools):
            words, expected = words_in(prompt_of(name, kinds, tools)), range(len(kinds.split()))
            if "Mistral" in name and is_rewritten:  # which also drop any text beside a call
                assert words[-1] == expected[-1], kinds
                continue
            assert words == list(expected), kinds
            assert is_rewritten or first_rewrite(name, kinds, tools) is None, kinds


@pytest.mark.parametrize("name", NAMES)
def test_system_messages_within_a_task_cost_none_of_its_cached_prompt(name):
    # A template that keeps only the last reply's reasoning loses that much in any case.
    thinks = first_rewrite(name, "user call tool call tool", TOOL, thinks=True) is None
    kinds = "system user system call tool system call tool system system"
    assert words_in(prompt_of(name, kinds, TOOL)) == list(range(10))
    assert first_rewrite(name, kinds, TOOL, thinks=thinks) is None


@pytest.mark.parametrize("name", NAMES)
def test_a_tidy_chat_is_left_as_it_is(name):
    tidier = Tidier(renderer_of(name).habits, has_tools=False)
    chat = chat_of("user assistant user")
    assert tidier.tidied(chat) == chat


@pytest.mark.parametrize(
    ("name", "kinds", "expected"),
    [
        ("Qwen3.5-4B", "system system user", "system\nWord0x\n\nWord1x<|im_end|>"),
        ("Qwen3.5-4B", "user system", "user\nWord0x\n\nSystem message: Word1x<|im_end|>"),
        ("Qwen3.5-4B", "system assistant user", "Word0x<|im_end|>\n<|im_start|>assistant\nWord1x"),
        ("Qwen-Qwen3-0.6B", "user system", "<|im_start|>system\nWord1x<|im_end|>"),
        ("google-gemma-2-2b-it", "system assistant user", "user\nWord0x<end_of_turn>"),
        ("openai-gpt-oss-120b", "user call tool system", "user<|message|>System message: Word3x"),
        ("openai-gpt-oss-120b", "tool user", "user<|message|>Tool result: Word0x"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "user call tool user", "[INST]Word3x[/INST]"),
    ],
)
def test_each_message_goes_where_the_template_has_room_for_it(name, kinds, expected):
    assert expected in prompt_of(name, kinds, TOOL if "call" in kinds else [])


def test_an_empty_reply_reaches_a_template_that_refuses_one():
    messages = chat_of("user assistant user")
    messages[1]["content"] = ""
    assert words_in(render("mistralai-Ministral-3-14B-Reasoning-2512", messages, [])[0]) == [0, 2]
