"""What the dialects' chats have in common: messages, tools, formats and template variables."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.dialects import parts
from gateway.dialects.fields import MAX_TOOLS, invalid, required, unsupported_type
from gateway.dialects.sampling import Count
from gateway.reasoning import Reasoning
from gateway.request import Format, TemplateMessage, Tool, Tools
from gateway.web.body import without_lone_surrogates

ROLES = {"developer": "system", **{r: r for r in ("system", "user", "assistant", "tool")}}

_TOOL_NAME = re.compile(r'[^\s"\\<>[\]{}\x00-\x1f\x7f]{1,128}')
_RESERVED = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}


class Function(msgspec.Struct):
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Function):
    """A tool. Chat completions nest its fields under `function`, and responses do not."""

    type: str | None = None
    function: Function | None = None
    namespace: str | None = None


class ToolList(msgspec.Struct):
    mode: str = "auto"
    tools: list[FunctionTool] = []


class ToolChoice(FunctionTool):
    mode: str = "auto"
    tools: list[FunctionTool] = []
    allowed_tools: ToolList | None = None


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(NamedSchema):
    type: str | None = None
    json_schema: NamedSchema | None = None


class Thinking(msgspec.Struct):
    """Anthropic's switch. DeepSeek's, GLM's and Kimi's chat completions have it too."""

    type: str
    budget_tokens: Count | None = None

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"

    @property
    def reasoning(self) -> Reasoning:
        if not self.is_on or self.budget_tokens in (None, -1):
            return Reasoning()
        return Reasoning(budget=self.budget_tokens, budget_param="thinking.budget_tokens")


def openai_tools(
    given: list[FunctionTool], choice: str | ToolChoice, *, is_parallel: bool
) -> Tools | None:
    if choice == "none":
        return None
    tools = []
    for index, entry in enumerate(given):
        if entry.type not in (None, "function"):
            raise unsupported_type(f"tools[{index}]", str(entry.type), "functions are")
        path = f"tools[{index}].function" if entry.function else f"tools[{index}]"
        tools.append(tool(entry.function or entry, path))
    return chosen(tools, choice, is_parallel=is_parallel)


def chosen(tools: list[Tool], choice: str | ToolChoice, *, is_parallel: bool) -> Tools | None:
    """Applies a `tool_choice` in OpenAI's form."""
    names: list[str | None] = []
    if isinstance(choice, str):
        mode = choice
    elif choice.type == "allowed_tools":
        listed = choice.allowed_tools or choice
        mode, names = listed.mode, [(each.function or each).name for each in listed.tools]
    elif choice.type in (None, "function"):
        mode, names = "required", [(choice.function or choice).name]
    else:
        raise unsupported_type("tool_choice", str(choice.type), "functions are")
    if mode not in ("auto", "required", "any"):
        raise invalid("tool_choice", "must be auto, none, required, or a function")
    # As in OpenAI's API, a named function is called once.
    is_parallel &= isinstance(choice, str) or choice.type == "allowed_tools"
    return toolset(tools, names, is_required=mode != "auto", is_parallel=is_parallel)


def tool(function: Function, path: str) -> Tool:
    name = required(function.name, f"{path}.name")
    if not _TOOL_NAME.fullmatch(name):
        raise invalid(
            f"{path}.name", "must be 1 to 128 characters, with no space, quote or bracket"
        )
    return Tool(name, function.description or "", function.parameters, bool(function.strict))


def toolset(
    tools: list[Tool], names: list[str | None], *, is_required: bool, is_parallel: bool
) -> Tools | None:
    known = {each.name for each in tools}
    if len(tools) > MAX_TOOLS or len(known) < len(tools):
        raise invalid("tools", f"takes up to {MAX_TOOLS} tools, each with a name of its own")
    if not known.issuperset(names) or (is_required and not tools):
        raise invalid("tool_choice", "asks for a tool that is not in `tools`")
    allowed = sorted(known.intersection(names))
    # A model must see the tools that it has to call, and a template at least one.
    shown = known if all(each.is_deferred for each in tools) else set(allowed)
    tools = [replace(each, is_deferred=False) if each.name in shown else each for each in tools]
    return Tools(tools, allowed, is_required, is_parallel) if tools else None


def with_loaded(tools: list[Tool], loaded: list[Tool]) -> list[Tool]:
    """Adds the tools that a chat's messages define. One that the template already lists stays as
    it is, which keeps the cached prompt. Of any other, the last definition counts."""
    shown = [each for each in tools if not each.is_deferred]
    deferred = [each for each in tools if each.is_deferred]
    names = {each.name for each in shown}
    added = {each.name: each for each in (*deferred, *loaded) if each.name not in names}
    return [*shown, *added.values()]


def announcement(tool: Tool) -> str:
    """Returns the text that brings in a tool in mid-chat, with its definition if it is deferred."""
    definition = msgspec.json.encode(tool.definition["function"]).decode()
    ending = f": {definition}" if tool.is_deferred else "."
    return f"The tool `{tool.name}` is now available{ending}"


def message(role: str, content: parts.Parts, path: str, *, is_newest: bool) -> TemplateMessage:
    """Converts a message in one of OpenAI's roles."""
    role = ROLES[role]
    result = {"role": role} | parts.content_of(content, path, is_newest=is_newest)
    if role == "system":
        result["content"] = parts.without_billing_header(result["content"])
    reasoning = parts.reasoning_of_parts(content) if role == "assistant" else ""
    return result | ({"reasoning_content": reasoning} if reasoning else {})


def call(call_id: str | None, name: str, arguments: Any) -> TemplateMessage:
    if isinstance(arguments, str):  # JSON within JSON, with escapes of its own
        arguments = without_lone_surrogates(arguments.encode()).decode()
    function = {"name": name, "arguments": "{}" if arguments is None else arguments}
    return {"id": call_id or "", "type": "function", "function": function}


def openai_format(given: ResponseFormat | None, param: str) -> Format | None:
    if given is None or given.type in (None, "text"):
        return None
    if given.type not in ("json_object", "json_schema"):
        raise unsupported_type(param, str(given.type), "text, json_object and json_schema are")
    schema = (given.json_schema or given).schema
    if given.type == "json_schema":
        return Format(param, required(schema, f"{param}.schema"))
    return Format(param, schema or {"type": "object"})


def template_variables(given: dict[str, Any], reasoning_effort: str | None) -> dict[str, Any]:
    if taken := _RESERVED & given.keys():
        raise invalid("chat_template_kwargs", f"cannot set `{min(taken)}`")
    if reasoning_effort == "none":
        return {"enable_thinking": False} | given
    return {"reasoning_effort": reasoning_effort} | given if reasoning_effort else given


def is_unfinished(messages: list[TemplateMessage]) -> bool:
    """Whether the last message is the start of a reply, which the model is to continue."""
    last = messages[-1]
    has_text = last["content"] or last.get("reasoning_content")
    is_reply = len(messages) > 1 and last["role"] == "assistant"
    return is_reply and "tool_calls" not in last and bool(has_text)
