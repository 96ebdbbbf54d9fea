"""Writes the grammar that constrains a reply to its tools, schema or GBNF, in llguidance's Lark.

A reply is any reasoning, and then an answer or tool calls. Free text may come before the calls.
"""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark
from msgspec.structs import replace

from common.errors import RequestError
from gateway.output.parser import PARAMETER_END
from gateway.output.schema import json_rule, too_many_optional
from gateway.output.syntax import CallStyle, Syntax
from gateway.request import Format, Tool, Tools

LARGEST_GRAMMAR = 2**20  # characters

_ANY = "/(?s:.*)/"
_MISTRAL_ID = "/[a-zA-Z0-9]{9}/"
_PYTHON_TAG = "<|python_tag|>"
_LLAMA_STARTS = ('{"name": "', '{"type": "function", "name": "')
_DEFINITIONS = ("$defs", "definitions")
_COMBINING = {"anyOf", "oneOf", "allOf", "$ref"}
_BARE_KEYWORDS = {"type", "description", "title", "default", "enum", "minLength", "maxLength"}


def constrain(
    syntax: Syntax, style: CallStyle, tools: Tools | None, format: Format | None
) -> tuple[str | None, Syntax]:
    """Returns the grammar, if a reply needs one, and `syntax` with the calls' style added."""
    if not (tools or format):
        return None, syntax
    writer = _Writer(syntax)
    answers = []
    if format and not (tools and tools.is_required):
        answers.append(writer.formatted(format))
    if tools:
        answers += writer.calls(style, tools, has_free_text=not (answers or tools.is_required))
    grammar = writer.finish(answers)
    _check(grammar, format.param if format and not tools else "tools")
    return grammar, writer.syntax


