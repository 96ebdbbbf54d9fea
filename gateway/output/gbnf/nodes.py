"""A grammar's syntax tree. Nodes may be shared, and compare by identity."""

from collections.abc import Iterable
from dataclasses import dataclass

ROOT = "root"

Ranges = tuple[tuple[int, int], ...]  # inclusive, sorted and disjoint


@dataclass(frozen=True, eq=False)
class Characters:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Tokens:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Reference:
    name: str


@dataclass(frozen=True, eq=False)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None

    @property
    def items(self) -> tuple["Node"]:
        return (self.item,)


Node = Characters | Tokens | Reference | Sequence | Choice | Repeat

EMPTY = Sequence(())


def children(node: Node) -> tuple[Node, ...]:
    return node.items if isinstance(node, Sequence | Choice | Repeat) else ()


def sequence(items: Iterable[Node]) -> Node:
    kept = tuple(item for item in items if item is not EMPTY)
    return Sequence(kept) if kept[1:] else kept[0] if kept else EMPTY


def choice(items: Iterable[Node]) -> Node:
    """A choice of one or more items. An empty item makes the others optional."""
    unique = dict.fromkeys(items)
    kept = tuple(item for item in unique if item is not EMPTY)
    node = Choice(kept) if kept[1:] else kept[0] if kept else EMPTY
    return repeat(node, 0, 1) if EMPTY in unique else node


def repeat(item: Node, least: int, most: int | None) -> Node:
    if item is EMPTY or most == 0:
        return EMPTY
    return item if least == most == 1 else Repeat(item, least, most)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(each for each in ranges if each[0] <= each[1]):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def without(ranges: Ranges, removed: Iterable[tuple[int, int]]) -> Ranges:
    result, holes = [], merged(removed)
    for low, high in ranges:
        for start, end in holes:
            if start <= high and end >= low:
                result.append((low, start - 1))
                low = end + 1
        result.append((low, high))
    return merged(result)
