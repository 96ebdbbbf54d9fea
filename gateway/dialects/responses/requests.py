"""Parses the body of a response request."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from common.broker.scripts import LONGEST_GRACE_SECONDS
from gateway.dialects import chats
from gateway.dialects.fields import invalid, parse
from gateway.dialects.options import UNSUPPORTED, Options, ParsedRequest, TopLogprobs, parsed
from gateway.dialects.parts import split_images, without_billing_header
from gateway.dialects.responses import tools
from gateway.dialects.responses.items import Item, split_tools
from gateway.dialects.responses.tools import ResponseTool
from gateway.generation.reply import View
from gateway.request import ChatPrompt, TemplateMessage

_UNSUPPORTED = UNSUPPORTED | {"conversation": (), "prompt": (), "n": (1,)}
_LARGEST_METADATA = 64 * 2**10  # bytes of JSON; OpenAI's 16 pairs fit, in any script
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning"),
    *("temperature", "top_p", "text", "tools", "tool_choice", "parallel_tool_calls"),
)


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
    tools: list[ResponseTool] = []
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
    return given


def echo_of(body: dict[str, Any], given: ResponsesBody) -> dict[str, Any]:
    """What a response repeats of its request."""
    echo = {name: body[name] for name in _ECHOED if body.get(name) is not None}
    if listed := echo.get("tools"):
        echo["tools"] = [
            tool
            for tool in listed
            if tools.is_run_by_client(tool.get("type"), tool.get("execution"))
        ]
    return echo | {"store": given.store, "background": given.background}


def parse_response(
    given: ResponsesBody,
    messages: list[TemplateMessage],
    conversation: bytes = b"",
    retention: float = 0.0,
) -> ParsedRequest:
    """Builds the request. `messages` are the whole conversation but its instructions.
    `conversation` is what to store of it, for `retention` seconds."""
    messages, loaded = split_tools(messages)
    messages, images = split_images(messages)
    instructions = without_billing_header(given.instructions)
    if instructions and messages and messages[0]["role"] == "system":
        text = f"{instructions}\n\n{messages[0]['content']}"  # many templates take only one
        messages = [messages[0] | {"content": text}, *messages[1:]]
    elif instructions:
        messages = [{"role": "system", "content": instructions}, *messages]
    if not messages:
        raise invalid("input", "is required")
    effort = given.reasoning.effort if given.reasoning else None
    variables = chats.template_variables(given.chat_template_kwargs, effort)
    toolset, aliases = tools.toolset(
        given.tools, loaded, given.tool_choice, is_parallel=given.parallel_tool_calls
    )
    prompt = ChatPrompt(messages, toolset, variables, param="input", images=images)
    wants_logprobs = given.top_logprobs or "message.output_text.logprobs" in given.include
    return parsed(
        replace(given, grace_seconds=LONGEST_GRACE_SECONDS) if given.background else given,
        [prompt],
        "resp_",
        View(form="response", tool_aliases=aliases),
        chats.openai_format(given.text.format if given.text else None, "text.format"),
        logprobs=given.top_logprobs if wants_logprobs else None,
        conversation=conversation,
        retention=retention,
    )
