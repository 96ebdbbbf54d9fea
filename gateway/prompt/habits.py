"""Finds out from sample chats how a template wants earlier replies, and adapts a chat to that."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Any, Literal

from common.errors import RequestError
from gateway.prompt.template import ChatTemplate, to_json
from gateway.request import TemplateMessage

# The words of the sample chats, which no template has of its own.
QUESTION, THOUGHT, ANSWER, RESULT = "Zquestion", "Zthought", "Zanswer", "Zresult"
NAME, KEY, OTHER_KEY, VALUE = "zname", "zkeya", "zkeyb", "Zvalue"
CALL_IDS = ("zidaaaaaa", "zidbbbbbb")

_DESCRIPTION = "Zdescription"
_PROPERTIES = {key: {"type": "string", "description": "Text"} for key in (KEY, OTHER_KEY)}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [KEY]}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Habits:
    template: ChatTemplate
    shows_tools: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    reasoning_field: str | None = "reasoning_content"  # None if it renders no reasoning
    no_text: str | None = ""  # the content of a reply that has only calls
    wants_text_arguments: bool = False
    takes_text_with_calls: bool = True
    takes_several_calls: bool = True
    ids: Literal["any", "short", "numbered"] = "any"

    def sample(self, *turns: TemplateMessage, **options: Any) -> str:
        """Renders a question and `turns`, with a tool. Returns "" if the template refuses."""
        return self.sample_chat([{"role": "user", "content": QUESTION}, *turns], **options)

    def sample_chat(
        self,
        chat: list[TemplateMessage],
        *,
        has_tools: bool = True,
        opens_reply: bool = False,
        **variables: Any,
    ) -> str:
        function = {"name": NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}
        tools = [{"type": "function", "function": function}] * (has_tools and self.shows_tools)
        variables = {"add_generation_prompt": opens_reply, "enable_thinking": True} | variables
        with suppress(RequestError):
            messages = self.adapted(chat)
            return self.template.render(
                messages, tools=tools or self.template.no_tools, **variables
            )
        return ""

    def adapted(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """Adapts earlier replies, which may come from any model. None depends on a later turn."""
        result: list[TemplateMessage] = []
        numbers = count()
        for message, results in _with_results(messages):
            if message.get("tool_calls"):
                result += self._exchange(message, results, numbers)
            else:
                result += map(self._without_call, [message, *results])
        return list(map(self._with_reasoning_field, result))

    def _exchange(
        self, reply: TemplateMessage, results: list[TemplateMessage], numbers: Iterator[int]
    ) -> list[TemplateMessage]:
        """Adapts a reply with calls, and their results."""
        calls = [self._call(call, next(numbers)) for call in reply["tool_calls"]]
        owners = _owners(reply["tool_calls"], results)
        results = [
            result | {"tool_call_id": calls[at]["id"], "name": calls[at]["function"]["name"]}
            for result, at in zip(results, owners, strict=True)
        ]
        if reply["content"] and not self.takes_text_with_calls:
            thought = "\n\n".join(filter(None, [reply.get("reasoning_content"), reply["content"]]))
            reply = reply | {"content": "", "reasoning_content": thought}
        reply = reply | {"content": reply["content"] or self.no_text}
        if self.takes_several_calls:
            return [reply | {"tool_calls": calls}, *results]
        exchange = []
        for at, call in enumerate(calls):
            exchange.append(reply | {"tool_calls": [call]})
            exchange += [each for each, owner in zip(results, owners, strict=True) if owner == at]
            reply = {"role": "assistant", "content": self.no_text}
        return exchange

    def _without_call(self, message: TemplateMessage) -> TemplateMessage:
        """Adapts the id of a result whose call is not in the chat."""
        if message["role"] != "tool" or self.ids != "short":
            return message
        return message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}

    def _call(self, call: TemplateMessage, number: int) -> TemplateMessage:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        arguments = arguments if isinstance(arguments, dict) else {}  # as of a call that was cut
        arguments = to_json(arguments) if self.wants_text_arguments else arguments
        call_id = {
            "any": call["id"],
            "short": _short_id(call["id"]),
            "numbered": f"functions.{name}:{number}",
        }[self.ids]
        return call | {"id": call_id, "function": {"name": name, "arguments": arguments}}

    def _with_reasoning_field(self, message: TemplateMessage) -> TemplateMessage:
        thought = message.get("reasoning_content")
        return (
            message | {self.reasoning_field: thought}
            if thought and self.reasoning_field
            else message
        )


def reply(text: str = "", *arguments: dict[str, Any], thought: str = "") -> TemplateMessage:
    """Returns a sample reply, with a call for each of `arguments`."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": each}}
        for call_id, each in zip(CALL_IDS, arguments, strict=False)
    ]
    extras = {"tool_calls": calls, "reasoning_content": thought}
    return {"role": "assistant", "content": text} | {k: v for k, v in extras.items() if v}


