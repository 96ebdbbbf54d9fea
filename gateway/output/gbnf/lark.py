"""Writes a grammar that has been cut into lexemes, in llguidance's Lark."""

import json
from bisect import bisect, bisect_left
from collections.abc import Iterator
from itertools import groupby, pairwise

from gateway.output.gbnf.lexemes import Part
from gateway.output.gbnf.nodes import (
    ROOT,
    Characters,
    Choice,
    Node,
    Ranges,
    Reference,
    Repeat,
    Sequence,
    Tokens,
    choice,
    sequence,
)

_NOTHING = r"/[^\s\S]/"


def write_lark(rules: dict[str, Part]) -> str:
    writer = _Writer(rules)
    lines = [f"{writer.names[name]}: {writer.rule(part)}" for name, part in rules.items()]
    lines += [f"{name}: {body}" for body, name in writer.definitions.items()]
    return "\n".join([f"start: {writer.names[ROOT]}", *lines])


class _Writer:
    """Gives every group a name of its own, since llguidance limits the depth of parentheses."""

    def __init__(self, rules: dict[str, Part]) -> None:
        self.names = {name: f"r{index}" for index, name in enumerate(rules)}
        self.definitions: dict[str, str] = {}  # names, by body
        self._terminals: dict[Node, str] = {}
        self._token_edges = _token_edges(rules)

    def rule(self, part: Part) -> str:
        """Returns one symbol of a rule."""
        node, children = part.node, part.children
        if not part.is_split:
            return self._terminal(node)
        match node:
            case Reference(name):
                return self.names[name]
            case Tokens(ranges):
                body = " | ".join(self._token_spans(ranges)) or _NOTHING
            case Repeat():
                body = self.rule(children[0]) + _bounds(node)
            case Choice():
                symbols = [self.rule(child) for child in children if child.is_split]
                if whole := [child.node for child in children if not child.is_split]:
                    symbols.append(self._terminal(choice(whole)))
                body = " | ".join(symbols)
            case _:
                gaps = sorted(part.cuts | {0, len(children)})
                body = " ".join([self._run(children[a:b]) for a, b in pairwise(gaps)])
        # The parentheses keep a rule apart from a terminal that has the same body.
        return self._define("g", f"({body})")

    def _token_spans(self, ranges: Ranges) -> Iterator[str]:
        """Yields a set of tokens as spans that are each wholly in or out of any other set, because
        llguidance follows only one of the sets that hold a token."""
        edges = self._token_edges
        for low, high in ranges:
            for start, end in pairwise(edges[bisect_left(edges, low) : bisect(edges, high + 1)]):
                yield self._define("g", f"(<[{start}-{end - 1}]>)")

    def _run(self, parts: list[Part]) -> str:
        """Returns the symbol for the items of a sequence between two cuts."""
        return self._terminal(sequence(p.node for p in parts)) if parts[1:] else self.rule(parts[0])

    def _terminal(self, node: Node) -> str:
        if node not in self._terminals:
            match node:
                case Characters(ranges):
                    spans = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges)
                    body = f"/[{spans}]/" if ranges else _NOTHING
                case Repeat(item):
                    body = self._terminal(item) + _bounds(node)
                case Choice(items):
                    body = " | ".join([self._terminal(item) for item in items])
                case Sequence(items):
                    body = " ".join(self._concatenated(items)) or '""'
            self._terminals[node] = self._define("T", body)
        return self._terminals[node]

    def _concatenated(self, items: tuple[Node, ...]) -> list[str]:
        """Returns the symbols of a sequence, with each run of plain characters as one string."""
        symbols = []
        for is_text, run in groupby(items, key=lambda item: bool(_character(item))):
            if is_text:
                text = json.dumps("".join(map(_character, run)), ensure_ascii=False)
                symbols.append(text.replace("\x7f", "\\u007f"))
            else:
                symbols += [self._terminal(item) for item in run]
        return symbols

    def _define(self, prefix: str, body: str) -> str:
        return self.definitions.setdefault(body, f"{prefix}{len(self.definitions)}")


def _token_edges(rules: dict[str, Part]) -> list[int]:
    """The ids at which one of the grammar's ranges of tokens begins or has ended."""
    parts, edges = list(rules.values()), set()
    for part in parts:
        parts += part.children
        if isinstance(part.node, Tokens):
            edges |= {edge for low, high in part.node.ranges for edge in (low, high + 1)}
    return sorted(edges)


def _character(node: Node) -> str:
    """The one character that a node matches, or "" if it is anything else."""
    match node:
        case Characters(((low, high),)) if low == high:
            return chr(low)
    return ""


def _bounds(node: Repeat) -> str:
    short = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return short.get((node.least, node.most)) or f"{{{node.least},{node.most or ''}}}"
