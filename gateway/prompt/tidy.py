"""Rearranges a chat that a template would refuse, or would render with messages lost or moved.

What a template needs is found once, from sample chats, and never from the chat at hand. Each
message is then placed by what precedes it, so a chat that grows keeps its cached prefix. A chat
that the template takes as it is stays as it is.
"""

from functools import cached_property

from gateway.prompt.habits import KEY, THOUGHT, Habits, reply
from gateway.request import TemplateMessage

# These labels say whose text it is, when it has to go into a message of another role.
_SYSTEM_LABEL = "System message: "
_RESULT_LABEL = "Tool result: "
# Some templates refuse a reply that is empty, and most trim this one.
_NO_REPLY: TemplateMessage = {"role": "assistant", "content": " "}
_NO_QUESTION: TemplateMessage = {"role": "user", "content": ""}

# Pairs of messages that some templates refuse, each with a sample chat that has it. A run is then
# joined, and an interruption gets an empty reply before it.
_RUNS = {
    ("user", "user"): "user user",
    ("assistant", "assistant"): "user assistant assistant user",
    ("assistant", "call"): "user assistant call tool assistant user",
}
_INTERRUPTIONS = {("call", "user"): "user call user", ("tool", "user"): "user call tool user"}


class Tidier:
    """Tidies one template's chats: those with tools, or those without, as templates tell apart."""

    def __init__(self, habits: Habits, *, has_tools: bool) -> None:
        self._samples = _Samples(habits, has_tools=has_tools)

    def tidied(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        chat, turns = self._opening(messages[:count]), messages[count:]
        if not (chat and chat[-1]["role"] == "user") and self._needs_question_before(turns):
            chat.append(_NO_QUESTION)
        for message in turns:
            self._append(chat, message)
        return chat

    def _opening(self, systems: list[TemplateMessage]) -> list[TemplateMessage]:
        """Returns the system messages that a chat begins with, as the template takes them."""
        if not systems:
            return []
        joined = systems[0] | {"content": "\n\n".join(m["content"] for m in systems)}
        if self._samples.loses_system_message:
            return [joined | {"role": "user"}]
        return systems if systems[1:] and self._samples.takes_several_systems else [joined]

    def _needs_question_before(self, turns: list[TemplateMessage]) -> bool:
        kinds, takes = [_kind(message) for message in turns[:2]], self._samples.takes
        if kinds[:1] == ["user"]:
            return False
        if kinds == ["assistant", "user"]:  # a greeting
            return not takes("assistant user")
        return not (takes("system") and takes("assistant user") and takes(" ".join(kinds[:1])))

    def _append(self, chat: list[TemplateMessage], message: TemplateMessage) -> None:
        last, kind, samples = _kind(chat[-1]) if chat else "", _kind(message), self._samples
        if kind == "assistant" and not message["content"] and not samples.takes_empty_replies:
            message = message | _NO_REPLY
        if kind == "system" and not samples.takes_late_systems:
            message = {"role": "user", "content": _SYSTEM_LABEL + message["content"]}
            if last == "user" or (last == "tool" and not samples.keeps_task_before_user):
                chat[-1] = _extended(chat[-1], message)
            else:
                self._append(chat, message)
        elif kind == "tool" and last not in ("call", "tool") and not samples.takes_stray_results:
            self._append(chat, {"role": "user", "content": _RESULT_LABEL + message["content"]})
        elif (last, kind) in _RUNS and not samples.takes(_RUNS[last, kind]):
            chat[-1] = _extended(chat[-1], message)
        elif (last, kind) in _INTERRUPTIONS and not samples.takes(_INTERRUPTIONS[last, kind]):
            chat += [_NO_REPLY, message]
        else:
            chat.append(message)


class _Samples:
    """What a template does with sample chats, each written as the kinds of its messages."""

    def __init__(self, habits: Habits, *, has_tools: bool) -> None:
        self._habits, self._has_tools = habits, has_tools
        self._prompts: dict[str, str] = {}

    def takes(self, kinds: str) -> bool:
        """Whether the prompt has the text of every message, in order."""
        prompt, at = self._prompt(kinds), 0
        for index in range(len(kinds.split())):
            if (at := prompt.find(_text(index), at)) < 0:
                return False
        return True

    @cached_property
    def loses_system_message(self) -> bool:
        chats = ["system user"] + ["system user call tool"] * self._takes_tools
        return self.takes("user") and not all(_text(0) in self._prompt(each) for each in chats)

    @cached_property
    def takes_several_systems(self) -> bool:
        return self.takes("system system user")

    @cached_property
    def takes_late_systems(self) -> bool:
        chats = ["user system", "system user system assistant system user assistant user"]
        chats += ["system user call tool system"] * self._takes_tools
        return all(map(self.takes, chats)) and self._keeps_prefix("user", "system")

    @cached_property
    def takes_empty_replies(self) -> bool:
        return bool(self._prompt("user empty user"))

    @cached_property
    def takes_stray_results(self) -> bool:
        """Whether it takes results whose calls are gone, as from a chat that a client has cut."""
        return self.takes("user tool tool user tool")

    @cached_property
    def keeps_task_before_user(self) -> bool:
        """Whether a user's message after a result leaves what precedes it as it was. Many
        templates take it for a new question, and drop all the reasoning since the last one."""
        return self._keeps_prefix("user call tool", "user")

    @cached_property
    def _takes_tools(self) -> bool:
        return self._has_tools and self.takes("user call tool")

    def _keeps_prefix(self, kinds: str, added: str) -> bool:
        before, text, _ = self._prompt(kinds).partition(_text(len(kinds.split()) - 1))
        return bool(text) and self._prompt(f"{kinds} {added}").startswith(before)

    def _prompt(self, kinds: str) -> str:
        """Renders a sample chat. The prompt is empty if the template refuses."""
        if kinds not in self._prompts:
            messages = [_sample(kind, index) for index, kind in enumerate(kinds.split())]
            self._prompts[kinds] = self._habits.sample_chat(
                messages, has_tools=self._has_tools, opens_reply=True
            )
        return self._prompts[kinds]


def _kind(message: TemplateMessage) -> str:
    """Returns a message's role, or "call" for a reply with tool calls."""
    return "call" if message.get("tool_calls") else str(message["role"])


def _extended(first: TemplateMessage, second: TemplateMessage) -> TemplateMessage:
    """Joins two messages, in the role of the first."""
    joined = second | first
    for key in ("content", "reasoning_content"):
        if key in joined:
            joined[key] = "\n\n".join(filter(None, [first.get(key), second.get(key)]))
    return joined


def _text(index: int) -> str:
    return f"Zsample{index}"


def _sample(kind: str, index: int) -> TemplateMessage:
    if kind == "call":
        return reply("", {KEY: _text(index)}, thought=THOUGHT)
    if kind == "empty":
        return reply()
    # A result that follows a call gets that call's id. A stray one keeps an id of any length.
    return {"role": kind, "content": _text(index), "tool_call_id": "stray"}
