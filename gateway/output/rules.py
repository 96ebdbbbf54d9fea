"""Collects the rules of a grammar in llguidance's Lark, and checks that llguidance takes them.

llguidance's lexer takes the longest match and never backs up. So markers, of which one often begins
like another, are written as words and single characters, and its parser tells them apart.
"""

import functools
import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from common.errors import RequestError
from gateway.output.markers import HOLE, ID, TYPE
from gateway.output.schema import json_rule

LARGEST_GRAMMAR = 2**20  # characters

ANY = "/(?s:.*)/"
GAP = "/[ \\n]{1,8}/?"

_LARGEST_CACHED = 2000  # characters
_LEXEME = re.compile(r"(?s)\w+|.")
_HOLES = {"id": f"/{ID}/", "type": f"/{TYPE}/"}


class Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def rule(self, body: str) -> str:
        """Adds a rule, unless there is one like it, and returns its name."""
        return self._define("r", "", body)

    def terminal(self, body: str) -> str:
        return self._define("T", "", body)

    def lazy(self, body: str) -> str:
        """Adds a lexeme that ends at its first match."""
        return self._define("r", "[lazy]", self.terminal(body))

    def through(self, end: str) -> str:
        """Adds any text up to and including the first `end`."""
        return self.lazy(f"{ANY} {literal(end)}")

    def marker(self, marker: str, **holes: str) -> str:
        """Returns the expression for a marker, given those for its `name` and `key`."""
        parts = []
        for index, piece in enumerate(HOLE.split(marker)):
            if index % 2:
                parts.append((_HOLES | holes)[piece])
            elif piece:
                parts.append(self.rule(" ".join(map(literal, _LEXEME.findall(piece)))))
        return " ".join(parts) or '""'

    def json(self, param: str, schema: Any, **options: bool) -> str:
        try:
            body = json_rule(schema, **options)
        except ValueError as error:
            raise unenforceable(param, str(error)) from None
        check(f"start: {body}", param)
        return self.rule(body)

    def any_order(
        self, required: list[str], optional: list[str], extra: list[str], comma: str
    ) -> str:
        """Adds a list with each `required` member, and any `optional` ones, once and in any order.

        An `extra` member may repeat. The rule's parameter has a bit for each member seen, and only
        64 of them: further optional members may repeat, and further required ones come last."""
        late, required = required[64:], required[:64]
        members = [*required, *optional, *extra]
        if not members:
            return '""'
        counted = min(len(required) + len(optional), 64)
        more, rest = self.new_name(), self.new_name()
        choices = [
            f"{member} {rest}::set_bit({bit}) %if bit_clear({bit})"
            if bit < counted
            else f"{member} {rest}::_"
            for bit, member in enumerate(members)
        ]
        if_complete = f" %if is_ones([0:{len(required)}])" if required else ""
        self.lines.append(f"{more}::_: " + "\n | ".join(choices))
        can_go_on = f" %if not(is_ones([0:{counted}]))" if counted == len(members) else ""
        self.lines.append(f'{rest}::_: ""{if_complete}\n | {comma} {more}::_{can_go_on}')
        whole = self.rule(f" {comma} ".join([f"{more}::0x0", *late]))
        return whole if required else f"{whole}?"

    def _define(self, prefix: str, attribute: str, body: str) -> str:
        if (key := (prefix + attribute, body)) not in self._names:
            self._names[key] = self.new_name(prefix)
            self.lines.append(f"{self._names[key]}{attribute}: {body}")
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(choices: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


def check(grammar: str, param: str) -> None:
    if len(grammar) > LARGEST_GRAMMAR:
        raise too_large(param)
    validate = _validate_again if len(grammar) < _LARGEST_CACHED else _validate
    if problem := validate(grammar):
        prefix = r"^at \d+\(\d+\): (failed to compile JSON schema: )?"
        raise unenforceable(param, re.sub(prefix, "", problem))


def _validate(grammar: str) -> str:
    return LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False))


# An agent sends the same tools in every turn, and each of their parameters is checked on its own.
_validate_again = functools.lru_cache(maxsize=4096)(_validate)


def unenforceable(param: str, problem: str) -> RequestError:
    problem = re.sub(r"(?m)^ *((\d+ )?\|.*|\^+)$", "", problem)  # lines that quote the grammar
    problem = " ".join(problem.split())[:300].rstrip(".")
    message = f"`{param}` cannot be enforced: {problem}."
    return RequestError(message, param=param, code="invalid_grammar")


def too_large(param: str) -> RequestError:
    return RequestError(f"`{param}` makes a grammar of over 1 MiB.", param=param)
