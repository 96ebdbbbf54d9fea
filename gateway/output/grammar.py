"""Writes the grammar that constrains a reply to its tools, schema or GBNF, in llguidance's Lark.

A reply is any reasoning, and then an answer or tool calls. Free text may come before the calls.
"""

import json
from collections import defaultdict

from msgspec.structs import replace

from gateway.output.argument_grammar import ArgumentGrammar
from gateway.output.formats import STYLES, Calls, Content
from gateway.output.gbnf import Tokenizer, to_lark
from gateway.output.markers import split_at_hole
from gateway.output.parser import opener_in_reasoning
from gateway.output.rules import (
    ANY,
    GAP,
    LARGEST_GRAMMAR,
    Rules,
    check,
    literal,
    one_of,
    too_large,
    unenforceable,
)
from gateway.output.syntax import Syntax
from gateway.request import Format, Tools

_LEADING_SPACE = "/\\s{0,4}/"


def constrain(
    syntax: Syntax,
    calls: Calls | None,
    tools: Tools | None,
    format: Format | None,
    tokenizer: Tokenizer | None = None,
) -> tuple[str | None, Syntax]:
    """Returns the grammar, if a reply needs one, and `syntax` with how to parse the calls."""
    if not (tools or format):
        return None, syntax
    is_required = tools is not None and tools.is_required
    writer = _Writer(syntax, has_free_text=not (format or is_required))
    answer = writer.formatted(format, tokenizer) if format and not is_required else None
    if tools and calls:
        writer.add_tools(calls, tools, is_beside_format=answer is not None)
    if answer and not tools and format and spells_markers(format, syntax):
        grammar = writer.finish(answer)
    elif syntax.content:
        grammar = writer.finish(writer.labelled_reply(syntax.content, answer))
    else:
        grammar = writer.finish(writer.plain_reply(answer))
    check(grammar, format.param if format and not tools else "tools")
    return grammar, writer.syntax


def spells_markers(format: Format, syntax: Syntax) -> bool:
    """Whether a GBNF grammar has the format's markers, and so describes the whole reply."""
    markers = [*(syntax.reasoning or ()), *(syntax.content.openings if syntax.content else ())]
    return any(marker in (format.gbnf or "") for marker in markers if not marker.strip().isalnum())


