"""Presents each kind of tool that a client runs as a plain function, which is all that chat
formats know. A `ToolAlias` records how to give the function's calls back in the tool's own form."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gateway.dialects import chats
from gateway.dialects.fields import MAX_TOOLS, invalid, unsupported_type
from gateway.generation.reply import ToolAlias
from gateway.request import Tool, Tools

SEARCH = "tool_search"
INPUT = "input"  # the one parameter of a custom tool's function
_DEFAULT_NAMESPACE = "functions"


class InputFormat(msgspec.Struct):
    syntax: str | None = None
    definition: str | None = None


class PlainTool(chats.FunctionTool):
    format: InputFormat | None = None
    execution: str | None = None
    defer_loading: bool | None = None


class ResponseTool(PlainTool):
    tools: list[PlainTool] = msgspec.field(default_factory=list)  # a namespace's


class Function(NamedTuple):
    tool: Tool
    alias: ToolAlias


def is_run_by_client(kind: Any, execution: Any) -> bool:
    is_own_search = kind == SEARCH and execution == "client"
    return kind in (None, "function", "custom", "namespace") or is_own_search


def function_name(namespace: str | None, name: str) -> str:
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


def functions_of(given: list[ResponseTool], path: str) -> list[Function]:
    """Converts the tools that the client runs, and skips those that OpenAI would."""
    if sum(len(entry.tools) or 1 for entry in given) > 8 * MAX_TOOLS:
        raise invalid(path, f"takes up to {MAX_TOOLS} tools")
    functions: list[Function] = []
    for index, entry in enumerate(given):
        if entry.type == "namespace":
            functions += _members(entry, f"{path}[{index}]")
        elif is_run_by_client(entry.type, entry.execution):
            functions.append(_function(entry, None, f"{path}[{index}]"))
    return functions


def toolset(
    given: list[ResponseTool], loaded: list[Function], choice: Any, *, is_parallel: bool
) -> tuple[Tools | None, dict[str, ToolAlias]]:
    """Returns a request's tools, with those that its items `loaded`, and their aliases."""
    if choice == "none":
        return None, {}
    listed = functions_of(given, "tools")
    if given and not (listed or loaded) and given[0].type != "namespace":
        # Agents list hosted tools beside their own, and work without them. Others would not.
        raise unsupported_type("tools[0]", str(given[0].type), "tools that the client runs are")
    tools = [function.tool for function in listed]
    if not any(function.alias.kind == SEARCH for function in listed):  # so nothing would load them
        tools = [replace(tool, is_deferred=False) for tool in tools]
    tools = chats.with_loaded(tools, [function.tool for function in loaded])
    aliases = {
        tool.name: alias for tool, alias in (*listed, *loaded) if alias != ToolAlias(tool.name)
    }
    return chats.chosen(tools, _flattened(choice), is_parallel=is_parallel), aliases


class InputReader:
    """Reads a custom tool's input out of its function's arguments, as they are written."""

    _OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
    _WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*+')

    def __init__(self) -> None:
        self._pending, self._is_open = "", False
        # This joins the halves of a character that is escaped as two.
        self._decoder = codecs.getincrementaldecoder("utf-16-le")("replace")

    def add(self, arguments: str) -> str:
        self._pending += arguments
        if not self._is_open:
            if not (opening := self._OPENING.match(self._pending)):
                return ""
            self._pending, self._is_open = self._pending[opening.end() :], True
        end = whole.end() if (whole := self._WHOLE_CHARACTERS.match(self._pending)) else 0
        text: str = json.loads(f'"{self._pending[:end]}"', strict=False)
        self._pending = self._pending[end:]
        return self._decoder.decode(text.encode("utf-16-le", "surrogatepass"))


def _members(namespace: ResponseTool, path: str) -> Iterator[Function]:
    name = chats.tool(namespace, path).name
    for index, member in enumerate(namespace.tools):
        if member.type not in (None, "function", "custom"):
            at = f"{path}.tools[{index}]"
            raise unsupported_type(at, str(member.type), "functions and custom tools are")
        tool, alias = _function(member, name, f"{path}.tools[{index}]")
        if index == 0 and namespace.description:  # said once, as it may be long
            about = f"About the `{name}` tools: {namespace.description}"
            tool = replace(tool, description=f"{tool.description}\n\n{about}".lstrip())
        yield Function(tool, alias)


def _function(given: PlainTool, namespace: str | None, path: str) -> Function:
    kind = given.type or "function"
    if given.function:  # as in chat completions
        tool = chats.tool(given.function, f"{path}.function")
    else:
        tool = chats.tool(replace(given, name=SEARCH) if kind == SEARCH else given, path)
    alias = ToolAlias(tool.name, kind, namespace)
    if kind == "custom":
        tool = replace(tool, parameters=_input_schema(given.format or InputFormat()))
    name = function_name(namespace, tool.name)
    return Function(replace(tool, name=name, is_deferred=bool(given.defer_loading)), alias)


def _input_schema(format: InputFormat) -> dict[str, Any]:
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if format.definition:
        text["description"] += f" It must match this {format.syntax} grammar:\n{format.definition}"
        if format.syntax == "regex":
            text["pattern"] = f"^(?:{format.definition})$"
    return {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}


def _flattened(choice: str | chats.ToolChoice) -> str | chats.ToolChoice:
    """Returns a `tool_choice` that names functions in place of the tools that they stand for."""
    if isinstance(choice, str):
        return choice

    def name_of(entry: chats.FunctionTool) -> str:
        name = SEARCH if entry.type == SEARCH else (entry.function or entry).name
        return function_name(entry.namespace, name or "")

    if choice.type in (None, "function", "custom", SEARCH):
        return chats.ToolChoice(name=name_of(choice))
    listed = choice.allowed_tools or choice
    tools = [chats.FunctionTool(name=name_of(entry)) for entry in listed.tools]
    return chats.ToolChoice(type=choice.type, mode=listed.mode, tools=tools)