class _Writer:
    def __init__(self, syntax: Syntax) -> None:
        self.syntax = syntax
        self._rules: list[str] = []
        self._others: list[dict[str, str]] = []  # grammars with names of their own
        self._has_free_start = False

    def finish(self, answers: list[str]) -> str:
        thought = ""
        if self.syntax.reasoning:
            opening, closing = map(_text, self.syntax.reasoning)
            start = "" if self.syntax.is_reasoning else f"/\\s?/ {opening}"
            thought = self._rule(f"{start} {_ANY} {closing}", is_lazy=True)
            thought += "" if self._has_free_start else " /\\s{1,4}/?"
            thought = thought if self.syntax.is_reasoning else f"({thought})?"
        lark = "\n".join([f"start: {thought} ({' | '.join(answers)})", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._others]})

    def formatted(self, format: Format) -> str:
        if format.gbnf is None:
            return self._json(format.param, format.schema)
        if len(format.gbnf) > LARGEST_GRAMMAR:
            raise _too_large(format.param)
        try:
            self._others.append({"name": "given", "lark_grammar": gbnf_to_lark(format.gbnf)})
        except Exception as error:  # the converter raises any kind
            raise _bad(format.param, str(error)) from None
        return "@given"

    def calls(self, style: CallStyle, tools: Tools, *, has_free_text: bool) -> list[str]:
        """Returns the alternatives that end in calls, and free text alone if that is allowed."""
        self._has_free_start = has_free_text
        self.syntax = replace(self.syntax, style=style, calls_come_first=not has_free_text)
        usable = [tool for tool in tools.all if not tools.allowed or tool.name in tools.allowed]
        call = self._rule(" | ".join(self._call(style, tool) for tool in usable))
        if style == "llama3":
            return self._llama_calls(call, tools, has_free_text=has_free_text)

        opener = "[TOOL_CALLS]" if style.startswith("mistral") else "<tool_call>"
        self.syntax = replace(self.syntax, openers=(opener,))
        is_list = style == "mistral_list"
        between = '", "' if is_list else self._terminal(f"/\\n{{0,2}}/ {_text(opener)}")
        rest = f"{call} ({between} {call})*" if tools.is_parallel else call
        if is_list:
            rest = f'" "? "[" {rest} "]"'
        if not has_free_text:
            return [f"{_text(opener)} {rest}"]
        lead = self._rule(self._free(f"{_ANY} {_text(opener)}"), is_lazy=True)
        return [f"{lead} {rest}", self._terminal(self._free(_ANY))]

    def _llama_calls(self, call: str, tools: Tools, *, has_free_text: bool) -> list[str]:
        """Like `calls`, for Llama 3. A call is the whole reply; beside a format it needs a tag."""
        starts = " | ".join(map(_text, _LLAMA_STARTS))
        if not (has_free_text or tools.is_required):
            self.syntax = replace(self.syntax, openers=(_PYTHON_TAG,))
            return [f"{_text(_PYTHON_TAG)} ({starts}) {call}"]
        openers = (_PYTHON_TAG, *_LLAMA_STARTS)
        self.syntax = replace(self.syntax, openers=openers, calls_come_first=True)
        if not has_free_text:
            return [f"{_text(_PYTHON_TAG)}? ({starts}) {call}"]
        tagged, bare = (self._terminal(f"/\\s*/ ({it})") for it in (_text(_PYTHON_TAG), starts))
        text = self._terminal(self._free(_ANY, *openers))
        return [f"({tagged} ({starts}) | {bare}) {call}", text]

    def _call(self, style: CallStyle, tool: Tool) -> str:
        """Returns the rule for one call, after its opening tag."""
        name = tool.name
        if style == "qwen_xml":
            head, tail = _text(f"\n<function={name}>\n"), _text("</function>\n</tool_call>")
            return f"{head} {self._xml_parameters(tool)} {tail}"
        # Whatever the schema says, the arguments are an object.
        schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
        arguments = self._argument(tool, schema, fallback={"type": "object"})
        head = f'{{"name": "{name}", "arguments": '
        if style == "hermes":
            head, tail = _text(f"\n{head}"), _text("}\n</tool_call>")
        elif style == "llama3":
            head, tail = _text(f'{name}", "parameters": '), '"}"'
        elif style == "mistral_list":
            head, tail = _text(head), f'(", \\"id\\": \\"" {_MISTRAL_ID} "\\"")? "}}"'
        else:
            marked = f'{_text(f"{name}[CALL_ID]")} {_MISTRAL_ID} "[ARGS]"'
            head, tail = f"({_text(f'{name}[ARGS]')} | {marked})", ""
        return f"{head} {arguments} {tail}"

    def _xml_parameters(self, tool: Tool) -> str:
        root, parts, bare = tool.parameters or {}, [], []
        definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        schema = _resolved(root)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        is_listed = isinstance(properties, dict) and isinstance(required, list)
        is_map = not properties and schema.get("additionalProperties")
        if (problem := too_many_optional(schema)) and tool.is_strict:
            raise _bad("tools", f"in {tool.name}, {problem}")
        if problem or not is_listed or is_map or schema.keys() & _COMBINING:
            return self._any_xml_parameters(tool)
        end = _text(f"{PARAMETER_END}\n")
        for key, its in properties.items():
            its = its if isinstance(its, dict) else {}
            if key not in required:
                its = _without_null(its)  # an optional one is left out, and not null
            if _is_bare(its, tool):
                bare.append(key)
                value = f'{self._bare_value(its)} "\\n"'
            else:
                value = f"{self._argument(tool, its | definitions, fallback={})} {end}"
            head = _text(f"<parameter={key}>\n")
            parts.append(f"({head} {value}){'' if key in required else '?'}")
        by_tool = self.syntax.bare_parameters | {tool.name: bare}
        self.syntax = replace(self.syntax, bare_parameters=by_tool)
        return " ".join(parts)

    def _any_xml_parameters(self, tool: Tool) -> str:
        if tool.is_strict:
            raise _bad(
                "tools", f"with this model, the strict {tool.name} must list its `properties`"
            )
        end = _text(f"{PARAMETER_END}\n")
        return f'("<parameter=" /[^>\\n]+/ ">\\n" {self._rule(json_rule({}))} {end})*'

    def _bare_value(self, schema: dict[str, Any]) -> str:
        if "enum" in schema:
            return f"({' | '.join(_text(option + PARAMETER_END) for option in schema['enum'])})"
        text, end = _ANY, _text(PARAMETER_END)
        if schema.keys() & {"minLength", "maxLength"}:
            lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            text = f"(/(?s:.{{{lengths}}})/ & ~({_ANY} {end} {_ANY}))"
        return self._rule(f"{text} {end}", is_lazy=True)

    def _argument(self, tool: Tool, schema: dict[str, Any], fallback: dict[str, Any]) -> str:
        """Returns a schema's rule, relaxed as needed: one odd tool must not fail a whole agent."""
        is_lenient = not tool.is_strict
        for has_patterns in (True, False):
            try:
                return self._json("tools", schema, is_lenient=is_lenient, has_patterns=has_patterns)
            except RequestError as error:
                if tool.is_strict or error.code != "invalid_grammar":
                    message = f"{error.message} The tool is {tool.name}."
                    raise RequestError(message, param=error.param, code=error.code) from None
        return self._rule(json_rule(fallback))

    def _json(self, param: str, schema: Any, **options: bool) -> str:
        try:
            body = json_rule(schema, **options)
        except ValueError as error:
            raise _bad(param, str(error)) from None
        _check(f"start: {body}", param)
        return self._rule(body)

    def _free(self, pattern: str, *excluded_starts: str) -> str:
        """Restricts a pattern to text that begins with neither reasoning nor an excluded start."""
        starts = [*excluded_starts, *(self.syntax.reasoning or ())[:1]]
        if not starts:
            return pattern
        return f"({pattern}) & ~(/\\s*/ ({' | '.join(map(_text, starts))}) {_ANY})"

    def _rule(self, body: str, *, is_lazy: bool = False) -> str:
        """Adds a rule and returns its name. A lazy one is a lexeme that ends at its first match."""
        body = self._terminal(body) if is_lazy else body
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if is_lazy else ''}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name


