"""Converts Anthropic's turns of content blocks to the messages that templates take."""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from common.errors import RequestError
from gateway.attachments import Attachment
from gateway.dialects import chats, parts
from gateway.dialects.fields import MAX_TOOLS, invalid, required, unsupported_type
from gateway.dialects.parts import Part, Parts
from gateway.request import TemplateMessage, Tool

_REMINDER = "<system-reminder>"
# At these words, Claude Code takes the attachment out. Otherwise it would join the refused message
# to the user's next one, and be refused for ever.
_UNREADABLE = {"document": "Could not process PDF: "}


class ClientTool(msgspec.Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ChangedTool(msgspec.Struct):
    name: str | None = None
    definition: ClientTool | None = None


class ContentBlock(Part):
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Parts | dict[str, Any] = None  # some server tools return an object
    is_error: bool | None = None
    tool: ChangedTool | None = None


class TurnConfig(msgspec.Struct):
    effort: str | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]
    clear_at: str | None = None
    output_config: TurnConfig | None = None


class Transcript:
    """A request's messages, and its tools, which those messages can add to."""

    def __init__(self, system: Parts, turns: list[Turn], tools: list[ClientTool]) -> None:
        self.messages: list[TemplateMessage] = []
        self.tools = [_tool(each, f"tools[{index}]") for index, each in enumerate(tools)]
        self.removed: set[str] = set()  # still listed for the cache's sake, but not to be called
        self._defined: dict[str, Tool] = {}
        self._add({"role": "system"} | parts.content_of(system, "system"))
        roles = [turn.role for turn in turns]
        newest = parts.newest_question(roles)
        last_user = max((i for i, role in enumerate(roles) if role == "user"), default=0)
        for index, turn in enumerate(turns):
            if turn.clear_at != "next_user_message" or index >= last_user:
                self._add_turn(turn, f"messages[{index}].content", is_newest=index == newest)
        if not self.messages:
            self.messages.append({"role": "system", "content": ""})

    def _add_turn(self, turn: Turn, path: str, *, is_newest: bool) -> None:
        """Adds a turn. Each tool result becomes a message of its own, before the rest."""
        blocks = (
            [ContentBlock(text=turn.content)] if isinstance(turn.content, str) else turn.content
        )
        texts: list[str | Attachment] = []
        calls, has_results = [], False
        for index, block in enumerate(blocks):
            at = f"{path}[{index}]"
            if block.type == "tool_use" and turn.role == "assistant":
                calls.append(chats.call(block.id, required(block.name, f"{at}.name"), block.input))
            elif block.type == "tool_result":
                self._add(self._result(block, at))
                has_results = True
            elif block.type in ("tool_addition", "tool_removal"):
                texts.append(self._change_tools(block, at))
            elif not block.is_reasoning:
                texts += _read(block, at, is_newest=is_newest)
        shown = (each if isinstance(each, str) else each.marker for each in texts)
        said = [text.lstrip() for text in shown if text.strip()]
        if has_results and not (said or calls):
            return
        # Claude Code's reminders beside a result are no new question, and must not end the task.
        is_reminder = has_results and not calls and all(t.startswith(_REMINDER) for t in said)
        message = {"role": "system" if is_reminder else turn.role} | parts.joined(texts)
        extras = {"reasoning_content": parts.reasoning_of_parts(blocks), "tool_calls": calls}
        self._add(message | {key: value for key, value in extras.items() if value})

    def _add(self, message: TemplateMessage) -> None:
        """Adds a message. As in Anthropic's API, consecutive turns of one role are merged."""
        last = self.messages[-1] if self.messages else {}
        if message["role"] == "system":
            message["content"] = parts.without_billing_header(message["content"])
            if not message["content"]:
                return
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            texts = [
                key for key in ("content", "reasoning_content") if key in last.keys() & message
            ]
            images = last.get(parts.IMAGES, []) + message.get(parts.IMAGES, [])
            last |= message | {key: f"{last[key]}\n{message[key]}" for key in texts}
            last |= {parts.IMAGES: images} if images else {}
        else:
            self.messages.append(message)

    def _result(self, block: ContentBlock, path: str) -> TemplateMessage:
        path = f"{path}.content"
        result = parts.content_of_result(block.content, path, describe_tool=self._describe)
        if block.is_error:
            result["content"] = f"Error: {result['content']}"
        return {"role": "tool", **result, "tool_call_id": block.tool_use_id or ""}

    def _change_tools(self, block: ContentBlock, path: str) -> str:
        """Takes in a tool that a system message adds or removes, and returns the text for it."""
        change = required(block.tool, f"{path}.tool")
        name = change.name
        if change.definition:
            added = replace(_tool(change.definition, f"{path}.tool.definition"), is_deferred=True)
            name, self.tools = added.name, chats.with_loaded(self.tools, [added])
            if len(self.tools) > MAX_TOOLS:
                raise invalid(f"{path}.tool", f"is one tool more than the {MAX_TOOLS} allowed")
        name = required(name, f"{path}.tool.name")
        if block.type == "tool_removal":
            self.removed.add(name)
            return f"The tool `{name}` is no longer available."
        self.removed.discard(name)
        return self._describe(name)

    def _describe(self, name: str) -> str:
        """Returns the text for a reference to a tool: a deferred one is defined only here."""
        tool = next((each for each in self.tools if each.name == name), None)
        if tool is None:
            return f"The tool `{name}` is not available."
        # A short reference may name a long definition, so that is given only once.
        is_defined, self._defined[name] = self._defined.get(name) is tool, tool
        return chats.announcement(replace(tool, is_deferred=False) if is_defined else tool)


def _read(block: ContentBlock, path: str, *, is_newest: bool) -> list[str | Attachment]:
    try:
        return parts.read_part(block, path, is_newest=is_newest)
    except RequestError as error:
        if not error.message.startswith("Could not process"):  # as for an image in a document
            error.message = _UNREADABLE.get(block.type, "") + error.message
        raise


def _tool(given: ClientTool, path: str) -> Tool:
    if given.type not in (None, "custom"):
        raise unsupported_type(path, given.type, "tools with an `input_schema` are")
    function = chats.Function(given.name, given.description, given.input_schema, given.strict)
    return replace(chats.tool(function, path), is_deferred=bool(given.defer_loading))
