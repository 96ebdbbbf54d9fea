"""Rearranges a chat that a template would refuse, or would render with messages lost or moved.

What a template needs is found once, from sample chats, and never from the chat at hand. Each
message is then placed by what precedes it, so a chat that grows keeps its cached prefix. A chat
that the template takes as it is stays as it is.
"""

from functools import cached_property

from common.errors import RequestError
from gateway.prompt.template import ChatTemplate
from gateway.request import TemplateMessage

# These labels say whose text it is, when it has to go into a message of another role.
_SYSTEM_LABEL = "System message: "
_RESULT_LABEL = "Tool result: "
# Some templates refuse a reply that is empty, and most trim this one.
_NO_REPLY: TemplateMessage = {"role": "assistant", "content": " "}
_NO_QUESTION: TemplateMessage = {"role": "user", "content": ""}

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Text"}}}
_TOOL = {"name": "sample", "description": "A sample", "parameters": _PARAMETERS}
_CALL_ID = "a" * 9  # the length that Mistral's templates insist on


class Tidier:
    def __init__(self, template: ChatTemplate) -> None:
        self._needs = _Needs(template)

    def tidied(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        chat, turns = self._opening(messages[:count]), messages[count:]
        if self._lacks_question(chat, turns):
            chat.append(_NO_QUESTION)
        for message in turns:
            self._append(chat, message)
        return chat

    def _opening(self, systems: list[TemplateMessage]) -> list[TemplateMessage]:
        if not systems or (len(systems) > 1 and self._needs.takes("system system user")):
            return systems
        joined = systems[0] | {"content": "\n\n".join(m["content"] for m in systems)}
        return [joined | {"role": "user"} if self._needs.has_no_system_role else joined]

    def _lacks_question(self, chat: list[TemplateMessage], turns: list[TemplateMessage]) -> bool:
        """Whether the template needs a user's message before the first turn, and has none."""
        roles = [message["role"] for message in (*chat[-1:], *turns[:2])]
        if "user" in roles[: len(chat[-1:]) + 1]:
            return False
        return not self._needs.takes("assistant user" if "user" in roles else "system")

    def _append(self, chat: list[TemplateMessage], message: TemplateMessage) -> None:
        last = _kind(chat[-1]) if chat else "nothing"
        kind, takes = _kind(message), self._needs.takes
        if kind == "system" and not self._needs.takes_late_system_messages:
            message = {"role": "user", "content": _SYSTEM_LABEL + message["content"]}
            if last == "user" or (last == "tool" and not self._needs.keeps_prefix_after_result):
                chat[-1] = _extended(chat[-1], message)
            else:
                self._append(chat, message)
        elif kind == "tool" and last not in ("call", "tool") and not takes("user tool"):
            self._append(chat, {"role": "user", "content": _RESULT_LABEL + message["content"]})
        elif message["role"] == last in ("user", "assistant") and not self._needs.takes_run(
            last, kind
        ):
            chat[-1] = _extended(chat[-1], message)
        elif kind == "user" and last in ("call", "tool") and not self._needs.takes_user_after(last):
            chat += [_NO_REPLY, message]
        else:
            chat.append(message)


class _Needs:
    """What a template does with sample chats, each written as the kinds of its messages."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._prompts: dict[str, str] = {}

    def takes(self, kinds: str) -> bool:
        """Whether the prompt has the text of every message, in order."""
        prompt, at = self._prompt(kinds), 0
        for index, kind in enumerate(kinds.split()):
            if kind != "call" and (at := prompt.find(_text(index), at)) < 0:
                return False
        return bool(prompt)

    def takes_run(self, first: str, second: str) -> bool:
        """Whether two messages of one role may follow each other."""
        return self.takes(f"{first} {second}" if first == "user" else f"user {first} {second}")

    def takes_user_after(self, kind: str) -> bool:
        return self.takes("user call user" if kind == "call" else "user call tool user")

    @cached_property
    def has_no_system_role(self) -> bool:
        return self.takes("user") and _text(0) not in self._prompt("system user")

    @cached_property
    def takes_late_system_messages(self) -> bool:
        samples = ["user system", "system user system assistant system user assistant user"]
        samples += ["system user call tool system"] if self.takes("user call tool") else []
        return all(map(self.takes, samples))

    @cached_property
    def keeps_prefix_after_result(self) -> bool:
        """Whether a user's message leaves the prompt up to the last tool result as it was. Many
        templates take it for a new question, and drop all the reasoning since the last one."""
        before, result, _ = self._prompt("user call tool").partition(_text(2))
        return bool(result) and self._prompt("user call tool user").startswith(before)

    def _prompt(self, kinds: str) -> str:
        """Renders a sample chat. The prompt is empty if the template refuses."""
        if kinds not in self._prompts:
            messages = [_sample(kind, index) for index, kind in enumerate(kinds.split())]
            has_tools = "call" in kinds or "tool" in kinds
            tools = [{"type": "function", "function": _TOOL}] if has_tools else None
            try:
                prompt = self._template.render(messages, tools=tools or self._template.no_tools)
            except RequestError:
                prompt = ""
            self._prompts[kinds] = prompt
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
    return f"Sample{index}"


def _sample(kind: str, index: int) -> TemplateMessage:
    if kind == "call":
        function = {"name": _TOOL["name"], "arguments": {"x": "y"}}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]}
    result = {"tool_call_id": _CALL_ID, "name": _TOOL["name"]} if kind == "tool" else {}
    return {"role": kind, "content": _text(index)} | result
