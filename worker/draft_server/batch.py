"""Decides what goes into a remote drafter's next pass: which guesses, and how much reading."""

from collections.abc import Sequence
from typing import NamedTuple

from worker.draft_server.request import DraftRequest
from worker.draft_server.tree import Want
from worker.kv.pool import Feed, KvPool, KvSequence
from worker.speculation.pairing import within_vocabulary

# With more unread tokens than this, a request is read like a prompt.
USUAL_LAG = 24
# A pass that reads takes this long, or so many plain passes if other requests are drafting.
_READING_SECONDS, _READING_PASSES = 0.2, 3
_LEAST_CHUNK = 16
# Once a target's pass may end at any moment, lesser guesses would be in the way of its news.
_OVERTIME_WORTH = 0.15


class Task(NamedTuple):
    request: DraftRequest
    want: Want
    feed: Feed


def guessing(requests: Sequence[DraftRequest], pool: KvPool) -> list[Task]:
    tasks: list[Task] = []
    busy: set[KvSequence] = set()
    room = _room(pool)
    for request, want in _best_wants(requests, pool):
        path = within_vocabulary(want.path, request.shared_ids)
        feed = request.lanes.feed(path, want.outputs, want.worth, busy)
        if feed and len(feed.tokens) > room:  # the rest comes with another pass
            feed = Feed(feed.sequence, feed.tokens[: -feed.outputs][:room], 0)
        if feed and feed.tokens:
            tasks.append(Task(request, want, feed))
            busy.add(feed.sequence)
            room -= len(feed.tokens)
    return tasks


def reading(request: DraftRequest, tasks: Sequence[Task], pool: KvPool, *, is_alone: bool) -> Feed:
    """A chunk of a text, which may be empty. Its last token is left to give the first guess."""
    costs, unread = pool.prefill_costs, request.lanes.unread
    seconds = _READING_SECONDS if is_alone else _READING_PASSES * costs.seconds(1)
    rows = max(costs.tokens_within(seconds, request.length - unread), _LEAST_CHUNK)
    room = _room(pool) - sum(len(task.feed.tokens) for task in tasks)
    return request.lanes.reading(min(rows, room, unread - 1))


def _room(pool: KvPool) -> int:
    return min(pool.model.max_batch_size, pool.free_cells)


def _best_wants(requests: Sequence[DraftRequest], pool: KvPool) -> list[tuple[DraftRequest, Want]]:
    """Those that give a pass the most worth for its time."""
    now, ranked = pool.clock(), []
    for request in requests:
        least = _OVERTIME_WORTH if now > request.due_at else 0.0
        ranked += [(request, want) for want in request.tree.wants() if want.worth >= least]
    ranked.sort(key=lambda each: -each[1].worth)

    count = rows = 0
    best = total = 0.0
    for index, (_, want) in enumerate(ranked):
        rows, total = rows + want.outputs, total + want.worth * want.outputs
        if rows > pool.model.max_outputs:
            break
        if (rate := total / pool.costs.optimistic_by_size[rows]) >= best:
            best, count = rate, index + 1
    return ranked[:count]
