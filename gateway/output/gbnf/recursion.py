"""Leaves only the rules that need a parser. llguidance's lexer runs the rest far faster."""

from gateway.output.gbnf.nodes import (
    EMPTY,
    ROOT,
    Choice,
    Node,
    Reference,
    Repeat,
    Sequence,
    Tokens,
    choice,
    repeat,
    sequence,
)


def inline_regular_rules(rules: dict[str, Node]) -> dict[str, Node]:
    """Returns the root, and the rules under it that are recursive or name tokens, or use one that
    does. Any other rule is a regular expression, and stands in place of its references."""
    kept: dict[str, Node] = {}
    resolved: dict[str, Node] = {}  # what stands for each rule that has been entered

    def resolve(node: Node) -> tuple[Node, bool]:
        """Returns the node with regular rules inlined, and whether it is regular itself."""
        match node:
            case Reference(name) if name not in resolved:
                resolved[name] = node
                body, is_regular = resolve(_without_tail_recursion(name, rules[name]))
                (resolved if is_regular else kept)[name] = body
                return resolved[name], is_regular
            case Reference(name):
                return resolved[name], not isinstance(resolved[name], Reference)
            case Repeat(item):
                item, is_regular = resolve(item)
                return repeat(item, node.least, node.most), is_regular
            case Sequence(items) | Choice(items):
                results = [resolve(item) for item in items]
                join = sequence if isinstance(node, Sequence) else choice
                return join(each for each, _ in results), all(flag for _, flag in results)
        return node, not isinstance(node, Tokens)

    root, is_regular = resolve(Reference(ROOT))
    return {ROOT: root} if is_regular else kept


def _without_tail_recursion(name: str, body: Node) -> Node:
    """Rewrites `name ::= A name | B` as `A* B`, which is how loops were written before `*`."""
    loop, rest = _split(name, body)
    return sequence([repeat(loop, 0, None), rest]) if loop and rest else body


def _split(name: str, node: Node) -> tuple[Node | None, Node | None]:
    """Returns A and B such that `node` is `A name | B`, with None for one that is absent."""
    match node:
        case Reference() if node.name == name:
            return EMPTY, None
        case Sequence((*start, last)):
            loop, rest = _split(name, last)
            if loop:
                return sequence([*start, loop]), rest and sequence([*start, rest])
        case Repeat(item, 0, 1):
            loop, rest = _split(name, item)
            if loop:
                return loop, choice([rest or EMPTY, EMPTY])
        case Choice(items):
            halves = [_split(name, item) for item in items]
            if loops := [loop for loop, _ in halves if loop]:
                rests = [rest for _, rest in halves if rest]
                return choice(loops), choice(rests) if rests else None
    return None, node
