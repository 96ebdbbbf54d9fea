"""Writes the rule for a value of a tool's schema, in a format's notation.

Objects and arrays are spelled out here, since llguidance knows only JSON, and only with properties
in the schema's order. A model that wrote a later property first could then never write the earlier.
"""

import json
import re
from typing import Any

from common.errors import RequestError
from gateway.output.branches import DEFINITIONS, Branches, Members, Schema
from gateway.output.formats import Notation
from gateway.output.literals import PYTHON_WORDS, quoted
from gateway.output.rules import ANY, Rules, literal, one_of, unenforceable
from gateway.output.writer import write_value
from gateway.request import Tool

_ANY_KEY = r"""/[^\x00-\x20"'\\<>=:,{}()\[\]\/][^\x00-\x1f"'\\<>=:,{}()\[\]]{0,127}/"""
_INDENT = "/[ \\n]{1,64}/?"
_ESCAPE = r"""\\(['"\\\/bfnrt]|u[0-9a-fA-F]{4})"""
_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_KINDS = ("string", "number", "boolean", "null", "object", "array")


class ValueGrammar:
    def __init__(self, rules: Rules, notation: Notation, tool: Tool) -> None:
        self.root: Schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
        self.branches = Branches(self.root, is_strict=tool.is_strict)
        self._rules, self._notation, self._tool = rules, notation, tool
        self._is_json = notation == Notation()
        self._names: dict[str, str] = {}
        self._indent = _INDENT if notation.is_indented else ""
        self._comma = f"{rules.marker(notation.comma)} {self._indent}"

    def value(self, schema: Any) -> str:
        branches = self.branches.of(schema)
        key = json.dumps(branches)
        has_objects = '"properties"' in key or '"$ref"' in key
        if self._is_json and (not has_objects or self._has_rival_objects(branches)):
            return self._json(branches[0] if len(branches) == 1 else {"anyOf": branches})
        if key not in self._names:
            self._names[key] = self._rules.new_name()  # first, since a schema may hold itself
            body = one_of([self._branch(branch) for branch in branches])
            self._rules.lines.append(f"{self._names[key]}: {body}")
        return self._names[key]

    def python_words(self, branch: Schema) -> list[str]:
        """Returns Python's spellings of a boolean or null, which some templates teach a model."""
        values = _WORDS.get(str(branch.get("type")), [])
        allowed = json.dumps([v for v in values if v in _options(branch, values)])
        return [literal(word) for word, spelling in PYTHON_WORDS.items() if spelling in allowed]

    def bare_string(self, branch: Schema, end: str) -> str | None:
        """Returns the rule for a string without escapes and its `end`, if the schema allows one."""
        if branch.get("type") == "string" and (options := _options(branch, [])):
            texts = [literal(option + end) for option in options if isinstance(option, str)]
            return one_of(texts) if texts else None
        if (lengths := self.branches.counts(branch, "string")) is None:
            return None
        if lengths == "0,":
            return self._rules.through(end)
        text = f"(/(?s:.{{{lengths}}})/ & ~({ANY} {literal(end)} {ANY}))"
        return self._rules.lazy(f"{text} {literal(end)}")

    def other_key(self, members: Members) -> str:
        listed = [literal(key) for key in (*members.required, *members.optional) if key]
        return self._rules.terminal(f"{_ANY_KEY} & ~{one_of(listed)}" if listed else _ANY_KEY)

    def refuse_if_strict(self, problem: str) -> None:
        if self._tool.is_strict:
            raise unenforceable("tools", f"with this model, the strict {self._tool.name} {problem}")

    def _has_rival_objects(self, branches: list[Schema]) -> bool:
        """Whether a union has an object that only llguidance can write. Its lexer would then take
        the keys of the others for that one's."""
        objects = [branch for branch in branches if branch.get("type", "object") == "object"]
        return len(objects) > 1 and not all(map(self.branches.members, objects))

    def _branch(self, branch: Schema) -> str:
        if members := self.branches.members(branch):
            return self._object(members)
        counts = self.branches.counts(branch, "array")
        if counts and isinstance(items := branch.get("items", {}), dict):
            return self._list("[]", self.value(items), counts)
        return self._json(branch) if self._is_json else self._outside_json(branch)

    def _outside_json(self, branch: Schema) -> str:
        kind = branch.get("type")
        if kind in ("integer", "number", "boolean", "null"):
            return one_of([self._json(branch), *self.python_words(branch)])
        if options := _options(branch, []):
            spellings = [
                write_value(v, self._notation, q) for v in options for q in self._notation.quotes
            ]
            return one_of(list(map(literal, spellings)))
        if kind == "string" and (strings := self._strings(branch)):
            return one_of(strings)
        if kind == "object" and branch.keys() <= {"type", "additionalProperties"}:
            key = _ANY_KEY if self._notation.has_bare_keys else self.value({"type": "string"})
            return self._list("{}", self._pair(key, branch.get("additionalProperties")), "0,")
        if branch and '"' in self._notation.quotes:
            return self._json(branch)
        if branch:
            self.refuse_if_strict(f"cannot have `{max(branch, key=lambda key: key != 'type')}`")
        return self.value({"type": kind if kind in _KINDS else list(_KINDS)})

    def _strings(self, branch: Schema) -> list[str]:
        rules, quotes = self._rules, self._notation.quotes
        if len(quotes[0]) > 1:
            rest = self.bare_string(branch, quotes[0])
            return [f"{rules.marker(quotes[0])} {rest}"] if rest else []
        if (lengths := self.branches.counts(branch, "string")) is None:
            return []
        return [f"/{q}([^{q}\\\\]|{_ESCAPE}){{{lengths}}}{q}/" for q in quotes]

    def _object(self, members: Members) -> str:
        required, optional = (
            [self._pair(self._key(key), schema) for key, schema in listed.items()]
            for listed in members[:2]
        )
        others = []
        if members.others is not None:
            others = [self._pair(self._quoted(self.other_key(members)), members.others)]
        inside = self._rules.any_order(required, optional, others, self._comma)
        return f'"{{" {self._indent} {inside} {self._indent} "}}"'

    def _key(self, key: str) -> str:
        if not self._notation.has_bare_keys:
            return self._quoted(literal(quoted(key)[1:-1]))
        is_plain = re.fullmatch(r"[\w$@#./-][^:]*", key)
        return literal(
            key if is_plain else write_value(key, self._notation, self._notation.quotes[0])
        )

    def _quoted(self, key: str) -> str:
        if self._notation.has_bare_keys:
            return key
        return one_of([f"{quote} {key} {quote}" for quote in map(literal, self._notation.quotes)])

    def _pair(self, key: str, schema: Any) -> str:
        colon = self._rules.marker(self._notation.colon)
        return self._rules.rule(f"{key} {colon} {self.value(schema)}")

    def _list(self, brackets: str, item: str, counts: str) -> str:
        least, most = (int(count) if count else None for count in counts.split(","))
        further = f"{{{max((least or 0) - 1, 0)},{most - 1 if most else ''}}}"
        items = item if most == 1 else f"{item} ({self._comma} {item}){further}"
        inside = "" if most == 0 else f"({items}){'' if least else '?'}"
        return f'"{brackets[0]}" {self._indent} {inside} {self._indent} "{brackets[1]}"'

    def _json(self, schema: Schema) -> str:
        """Leaves a schema to llguidance, relaxed as needed: one odd tool must not fail an agent."""
        if '"$ref"' in json.dumps(schema):
            schema = schema | {key: self.root[key] for key in DEFINITIONS if key in self.root}
        is_lenient = not self._tool.is_strict
        for has_patterns in (True, False):
            try:
                return self._rules.json(
                    "tools", schema, is_lenient=is_lenient, has_patterns=has_patterns
                )
            except RequestError as error:
                if self._tool.is_strict or error.code != "invalid_grammar":
                    message = f"{error.message} The tool is {self._tool.name}."
                    raise RequestError(message, param=error.param, code=error.code) from None
        kind = schema.get("type")
        return self._rules.json("tools", {"type": kind} if kind in (*_KINDS, "integer") else {})


def _options(branch: Schema, default: list[Any]) -> list[Any]:
    options = branch.get("enum")
    return options if isinstance(options, list) else default
