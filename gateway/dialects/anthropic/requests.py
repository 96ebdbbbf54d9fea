"""Parses the body of a message request."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from gateway.dialects import chats
from gateway.dialects.anthropic.turns import ClientTool, Transcript, Turn
from gateway.dialects.fields import parse
from gateway.dialects.options import UNSUPPORTED, Options, ParsedRequest, Stops, parsed, stops
from gateway.dialects.parts import Parts, split_images
from gateway.generation.reply import View
from gateway.request import ChatPrompt, Format, Tools

_UNSUPPORTED = UNSUPPORTED | {"mcp_servers": ([],), "container": (), "n": (1,)}


class ToolUse(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(msgspec.Struct):
    format: chats.ResponseFormat | None = None
    effort: str | None = None


class MessagesBody(Options, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: Parts = None
    stop_sequences: Stops = []
    tools: list[ClientTool] = []
    tool_choice: ToolUse | None = None
    thinking: chats.Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: chats.ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}


def parse_messages(body: dict[str, Any]) -> ParsedRequest:
    given = parse(body, MessagesBody, _UNSUPPORTED)
    given = replace(given, stop=[*stops(given.stop_sequences, "stop_sequences")] or given.stop)
    choice = given.tool_choice or ToolUse()
    transcript = Transcript(given.system, given.messages, given.tools * (choice.type != "none"))
    (messages, images), tools = split_images(transcript.messages), _toolset(transcript, choice)
    is_continued = chats.is_unfinished(messages)
    prompt = ChatPrompt(messages, tools, _variables(given), is_continued, images=images)
    is_implied = given.thinking is None and "enable_thinking" not in given.chat_template_kwargs
    prompt, view = replace(prompt, implies_thinking=is_implied), View(form="anthropic")
    reasoning = given.thinking.reasoning if given.thinking else None
    return parsed(given, [prompt], "msg_", view, _format(given), reasoning)


def _variables(given: MessagesBody) -> dict[str, Any]:
    # As in Anthropic's API, a model thinks only if it is asked to.
    is_thinking = given.thinking is not None and given.thinking.is_on
    effort = given.output_config.effort if given.output_config else None
    for turn in given.messages:  # a system message may change the effort from there on
        effort = (turn.output_config and turn.output_config.effort) or effort
    variables = chats.template_variables(given.chat_template_kwargs, effort)
    return {"enable_thinking": is_thinking} | variables


def _format(given: MessagesBody) -> Format | None:
    if given.output_config and given.output_config.format:
        return chats.openai_format(given.output_config.format, "output_config.format")
    return chats.openai_format(given.output_format, "output_format")


def _toolset(transcript: Transcript, choice: ToolUse) -> Tools | None:
    remaining = [tool.name for tool in transcript.tools if tool.name not in transcript.removed]
    if choice.type == "none" or (choice.type == "auto" and not remaining):
        return None
    is_named = choice.type == "tool"
    tools = chats.toolset(
        transcript.tools,
        [choice.name] if is_named else [],
        is_required=choice.type != "auto",
        is_parallel=not (choice.disable_parallel_tool_use or is_named),
    )
    if tools and transcript.removed and not is_named:
        return replace(tools, allowed=remaining)
    return tools
