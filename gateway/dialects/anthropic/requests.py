"""Parses the body of a message request."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from gateway.dialects import chats
from gateway.dialects.fields import Content, parse, required, text_of, unsupported_type
from gateway.dialects.options import UNSUPPORTED, Options, ParsedRequest, Stops, parsed, stops
from gateway.generation.reply import View
from gateway.request import ChatPrompt, Format, TemplateMessage, Tools

_UNSUPPORTED = UNSUPPORTED | {"mcp_servers": ([],), "container": (), "n": (1,)}


class ContentBlock(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Content = None
    is_error: bool | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ClientTool(msgspec.Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolUse(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: str


class OutputConfig(msgspec.Struct):
    format: chats.ResponseFormat | None = None


class MessagesBody(Options, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: Content = None
    stop_sequences: Stops = []
    tools: list[ClientTool] = []
    tool_choice: ToolUse | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: chats.ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}


def parse_messages(body: dict[str, Any]) -> ParsedRequest:
    given = parse(body, MessagesBody, _UNSUPPORTED)
    given = replace(given, stop=[*stops(given.stop_sequences, "stop_sequences")] or given.stop)
    system = text_of(given.system, "system")
    messages: list[TemplateMessage] = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(given.messages):
        for message in _messages(turn, f"messages[{index}].content"):
            _append(messages, message)
    # As in Anthropic's API, a model thinks only if it is asked to.
    is_thinking = given.thinking is not None and given.thinking.type != "disabled"
    variables = chats.template_variables(given.chat_template_kwargs, None)
    variables = {"enable_thinking": is_thinking} | variables
    prompt = ChatPrompt(messages, _tools(given), variables, chats.is_unfinished(messages))
    return parsed(given, [prompt], "msg_", View(form="anthropic"), _format(given))


def _format(given: MessagesBody) -> Format | None:
    if given.output_config and given.output_config.format:
        return chats.openai_format(given.output_config.format, "output_config.format")
    return chats.openai_format(given.output_format, "output_format")


def _tools(given: MessagesBody) -> Tools | None:
    choice = given.tool_choice or ToolUse()
    if choice.type == "none":
        return None
    tools = []
    for index, it in enumerate(given.tools):
        if it.type not in (None, "custom"):
            raise unsupported_type(f"tools[{index}]", it.type, "tools with an `input_schema` are")
        function = chats.Function(it.name, it.description, it.input_schema, it.strict)
        tools.append(chats.tool(function, f"tools[{index}]"))
    is_named = choice.type == "tool"
    return chats.toolset(
        tools,
        [choice.name] if is_named else [],
        is_required=choice.type != "auto",
        is_parallel=not (choice.disable_parallel_tool_use or is_named),
    )


def _messages(turn: Turn, path: str) -> list[TemplateMessage]:
    """Converts a turn. Each tool result becomes a message of its own, before the rest."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results: list[TemplateMessage] = []
    texts, thoughts, calls = [], [], []
    for index, block in enumerate(turn.content):
        at = f"{path}[{index}]"
        if block.type == "text":
            texts.append(required(block.text, f"{at}.text"))
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking or "")
        elif block.type == "tool_use" and turn.role == "assistant":
            calls.append(chats.call(block.id, required(block.name, f"{at}.name"), block.input))
        elif block.type == "tool_result":
            text = ("Error: " if block.is_error else "") + text_of(block.content, f"{at}.content")
            results.append(
                {"role": "tool", "content": text, "tool_call_id": block.tool_use_id or ""}
            )
        else:
            raise unsupported_type(at, block.type, "text, thinking and tools are")
    extras = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
    message: TemplateMessage = {"role": turn.role, "content": "\n".join(texts)}
    message |= {key: value for key, value in extras.items() if value}
    return results if results and not (texts or calls) else [*results, message]


def _append(messages: list[TemplateMessage], message: TemplateMessage) -> None:
    """Adds a message. As in Anthropic's API, consecutive turns of one role are merged."""
    last = messages[-1] if messages else {}
    if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
        last |= message | {"content": f"{last['content']}\n{message['content']}"}
    else:
        messages.append(message)
