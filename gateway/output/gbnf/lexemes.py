"""Decides which parts of a grammar are lexemes.

llguidance's lexer takes the longest match and never backs up, where GBNF has no lexer at all. With
the lexemes `[a-z]+` and `"s"` in a row, the first would swallow the second. One character a lexeme
is always right, but slow for text such as a JSON string. So lexemes start as long as possible, and
are cut until the lexer has no choice: wherever the next byte could start a new lexeme, it continues
none.

That is checked on an automaton of the grammar's characters, which reads each character's first byte
and lets a rule return to any of its callers. It allows more than the grammar does, so it may ask
for a needless cut, and never misses one.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from gateway.output.gbnf.nodes import (
    ROOT,
    Characters,
    Choice,
    Node,
    Ranges,
    Reference,
    Repeat,
    Tokens,
    children,
)

_MOST_STEPS = 500_000  # about a second
_SMALL = 2000  # positions; a parser can follow so many, one character at a time
_TOKEN_BYTE = 0xFF  # llguidance spells a token that is named by its id with this prefix
_UTF8_LENGTHS = ((0, 0x7F), (0x80, 0x7FF), (0x800, 0xFFFF), (0x10000, 0x10FFFF))


class Part:
    """One use of a node. Gap `i` of a sequence is before its item `i`, and gap 0 of a repeat is
    between two rounds. A part that is not split lies within one lexeme."""

    def __init__(self, node: Node, parent: "Part | None" = None, index: int = 0) -> None:
        self.node = node
        self.children: list[Part] = []
        self.cuts: set[int] = set()  # the gaps at which a lexeme ends
        self.is_split = False
        self._parent, self._index = parent, index

    def cut(self, gap: int) -> None:
        self.cuts.add(gap)
        self.split()

    def split(self) -> None:
        """Marks this part and those around it as split, with a cut before and after each."""
        part: Part | None = self
        while part and not part.is_split:
            part.is_split = True
            if part._parent:
                part._parent.cuts |= {part._index, part._index + 1}
            part = part._parent


@dataclass(frozen=True, eq=False)
class _Step:
    """A way from one character to the next: across some gaps of `part`, to any of `targets`."""

    part: Part
    gaps: range
    targets: tuple[Part, ...]

    @property
    def ends_lexeme(self) -> bool:
        return not self.part.cuts.isdisjoint(self.gaps)


class _TooLargeError(Exception):
    pass


def cut_into_lexemes(rules: dict[str, Node]) -> dict[str, Part]:
    """Returns each rule's tree of parts. `rules` has no regular ones, but for a regular root."""
    has_parser: dict[Node, bool] = {}
    plain = {name: _plain_part(body, has_parser) for name, body in rules.items()}
    if not plain[ROOT].is_split:
        return plain  # a single lexeme
    with suppress(_TooLargeError):
        return _Automaton(rules).cut()
    return plain


def _plain_part(node: Node, has_parser: dict[Node, bool]) -> Part:
    """A tree in which each regular item of a rule is one lexeme, whatever may follow it."""

    def needs_parser(node: Node) -> bool:
        if node not in has_parser:
            found = [needs_parser(child) for child in children(node)]
            has_parser[node] = isinstance(node, Reference | Tokens) or any(found)
        return has_parser[node]

    part = Part(node)
    if needs_parser(node):
        part.children = [_plain_part(child, has_parser) for child in children(node)]
        part.is_split, part.cuts = True, set(range(len(part.children)))
    return part