class _Writer:
    def __init__(self, syntax: Syntax, *, has_free_text: bool) -> None:
        self.syntax = syntax
        self._has_free_text = has_free_text
        self._rules = Rules()
        self._others: list[dict[str, str]] = []  # grammars with names of their own
        # By the literal text that calls may begin with, the rule for all that follows it.
        self._calls: dict[str, str] = {}

    def finish(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._rules.lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._others]})

    def formatted(self, format: Format, tokenizer: Tokenizer | None) -> str:
        if format.gbnf is None:
            return self._rules.json(format.param, format.schema)
        if len(format.gbnf) > LARGEST_GRAMMAR:
            raise too_large(format.param)
        try:
            self._others.append({"name": "given", "lark_grammar": to_lark(format.gbnf, tokenizer)})
        except ValueError as error:
            raise unenforceable(format.param, str(error)) from None
        return "@given"

    def add_tools(self, calls: Calls, tools: Tools, *, is_beside_format: bool) -> None:
        usable = [tool for tool in tools.all if not tools.allowed or tool.name in tools.allowed]
        arguments = {tool.name: ArgumentGrammar(self._rules, calls, tool) for tool in usable}
        by_start = self._one_call(calls, arguments)
        rest = self._further_calls(calls, by_start, is_parallel=tools.is_parallel)
        firsts = {
            (calls.start + start).lstrip(): f"{call} {rest}" for start, call in by_start.items()
        }
        # Beside a format, a call that is bare JSON could not be told from the answer.
        tagged = {start: rule for start, rule in firsts.items() if not start.startswith("{")}
        self._calls = (tagged or firsts) if is_beside_format else firsts

        if self.syntax.content:
            openers = [(calls.start + head).lstrip() for head in calls.heads]
        else:
            openers = [calls.opener] if calls.opener else list(self._calls)
        self.syntax = replace(
            self.syntax,
            calls=calls,
            style=next((style for style, known in STYLES.items() if known == calls), None),
            openers=tuple(openers),
            calls_come_first=not (self._has_free_text and calls.opener),
            bare_parameters={name: each.bare for name, each in arguments.items() if each.bare},
            mixed_parameters={name: each.mixed for name, each in arguments.items() if each.mixed},
        )

    def plain_reply(self, answer: str | None) -> str:
        """Returns the rule for a reply whose content has no markers."""
        rules, syntax = self._rules, self.syntax
        choices = [answer] if answer else []
        for opener in syntax.openers:
            if syntax.calls_come_first:
                space = "/\\s*/" if self._has_free_text else "/\\s?/"
                lead = rules.terminal(f"{space} {literal(opener)}")
            else:
                lead = rules.lazy(self._free(f"{ANY} {literal(opener)}"))
            choices.append(f"{lead} {self._calls_after(opener)}")
        if self._has_free_text:
            excluded = syntax.openers if syntax.calls_come_first else ()
            choices.append(rules.terminal(self._free(ANY, *excluded)))
        rest = rules.rule(one_of(choices))
        if not syntax.reasoning:
            return rest

        opening, closing = map(literal, syntax.reasoning)
        thought = ANY if syntax.is_reasoning else f"{_LEADING_SPACE} {opening} {ANY}"
        space = "" if self._has_free_text else "/\\s{1,4}/?"
        replies = [f"{rules.lazy(f'{thought} {closing}')} {space} {rest}"]
        if syntax.calls and (start := opener_in_reasoning(syntax.calls)):
            unclosed = rules.lazy(f"{thought} {literal(start)}")
            replies.append(f"{unclosed} {self._calls_after(start)}")
        return one_of(replies if syntax.is_reasoning else [*replies, rest])

    def labelled_reply(self, content: Content, answer: str | None) -> str:
        """Returns the rule for a reply in which content has markers, as reasoning has."""
        rules, syntax = self._rules, self.syntax
        calls = [f"{GAP} {self._calls_after('')}"] if self._calls else []
        closing, ending = rules.marker(content.closing), rules.marker(content.ending)
        # What may follow the opening of content, up to the end of the reply.
        whole, inside = rules.new_name(), []
        if self._has_free_text:
            after_closing = rules.marker(content.ending.removeprefix(content.closing))
            can_end = f" | {after_closing}" if content.ending.startswith(content.closing) else ""
            inside += [rules.terminal(ANY), f"{rules.through(content.closing)} ({whole}{can_end})"]
        else:
            inside += [f"{answer} ({ending})?"] if answer else []
            inside += [f"{closing} {each}" for each in calls]
        answering = rules.rule(one_of(inside))
        labels = one_of([rules.marker(opening) for opening in content.openings])
        choices = [f"{GAP} {labels} {answering}", *calls]
        thinking = ""
        if syntax.reasoning:
            thinking = f"{rules.through(syntax.reasoning[1])} {whole}"
            choices.append(f"{GAP} {rules.marker(syntax.reasoning[0])} {thinking}")
        rules.lines.append(f"{whole}: {one_of(choices)}")
        return thinking if syntax.is_reasoning else answering if syntax.is_answering else whole

    def _one_call(self, calls: Calls, arguments: dict[str, ArgumentGrammar]) -> dict[str, str]:
        """Returns the rule for the rest of a call, by the text that its head begins with."""
        rules, rests = self._rules, defaultdict(list)
        for start, rest in map(split_at_hole, calls.heads):
            rests[start].append(rest)
        tail = one_of([rules.marker(tail.rstrip()) for tail in calls.tails])

        def call(heads: list[str]) -> str:
            choices = [f"{self._head(heads, name)} {each.rule}" for name, each in arguments.items()]
            return rules.rule(f"{one_of(choices)} {tail}")

        return {start: call(heads) for start, heads in rests.items()}

    def _head(self, heads: list[str], name: str) -> str:
        """Returns the rule for any of `heads`. What follows the name is shared by all tools."""
        rules, after = self._rules, [head.removeprefix("{name}") for head in heads]
        if all(head.startswith("{name}") and head.count("{name}") == 1 for head in heads):
            return f"{literal(name)} {rules.rule(one_of(list(map(rules.marker, after))))}"
        return one_of([rules.marker(head, name=literal(name)) for head in heads])

    def _further_calls(self, calls: Calls, by_start: dict[str, str], *, is_parallel: bool) -> str:
        """Returns the rule for what follows the first call. The space between calls is free."""
        rules = self._rules
        end = f"{GAP} {rules.marker(calls.end.strip())}" if calls.end.strip() else ""
        if calls.separator is None or not is_parallel:
            return end
        call = one_of(
            [f"{rules.marker(start.lstrip())} {rest}" for start, rest in by_start.items()]
        )
        separator = (
            f"{GAP} {rules.marker(calls.separator.strip())}" if calls.separator.strip() else ""
        )
        return rules.rule(f"({separator} {GAP} {call})* {end or GAP}")

    def _calls_after(self, opener: str) -> str:
        return one_of(
            [
                f"{self._rules.marker(start.removeprefix(opener))} {rest}"
                for start, rest in self._calls.items()
                if start.startswith(opener)
            ]
        )

    def _free(self, pattern: str, *excluded_starts: str) -> str:
        """Restricts a pattern to text that begins with neither reasoning nor an excluded start."""
        starts = [*excluded_starts, *(self.syntax.reasoning or ())[:1]]
        if not starts:
            return pattern
        return f"({pattern}) & ~(/\\s*/ {one_of(list(map(literal, starts)))} {ANY})"
