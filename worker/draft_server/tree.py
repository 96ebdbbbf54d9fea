"""One request's guesses, as a tree over the ways that its text may go on.

While the target verifies a line, the next step may begin after any rejected token's replacement, or
after the whole line. The guesses most worth making are those after the likeliest such texts. A
path is the tokens after the request's text.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from common.protocol.drafts import Run, digest_of, pack_chances

Path = tuple[int, ...]
Ranking = list[tuple[int, float]]  # the likeliest next tokens with their shares, best first

BRANCHES = 4
# A guess is worth the chance that a step will use it, and more if a worker stands still for it.
_LEAST_WORTH, _AWAITED_WORTH = 0.02, 4.0
# Each further guess is less likely to be verified, and there may be time for it later.
_DEPTH_DISCOUNT = 0.8
# An outcome of the pass after this one is of use only if that begins before its news is here.
_LATER_BRANCH_DISCOUNT = 0.15


class Want(NamedTuple):
    """A pass over a path's last `outputs` tokens would add guesses of this worth."""

    worth: float
    path: Path
    outputs: int = 1


class Tree:
    def __init__(self, text: list[int]) -> None:
        self.text = text
        self._wanted = 0
        self._digest = digest_of(text)
        self._line: Path = ()
        self._chances: Sequence[float] = ()
        self._rankings: dict[Path, Ranking] = {}
        self._unsent: set[Path] = set()

    @property
    def is_awaited(self) -> bool:
        return self._wanted > 0

    @property
    def has_news(self) -> bool:
        return bool(self._unsent)

    def extend(self, tokens: Sequence[int]) -> None:
        if count := len(gained := tuple(tokens)):
            self.text += gained
            self._digest = digest_of(gained, self._digest)
            rankings = self._rankings.items()
            self._rankings = {path[count:]: its for path, its in rankings if path[:count] == gained}
            self._unsent = {path[count:] for path in self._unsent if path[:count] == gained}

    def expect(self, line: Sequence[int], chances: Sequence[float], wanted: int) -> None:
        """If so many guesses after the line are awaited, nothing else is worth a delay."""
        self._line, self._chances, self._wanted = tuple(line), chances, wanted

    def add(self, path: Path, ranking: Ranking) -> None:
        if path not in self._rankings:
            self._rankings[path] = ranking
            self._unsent.add(path)

    def wants(self) -> list[Want]:
        line, rankings = self._line, self._rankings
        if self.is_awaited:
            return self._awaited()
        frontier: list[tuple[Path, float]] = []
        wants, reach = [], 1.0
        for depth in range(len(line) + 1):
            if (path := line[:depth]) not in rankings:
                wants.append(Want(reach, line, len(line) + 1 - depth))
                break
            if depth == len(line):
                frontier += [((*path, token), reach * share) for token, share in rankings[path]]
            else:
                frontier += self._replacements(depth, reach * (1 - self._chances[depth]))
                reach *= self._chances[depth]
        while frontier:
            path, worth = frontier.pop()
            if worth >= _LEAST_WORTH and path in rankings:
                frontier += self._beyond(path, worth)
            elif worth >= _LEAST_WORTH:
                wants.append(Want(worth, path))
        return wants

    def take_runs(self, handle: int) -> list[Run]:
        """The guesses that the worker does not have yet."""
        runs, unsent = [], self._unsent
        for start in sorted(unsent, key=len):
            path, best = start, []
            while path in unsent:
                unsent.remove(path)
                best.append(self._rankings[path][0])
                path = (*path, best[-1][0])
            if best:
                tokens, shares = zip(*best, strict=True)
                name = len(self.text) + len(start), digest_of(start, self._digest)
                runs.append(Run(handle, *name, list(tokens), pack_chances(shares)))
        return runs

    def _awaited(self) -> list[Want]:
        path = self._line
        for _ in range(self._wanted):
            if path not in self._rankings:
                known = sum(path[:depth] in self._rankings for depth in range(len(path)))
                return [Want(_AWAITED_WORTH, path, len(path) + 1 - known)]
            path = (*path, self._rankings[path][0][0])
        return []

    def _replacements(self, depth: int, rejection: float) -> Iterator[tuple[Path, float]]:
        path, drafted = self._line[:depth], self._line[depth]
        ranking = self._rankings[path]
        rest = 1 - dict(ranking).get(drafted, 0.0)
        for token, share in ranking:
            if token != drafted:
                yield (*path, token), rejection * share / max(rest, share)

    def _beyond(self, path: Path, worth: float) -> Iterator[tuple[Path, float]]:
        (best, best_share), *others = self._rankings[path]
        yield (*path, best), worth * best_share * _DEPTH_DISCOUNT
        for token, share in others:
            yield (*path, token), worth * share * _LATER_BRANCH_DISCOUNT
