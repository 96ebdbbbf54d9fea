"""One request's draft tokens, as a tree over the ways that its context may go on.

While the target verifies a draft, the server cannot know where the next step will begin: after the
whole draft, or after the token that replaces a rejected one. So it drafts after the likeliest of
those contexts. A path is the tokens after the request's context, and names a node.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from common.protocol.drafts import Run, digest_of, pack_chances

Path = tuple[int, ...]
Ranking = list[tuple[int, float]]  # the likeliest next tokens and their probabilities, best first

BRANCHES = 4  # of each node
# A token is worth the chance that a step will use it, and more if a worker is waiting for it.
_MIN_WORTH, _AWAITED_WORTH = 0.02, 4.0
# Each further token is less likely to be verified, and there may be time for it later.
_DEPTH_DISCOUNT = 0.8
# A second rejection on a path belongs to the pass after this one. There is usually time to draft
# for that once the worker's next update has come.
_LATER_BRANCH_DISCOUNT = 0.15


class Expansion(NamedTuple):
    """A pass over a path's last `outputs` tokens would add draft tokens of this worth."""

    worth: float
    path: Path
    outputs: int = 1


class Tree:
    def __init__(self, context: list[int]) -> None:
        self.context = context
        self._wanted = 0
        self._digest = digest_of(context)
        self._draft: Path = ()
        self._chances: Sequence[float] = ()
        self._rankings: dict[Path, Ranking] = {}
        self._unsent: set[Path] = set()

    @property
    def is_awaited(self) -> bool:
        return self._wanted > 0

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def extend(self, tokens: Sequence[int]) -> None:
        """Adds to the context, and drops the branches that it has not taken."""
        if count := len(gained := tuple(tokens)):
            self.context += gained
            self._digest = digest_of(gained, self._digest)
            rankings = self._rankings.items()
            self._rankings = {path[count:]: its for path, its in rankings if path[:count] == gained}
            self._unsent = {path[count:] for path in self._unsent if path[:count] == gained}

    def expect(self, draft: Sequence[int], chances: Sequence[float], wanted: int) -> None:
        """Takes the worker's draft, with each token's chance of acceptance. If `wanted` is above 0,
        the worker is waiting for so many tokens after it, and only those are drafted."""
        self._draft, self._chances, self._wanted = tuple(draft), chances, wanted

    def add(self, path: Path, ranking: Ranking) -> None:
        if path not in self._rankings:
            self._rankings[path] = ranking
            self._unsent.add(path)

    def expansions(self) -> list[Expansion]:
        """Returns the nodes that are worth expanding next."""
        draft, rankings = self._draft, self._rankings
        if self.is_awaited:
            return self._awaited()
        frontier: list[tuple[Path, float]] = []
        expansions, survival = [], 1.0
        for depth in range(len(draft) + 1):
            if (path := draft[:depth]) not in rankings:
                expansions.append(Expansion(survival, draft, len(draft) + 1 - depth))
                break
            if depth == len(draft):
                frontier += [((*path, token), survival * prob) for token, prob in rankings[path]]
            else:
                frontier += self._replacements(depth, survival * (1 - self._chances[depth]))
                survival *= self._chances[depth]
        while frontier:
            path, worth = frontier.pop()
            if worth >= _MIN_WORTH and path in rankings:
                frontier += self._children(path, worth)
            elif worth >= _MIN_WORTH:
                expansions.append(Expansion(worth, path))
        return expansions

    def take_runs(self, handle: int) -> list[Run]:
        """Returns the best token of each node that has not been sent yet, joined into chains."""
        runs, unsent = [], self._unsent
        for start in sorted(unsent, key=len):
            path, best = start, []
            while path in unsent:
                unsent.remove(path)
                best.append(self._rankings[path][0])
                path = (*path, best[-1][0])
            if best:
                tokens, probs = zip(*best, strict=True)
                key = len(self.context) + len(start), digest_of(start, self._digest)
                runs.append(Run(handle, *key, list(tokens), pack_chances(probs)))
        return runs

    def _awaited(self) -> list[Expansion]:
        path = self._draft
        for _ in range(self._wanted):
            if path not in self._rankings:
                known = sum(path[:depth] in self._rankings for depth in range(len(path)))
                return [Expansion(_AWAITED_WORTH, path, len(path) + 1 - known)]
            path = (*path, self._rankings[path][0][0])
        return []

    def _replacements(self, depth: int, rejection: float) -> Iterator[tuple[Path, float]]:
        """Yields the likely paths after a rejection at this depth, which has that chance."""
        path, drafted = self._draft[:depth], self._draft[depth]
        ranking = self._rankings[path]
        rest = 1 - dict(ranking).get(drafted, 0.0)
        for token, prob in ranking:
            if token != drafted:
                yield (*path, token), rejection * prob / max(rest, prob)

    def _children(self, path: Path, worth: float) -> Iterator[tuple[Path, float]]:
        (best, best_prob), *others = self._rankings[path]
        yield (*path, best), worth * best_prob * _DEPTH_DISCOUNT
        for token, prob in others:
            yield (*path, token), worth * prob * _LATER_BRANCH_DISCOUNT