class _Automaton:
    """A position automaton, whose positions are the trees' leaves and each rule's end."""

    def __init__(self, rules: dict[str, Node]) -> None:
        self._steps_left = _MOST_STEPS
        self._steps: dict[Part, list[_Step]] = defaultdict(list)
        self._callers: dict[str, list[Part]] = defaultdict(list)
        self._starts: dict[str, list[Part]] = {}
        self._ends: dict[Part, str] = {}
        self._trees = {name: Part(body) for name, body in rules.items()}
        for name, tree in self._trees.items():
            is_nullable, first, last = self._grow(tree)
            end = Part(Reference(name))
            end.cut(0)
            self._ends[end], self._starts[name] = name, first + [end] * is_nullable
            self._connect(last, end, range(1), [end])

    def cut(self) -> dict[str, Part]:
        try:
            self._cut_rivals()
        except _TooLargeError:
            if len(self._steps) > _SMALL:
                raise
            for step in chain.from_iterable(self._steps.values()):  # it is small, but ambiguous
                step.part.cut(step.gaps[-1])
        return self._trees

    def _cut_rivals(self) -> None:
        """Cuts until, of the steps that could take the same byte, all end a lexeme or none does."""
        pending, size = list(set(self._rival_steps())), -1
        while size != len(pending):
            size, undecided = len(pending), []
            for rivals in pending:
                self._spend(len(rivals))
                if not any(step.ends_lexeme for step in rivals):
                    undecided.append(rivals)
                    continue
                for step in rivals:
                    if not step.ends_lexeme:
                        step.part.cut(step.gaps[-1])
            pending = undecided

    def _grow(self, part: Part) -> tuple[bool, list[Part], list[Part]]:
        """Builds a part's tree and its steps. Returns whether it can be empty, and the positions
        with which it can begin and end."""
        self._spend(5)
        node = part.node
        if isinstance(node, Characters | Tokens | Reference):
            if isinstance(node, Reference):
                self._callers[node.name].append(part)
            if not isinstance(node, Characters):
                part.split()
            return False, [part], [part]
        part.children = [Part(item, part, index) for index, item in enumerate(node.items)]
        grown = [self._grow(child) for child in part.children]
        if isinstance(node, Repeat):
            is_nullable, first, last = grown[0]
            if node.most != 1:
                self._connect(last, part, range(1), first)
            return is_nullable or node.least == 0, first, last
        if isinstance(node, Choice):
            nullables, firsts, lasts = zip(*grown, strict=True)
            return any(nullables), [p for ps in firsts for p in ps], [p for ps in lasts for p in ps]
        return self._chain(part, grown)

    def _chain(
        self, part: Part, grown: list[tuple[bool, list[Part], list[Part]]]
    ) -> tuple[bool, list[Part], list[Part]]:
        """Connects each item of a sequence to those that can come right after it."""
        is_empty_so_far, starts = True, []
        before: dict[int, list[Part]] = {}  # last positions, by the gap that follows them
        for index, (is_nullable, first, last) in enumerate(grown):
            for gap, positions in before.items():
                self._connect(positions, part, range(gap, index + 1), first)
            starts += first if is_empty_so_far else []
            is_empty_so_far &= is_nullable
            before = (before if is_nullable else {}) | {index + 1: last}
        return is_empty_so_far, starts, [p for positions in before.values() for p in positions]

    def _connect(self, sources: list[Part], part: Part, gaps: range, targets: list[Part]) -> None:
        self._spend(len(sources) + len(targets))
        step = _Step(part, gaps, tuple(targets))
        for source in sources:
            self._steps[source].append(step)

    def _rival_steps(self) -> Iterator[frozenset[_Step]]:
        """Yields each set of steps that could all take the same next byte after the same text."""
        entry = Part(Reference(ROOT))
        entry.cut(0)
        self._connect([entry], entry, range(1), self._starts[ROOT])
        states = [frozenset([entry])]
        seen = set(states)
        for state in states:
            moves: dict[int, list[tuple[_Step, Part]]] = defaultdict(list)
            for step in {step for position in state for step in self._steps[position]}:
                for position in self._leaves(step.targets):
                    moves[_first_bytes(position.node)].append((step, position))
            for block in _partition(list(moves)):
                taken = [move for mask, some in moves.items() if mask & block for move in some]
                self._spend(len(taken) + len(moves))
                if len(rivals := frozenset(step for step, _ in taken)) > 1:
                    yield rivals
                if (after := frozenset(position for _, position in taken)) not in seen:
                    seen.add(after)
                    states.append(after)

    def _leaves(self, targets: tuple[Part, ...]) -> Iterator[Part]:
        """Yields the characters and tokens at `targets`, through any calls and returns."""
        pending, seen = list(targets), set()
        while pending:
            self._spend(1)
            if (position := pending.pop()) in seen:
                continue
            seen.add(position)
            if position in self._ends:
                callers = self._callers[self._ends[position]]
                pending += [p for c in callers for step in self._steps[c] for p in step.targets]
            elif isinstance(position.node, Reference):
                pending += self._starts[position.node.name]
            else:
                yield position

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _TooLargeError


def _first_bytes(node: Node) -> int:
    """The bytes with which a leaf can begin, as a bit mask."""
    return _lead_bytes(node.ranges) if isinstance(node, Characters) else 1 << _TOKEN_BYTE


@lru_cache(maxsize=1024)
def _lead_bytes(ranges: Ranges) -> int:
    mask = 0
    for low, high in ranges:
        for start, end in _UTF8_LENGTHS:
            if low <= end and high >= start:
                first, last = (chr(code).encode()[0] for code in (max(low, start), min(high, end)))
                mask |= (2 << last) - (1 << first)
    return mask


def _partition(masks: list[int]) -> list[int]:
    """Divides the bytes of `masks` into blocks that lie wholly in or out of each mask."""
    blocks: list[int] = []
    for mask in masks:
        halves = [half for block in blocks for half in (block & mask, block & ~mask)]
        blocks = list(filter(None, [*halves, mask & ~sum(blocks)]))
    return blocks
