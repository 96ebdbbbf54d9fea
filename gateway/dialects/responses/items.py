"""Converts a response's input items to the messages that templates take."""

from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.dialects import chats, parts
from gateway.dialects.fields import convert, invalid, required, unsupported_type
from gateway.dialects.parts import Part, Parts
from gateway.dialects.responses import tools
from gateway.dialects.responses.tools import Function, ResponseTool
from gateway.request import TemplateMessage

# Under this key a message lists the tools that it brings, so that they are stored along with it.
_LOADED = "loaded_tools"
_HOSTED_ENDINGS = ("_call", "_output")


class Item(msgspec.Struct):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: Parts = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: Any = None
    output: Parts | dict[str, Any] = None  # some hosted tools return an object
    summary: list[Part] | None = None
    tools: list[ResponseTool] = []

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    @property
    def speaker(self) -> str | None:
        return self.role or ("tool" if self.kind.endswith("_output") else "assistant")


def messages_of(items: list[Item]) -> list[TemplateMessage]:
    """Converts items to messages, one for each turn."""
    speakers = [item.speaker for item in items]
    newest = parts.newest_question(speakers)
    last_user = max((i for i, speaker in enumerate(speakers) if speaker == "user"), default=0)
    messages: list[TemplateMessage] = []
    for index, item in enumerate(items):
        path, last = f"input[{index}]", messages[-1] if messages else {}
        message = _message(item, path, is_newest=index == newest)
        message = message or _left_out(item, path, is_history=index < last_user)
        if last.get("role") == message["role"] != "tool":
            gap = "\n\n" if message["role"] != "assistant" and last["content"] else ""
            message["content"] = message["content"] and gap + message["content"]
            for key in message.keys() - {"role"}:
                last[key] = last[key] + message[key] if key in last else message[key]
        else:
            messages.append(message)
    return messages


def split_tools(messages: list[TemplateMessage]) -> tuple[list[TemplateMessage], list[Function]]:
    """Returns the messages as a template takes them, and the tools that they brought.

    Tools that come before the first turn join the request's own. Later ones are defined where
    they come, since a change to the list at the front would spoil the cached prompt.
    """
    plain: list[TemplateMessage] = []
    functions: list[Function] = []
    for message in messages:
        if _LOADED in message:
            is_late = bool(plain) or message["role"] != "system"
            added = tools.functions_of(convert(message[_LOADED], list[ResponseTool]), "input")
            added = [Function(replace(tool, is_deferred=is_late), alias) for tool, alias in added]
            texts = [message["content"], *(chats.announcement(f.tool) for f in added if is_late)]
            message = {key: value for key, value in message.items() if key != _LOADED}
            message["content"] = "\n".join(filter(None, texts))
            functions += added
            if message["role"] == "system" and not message["content"]:
                continue
        plain.append(message)
    return plain, functions


def _message(item: Item, path: str, *, is_newest: bool) -> TemplateMessage | None:
    result = {"role": "tool", "tool_call_id": item.call_id or ""}
    match item.kind:
        case "message" if item.role in chats.ROLES:
            content = required(item.content, f"{path}.content")
            return chats.message(item.role, content, f"{path}.content", is_newest=is_newest)
        case "message":
            raise invalid(f"{path}.role", f"must be one of: {', '.join(chats.ROLES)}")
        case "function_call" | "custom_tool_call" | "tool_search_call":
            return {"role": "assistant", "content": "", "tool_calls": [_call(item, path)]}
        case "function_call_output" | "custom_tool_call_output":
            return result | parts.content_of_result(item.output, f"{path}.output")
        case "tool_search_output":
            return result | {"content": "" if item.tools else "No tool found."} | _tools(item, path)
        case "additional_tools":
            return {"role": "system", "content": ""} | _tools(item, path)
        case "reasoning":
            given = (
                item.content if isinstance(item.content, list) and item.content else item.summary
            )
            text = "\n".join(p if isinstance(p, str) else p.text or "" for p in given or ())
            reasoning = {"reasoning_content": text} if text else {}
            return {"role": "assistant", "content": ""} | reasoning
    return None


def _call(item: Item, path: str) -> TemplateMessage:
    if item.kind == "tool_search_call":
        return chats.call(item.call_id, tools.SEARCH, item.arguments)
    name = tools.function_name(item.namespace, required(item.name, f"{path}.name"))
    is_custom = item.kind == "custom_tool_call"
    arguments = {tools.INPUT: item.input or ""} if is_custom else item.arguments
    return chats.call(item.call_id, name, arguments)


def _tools(item: Item, path: str) -> TemplateMessage:
    tools.functions_of(item.tools, f"{path}.tools")  # a bad one is refused here, under its path
    return {_LOADED: msgspec.to_builtins(item.tools)}


def _left_out(item: Item, path: str, *, is_history: bool) -> TemplateMessage:
    """Returns a note for an item that only OpenAI can read, such as a hosted tool's call."""
    if not (is_history or item.kind.endswith(_HOSTED_ENDINGS)):
        raise unsupported_type(path, item.kind, "messages, reasoning and the client's tools are")
    return {"role": "assistant", "content": parts.left_out(item.kind) + "\n"}