def find_habits(template: ChatTemplate) -> Habits:
    # Kimi is trained on ids that hold the tool's name, and some of its templates show only the id.
    is_kimi = "<|tool_call_argument_begin|>" in template.source
    habits = Habits(template, ids="numbered" if is_kimi else "any")
    habits = replace(habits, shows_tools=_DESCRIPTION in habits.sample(opens_reply=True))
    habits = _with_call_habits(habits)
    for field in _REASONING_FIELDS:
        tried = replace(habits, reasoning_field=field)
        samples = reply(ANSWER, thought=THOUGHT), reply("", {KEY: VALUE}, thought=THOUGHT)
        if any(THOUGHT in tried.sample(each) for each in samples):
            return _with_text_habit(tried)
    return _with_text_habit(replace(habits, reasoning_field=None))


def _with_call_habits(habits: Habits) -> Habits:
    call, result = reply("", {KEY: VALUE}), _result()
    forms = [
        replace(habits, wants_text_arguments=is_text, no_text=no_text)
        for is_text, no_text in product((False, True), ("", None))
    ]
    # Of the two ways to have no text, the shorter renders neither an empty block nor a "None".
    shown = min(
        (form for form in forms if VALUE in form.sample(call)),
        key=lambda form: (form.wants_text_arguments, len(form.sample(call))),
        default=None,
    )
    habits = shown or replace(habits, shows_calls=False)
    long_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": "call_" + "a" * 24}]}
    if shown and ("[TOOL_CALLS]" in habits.template.source or not habits.sample(long_id)):
        habits = replace(habits, ids="short")
    return replace(
        habits,
        shows_results=RESULT in habits.sample(call, result, opens_reply=True),
        takes_several_calls=habits.sample(reply("", {KEY: VALUE}, {KEY: VALUE})).count(VALUE) > 1,
    )


def _with_text_habit(habits: Habits) -> Habits:
    """Text beside calls makes some templates refuse, lose the calls, or end the model's turn."""
    with_text, without = (
        habits.sample(reply(text, {KEY: VALUE}, thought=THOUGHT), _result(), opens_reply=True)
        for text in (ANSWER, "")
    )
    is_alike = with_text.partition(RESULT)[2] == without.partition(RESULT)[2]
    return replace(habits, takes_text_with_calls=VALUE in with_text and is_alike)


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _result() -> TemplateMessage:
    return {"role": "tool", "content": RESULT, "tool_call_id": CALL_IDS[0]}


def _with_results(
    messages: list[TemplateMessage],
) -> list[tuple[TemplateMessage, list[TemplateMessage]]]:
    """Pairs each message with the tools' results that follow it."""
    groups: list[tuple[TemplateMessage, list[TemplateMessage]]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _owners(calls: list[TemplateMessage], results: list[TemplateMessage]) -> list[int]:
    """Returns the index of each result's call: by its id, or else by its place."""
    by_id = {call["id"]: at for at, call in enumerate(calls)}
    by_id = by_id if len(by_id) == len(calls) else {}
    return [
        by_id.get(result.get("tool_call_id"), min(at, len(calls) - 1))
        for at, result in enumerate(results)
    ]
