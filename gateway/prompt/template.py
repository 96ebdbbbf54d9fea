"""Renders chat templates in Jinja's sandbox, with what Hugging Face's templates expect to find."""

import json
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import SandboxedEnvironment

from common.errors import RequestError

_NO_REASONING = {"reasoning_content": ""}
# Templates' switches for the reasoning of earlier turns. Keeping it keeps a chat's cached prefix.
_KEEPS_REASONING = ("preserve_thinking", "preserved_thinking", "keep_past_thinking")
_DROPS_REASONING = ("clear_thinking", "drop_thinking", "truncate_history_thinking")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks a reply for training. Here it only renders what it holds."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares this attribute

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Dumps JSON. Unlike Jinja's filter, it keeps the keys' order and does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


# Templates in GGUFs are often written for llama.cpp, which lets them change a list and look into
# what is undefined.
_environment = SandboxedEnvironment(
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.ChainableUndefined,
    extensions=[jinja2.ext.loopcontrols, _GenerationTag],
)
_environment.filters["tojson"] = to_json
_environment.globals["raise_exception"] = _raise_exception
_environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        self.source = source
        self._variables: dict[str, Any] = {
            "bos_token": bos_token,
            "eos_token": eos_token,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        # FireFunction's template takes its tools, and the date, as text under names of its own.
        self._wants_functions = "functools[" in source
        try:
            self._template = _environment.from_string(source)
        except jinja2.TemplateError as error:
            message = f"The model's chat template is not valid: {error}"
            raise RequestError(message, param="messages") from None

    @cached_property
    def no_tools(self) -> list[Any] | None:
        """The `tools` of a chat without any: None, or [] for a template that always iterates."""
        for absence in (None, list[Any]()):
            with suppress(RequestError):
                self.render([{"role": "user", "content": "Hi"}], tools=absence)
                return absence
        return None

    def render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        if self._needs_reasoning:
            messages = [_NO_REASONING | m if m["role"] == "assistant" else m for m in messages]
        return self._render(messages, variables)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template shows content only if that is a list of parts, as SmolVLM's does."""
        for content in ("Zword", _as_parts("Zword")):
            with suppress(Exception):
                question = {"role": "user", "content": content}
                if "Zword" in self._template.render(self._variables, messages=[question]):
                    return isinstance(content, list)
        return False

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Whether the template refuses an earlier reply that lacks the field for reasoning."""
        question, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}
        for extra in ({}, _NO_REASONING):
            with suppress(RequestError):
                self._render([question, reply | extra], {})
                return bool(extra)
        return False

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        keeps = variables.get("preserve_reasoning", True) not in (False, "false")
        switches = dict.fromkeys(_KEEPS_REASONING, keeps) | dict.fromkeys(
            _DROPS_REASONING, not keeps
        )
        variables = self._variables | switches | variables
        if self._needs_parts:
            messages = [m | {"content": _as_parts(m["content"] or "")} for m in messages]
        if self._wants_functions:
            functions = [tool["function"] for tool in variables["tools"] or ()]
            today = datetime.now().strftime("%b %d %Y")
            variables = {"functions": to_json(functions, indent=2), "datetime": today} | variables
        try:
            return self._template.render(variables, messages=messages)
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"The model's chat template refused the messages: {error}"
            raise RequestError(message, param="messages") from None
