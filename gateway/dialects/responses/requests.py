"""Parses the body of a response request."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from common.broker.scripts import LONGEST_GRACE_SECONDS
from gateway.dialects import chats
from gateway.dialects.fields import (
    Content,
    Part,
    invalid,
    parse,
    required,
    text_of,
    unsupported_type,
)
from gateway.dialects.options import UNSUPPORTED, Options, ParsedRequest, TopLogprobs, parsed
from gateway.generation.reply import View
from gateway.request import ChatPrompt, TemplateMessage

_UNSUPPORTED = UNSUPPORTED | {"conversation": (), "prompt": (), "n": (1,)}
_LARGEST_METADATA = 64 * 2**10  # bytes of JSON; OpenAI's 16 pairs fit, in any script
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning"),
    *("temperature", "top_p", "text", "tools", "tool_choice", "parallel_tool_calls"),
)


class Item(msgspec.Struct):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: Content = None
    summary: list[Part] | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


class TextConfig(msgspec.Struct):
    format: chats.ResponseFormat | None = None


class Reasoning(msgspec.Struct):
    effort: str | None = None


class ResponsesBody(Options, kw_only=True):
    input: str | list[Item] = []
    instructions: str = ""
    previous_response_id: Annotated[str, Meta(max_length=128)] | None = None
    store: bool = True
    background: bool = False
    tools: list[chats.FunctionTool] = []
    tool_choice: str | chats.ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def items(self) -> list[Item]:
        given = self.input
        return [Item(role="user", content=given)] if isinstance(given, str) else given


def parse_body(body: dict[str, Any]) -> ResponsesBody:
    given = parse(body, ResponsesBody, _UNSUPPORTED)
    if len(msgspec.json.encode(body.get("metadata"))) > _LARGEST_METADATA:
        raise invalid("metadata", f"may take up to {_LARGEST_METADATA >> 10} KiB as JSON")
    # Agents list OpenAI's hosted tools beside their functions, and work if those are dropped.
    functions = [tool for tool in given.tools if tool.type in (None, "function")]
    return replace(given, tools=functions) if functions else given


def echo_of(body: dict[str, Any], given: ResponsesBody) -> dict[str, Any]:
    """What a response repeats of its request."""
    echo = {name: body[name] for name in _ECHOED if body.get(name) is not None}
    if tools := echo.get("tools"):
        echo["tools"] = [tool for tool in tools if tool.get("type") in (None, "function")]
    return echo | {"store": given.store, "background": given.background}


def messages_of(items: list[Item]) -> list[TemplateMessage]:
    """Converts items to messages, one for each turn."""
    messages: list[TemplateMessage] = []
    for index, item in enumerate(items):
        message, last = _message(item, f"input[{index}]"), messages[-1] if messages else {}
        if last.get("role") == message["role"] == "assistant":
            for key in message.keys() - {"role"}:
                last[key] = last[key] + message[key] if key in last else message[key]
        elif last.get("role") == message["role"] != "tool":
            last["content"] += f"\n\n{message['content']}"
        else:
            messages.append(message)
    return messages


def parse_response(
    given: ResponsesBody,
    messages: list[TemplateMessage],
    conversation: bytes = b"",
    retention: float = 0.0,
) -> ParsedRequest:
    """Builds the request. `messages` are the whole conversation but its instructions.
    `conversation` is what to store of it, for `retention` seconds."""
    if given.instructions and messages and messages[0]["role"] == "system":
        text = f"{given.instructions}\n\n{messages[0]['content']}"  # many templates take only one
        messages = [messages[0] | {"content": text}, *messages[1:]]
    elif given.instructions:
        messages = [{"role": "system", "content": given.instructions}, *messages]
    if not messages:
        raise invalid("input", "is required")
    effort = given.reasoning.effort if given.reasoning else None
    prompt = ChatPrompt(
        messages,
        chats.openai_tools(given.tools, given.tool_choice, is_parallel=given.parallel_tool_calls),
        chats.template_variables(given.chat_template_kwargs, effort),
        param="input",
    )
    wants_logprobs = given.top_logprobs or "message.output_text.logprobs" in given.include
    return parsed(
        replace(given, grace_seconds=LONGEST_GRACE_SECONDS) if given.background else given,
        [prompt],
        "resp_",
        View(form="response"),
        chats.openai_format(given.text.format if given.text else None, "text.format"),
        logprobs=given.top_logprobs if wants_logprobs else None,
        conversation=conversation,
        retention=retention,
    )


def _message(item: Item, path: str) -> TemplateMessage:
    match item.kind:
        case "message" if item.role in chats.ROLES:
            content = text_of(required(item.content, f"{path}.content"), f"{path}.content")
            return {"role": chats.ROLES[item.role], "content": content}
        case "message":
            raise invalid(f"{path}.role", f"must be one of: {', '.join(chats.ROLES)}")
        case "function_call":
            call = chats.call(item.call_id, required(item.name, f"{path}.name"), item.arguments)
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            output = text_of(item.output, f"{path}.output")
            return {"role": "tool", "content": output, "tool_call_id": item.call_id or ""}
        case "reasoning":
            parts = item.content if isinstance(item.content, list) else item.summary or []
            text = "\n".join(part if isinstance(part, str) else part.text or "" for part in parts)
            reasoning = {"reasoning_content": text} if text else {}
            return {"role": "assistant", "content": ""} | reasoning
    raise unsupported_type(path, item.kind, "messages, reasoning and function calls are")