def _resolved(schema: dict[str, Any]) -> dict[str, Any]:
    """Follows a `$ref` to one of the schema's own definitions."""
    match str(schema.get("$ref")).split("/"):
        case ["#", place, name] if isinstance(schema.get(place), dict):
            found = schema[place].get(name)
            return found if isinstance(found, dict) else schema
    return schema


def _without_null(schema: dict[str, Any]) -> dict[str, Any]:
    match schema:
        case {"anyOf": [dict(other), {"type": "null"}], **rest}:
            return rest | other
        case {"type": [str(kind), "null"]}:
            return schema | {"type": kind}
    return schema


def _is_bare(schema: dict[str, Any], tool: Tool) -> bool:
    """Whether a value is an unquoted string, as models prefer. Patterns and formats need JSON."""
    options = schema.get("enum", [""])
    has_texts = options and isinstance(options, list) and all(isinstance(o, str) for o in options)
    has_counts = all(type(schema.get(key, 0)) is int for key in ("minLength", "maxLength"))
    needs_json = tool.is_strict and not schema.keys() <= _BARE_KEYWORDS
    return schema.get("type") == "string" and bool(has_texts) and has_counts and not needs_json


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False).replace("\x7f", "\\u007f")


def _check(grammar: str, param: str) -> None:
    if len(grammar) > LARGEST_GRAMMAR:
        raise _too_large(param)
    if problem := LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False)):
        prefix = r"^at \d+\(\d+\): (failed to compile JSON schema: )?"
        raise _bad(param, re.sub(prefix, "", problem))


def _bad(param: str, problem: str) -> RequestError:
    problem = re.sub(r"(?m)^ *((\d+ )?\|.*|\^+)$", "", problem)  # lines that quote the grammar
    problem = " ".join(problem.split())[:300].rstrip(".")
    message = f"`{param}` cannot be enforced: {problem}."
    return RequestError(message, param=param, code="invalid_grammar")


def _too_large(param: str) -> RequestError:
    return RequestError(f"`{param}` makes a grammar of over 1 MiB.", param=param)
