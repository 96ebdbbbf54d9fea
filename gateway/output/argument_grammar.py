"""Writes the rule for a tool's arguments: one object, or each argument between markers."""

from typing import Any

from gateway.output.branches import Members, Schema
from gateway.output.formats import Calls, Parameters
from gateway.output.markers import HOLE, fill, patterns
from gateway.output.parser import NOT_STRINGS
from gateway.output.rules import Rules, literal, one_of, unenforceable
from gateway.output.schema import too_many_optional
from gateway.output.syntax import UNLISTED
from gateway.output.value_grammar import ValueGrammar
from gateway.request import Tool

_DEEPEST = 6  # levels of nested markers that follow the schema, which may hold itself
_Path = tuple[str, ...]


class ArgumentGrammar:
    """Holds the `rule`, and what the parser needs to know of the types: see `Syntax`."""

    def __init__(self, rules: Rules, calls: Calls, tool: Tool) -> None:
        self.bare: list[str] = []
        self.mixed: dict[str, list[str]] = {}
        self._rules, self._tool = rules, tool
        self._values = ValueGrammar(rules, calls.notation, tool)
        self._branches = self._values.branches
        if tool.is_strict and (problem := too_many_optional(self._values.root)):
            raise unenforceable("tools", f"in {tool.name}, {problem}")
        if calls.parameters:
            self._markers: Parameters = calls.parameters
            members = self._listed_parameters()
            self._is_open = members.others is not None
            self.rule = rules.rule(self._members(members, ()))
        else:
            self.rule = self._values.value(self._values.root)

    def _listed_parameters(self) -> Members:
        first, *others = self._branches.of(self._values.root)
        is_free = "properties" not in first and not self._tool.is_strict
        defaults = {"properties": {}, "additionalProperties": is_free}
        members = None if others else self._branches.members(defaults | first)
        if members is None:
            self._values.refuse_if_strict("must be one object that lists its `properties`")
            members = self._branches.all_members(self._values.root)
        if unwritable := [key for key in members.required if not self._can_write(key)]:
            self._values.refuse_if_strict(f"cannot have a parameter named `{unwritable[0]}`")
        return members

    def _can_write(self, key: str) -> bool:
        """Whether the parser would read a parameter's name back."""
        head = self._markers.value[0].lstrip()
        match = patterns(head).whole.match(fill(head, key=key, type="null"))
        return match is not None and match["key"] == key and not HOLE.search(key)

    def _members(self, members: Members, path: _Path) -> str:
        required, optional = (
            [
                self._parameter((*path, key), each)
                for key, each in listed.items()
                if self._can_write(key)
            ]
            for listed in (members.required, members.optional)
        )
        others = [] if members.others is None else [self._unlisted(members)]
        separator = self._rules.marker(self._markers.separator)
        return self._rules.any_order(required, optional, others, separator)

    def _unlisted(self, members: Members) -> str:
        key, markers = self._values.other_key(members), self._markers
        if markers.text and not HOLE.search(markers.text[1]):  # or its end is not known
            return self._parameter((UNLISTED,), members.others, key)
        head, end = (self._rules.marker(marker, key=key) for marker in markers.value)
        return self._rules.rule(f"{head} {self._values.value(members.others)} {end}")

    def _parameter(self, path: _Path, schema: Any, key: str = "") -> str:
        """`key` is the expression for the name, if that is not the last of `path`."""
        rules, markers, key = self._rules, self._markers, key or literal(path[-1])
        branches = self._branches.of(schema)
        if any(map(self._branches.is_untyped, branches)):
            branches = self._branches.of({"type": ["string", *NOT_STRINGS]})
        choices = []
        if markers.text and (texts := self._texts(branches, fill(markers.text[1], key=path[-1]))):
            choices.append(f"{rules.marker(markers.text[0], key=key)} {one_of(texts)}")
            branches = [branch for branch in branches if branch.get("type") != "string"]
        if markers.text == markers.value:
            self._note_types(path, branches, has_text=bool(choices))
        if branches:
            values = one_of([self._value(path, branch) for branch in branches])
            choices.append(f"{rules.marker(markers.value[0], key=key)} {values}")
        return rules.rule(one_of(choices))

    def _texts(self, branches: list[Schema], end: str) -> list[str]:
        """Returns the rules for unquoted strings, as models prefer. Under `strict`, a pattern needs
        JSON, and so does a string that the parser might take for a value of another type."""
        kinds = {str(branch.get("type")) for branch in branches} - {"string", "null"}
        if kinds and self._tool.is_strict and self._markers.text == self._markers.value:
            return []
        strings = [branch for branch in branches if branch.get("type") == "string"]
        texts = [self._values.bare_string(branch, end) for branch in strings]
        return [text for text in texts if text] if all(texts) else []

    def _note_types(self, path: _Path, branches: list[Schema], *, has_text: bool) -> None:
        place = "/".join(path)
        if has_text and not branches:
            self.bare.append(place)
        elif has_text or self._markers.item_key:
            kinds = (
                [b["type"]] if isinstance(b.get("type"), str) else NOT_STRINGS for b in branches
            )
            self.mixed[place] = list(dict.fromkeys(kind for each in kinds for kind in each))
        elif self._is_open:
            self.mixed[place] = []  # or it would count as unlisted

    def _value(self, path: _Path, branch: Schema) -> str:
        """Returns the rule for a value that is not unquoted text, and its closing marker."""
        closing = fill(self._markers.value[1], key=path[-1])
        end, item_key = self._rules.marker(closing), self._markers.item_key
        is_nested = branch.get("type", "object") in ("object", "array")
        if not (item_key and is_nested):
            spellings = [self._values.value(branch), *self._values.python_words(branch)]
            is_empty = item_key and branch.get("type") == "null"
            return f"{one_of(spellings)}{'?' if is_empty else ''} {end}"
        members, counts = self._branches.members(branch), self._branches.counts(branch, "array")
        if len(path) < _DEEPEST and members and members.others is None:
            return f"{self._members(members, path)} {end}"
        if len(path) < _DEEPEST and counts:
            item = self._parameter((*path, item_key), branch.get("items"))
            return end if counts == "0,0" else f"{item}{{{counts}}} {end}"
        self._values.refuse_if_strict(f"must list the `properties` of `{path[-1]}`")
        return self._rules.through(closing)
