"""Decides what goes into a draft server's next pass: which expansions, and how much prefill."""

from collections.abc import Sequence
from typing import NamedTuple

from worker.draft_server.request import DraftRequest
from worker.draft_server.tree import Expansion
from worker.kv.pool import KvPool
from worker.kv.sequence import Feed, KvSequence
from worker.speculation.pairing import within_vocabulary

# A request with more uncomputed tokens than this is prefilled before it gets draft tokens.
MAX_LAG = 24
# A pass that prefills takes this long, or so many plain passes if other requests are drafting.
_PREFILL_SECONDS, _PREFILL_PASSES = 0.2, 3
_MIN_CHUNK = 16
# Once a request is past its due time, the worker's next update may come at any moment. A pass for
# an expansion of less worth than this would only delay the response to that.
_OVERDUE_WORTH = 0.15


class Task(NamedTuple):
    request: DraftRequest
    expansion: Expansion
    feed: Feed


def draft_tasks(requests: Sequence[DraftRequest], pool: KvPool, room: int) -> list[Task]:
    """Returns the best expansions that fit into `room` tokens, each in a sequence of its own."""
    tasks: list[Task] = []
    busy: set[KvSequence] = set()
    for request, expansion in _best_expansions(requests, pool):
        path = within_vocabulary(expansion.path, request.shared_ids)
        feed = request.sequences.feed(path, expansion.outputs, expansion.worth, busy)
        if feed and len(feed.tokens) > room:  # the rest comes with another pass
            feed = Feed(feed.sequence, feed.tokens[: -feed.outputs][:room], 0)
        if feed and feed.tokens:
            tasks.append(Task(request, expansion, feed))
            busy.add(feed.sequence)
            room -= len(feed.tokens)
    return tasks


def prefill_chunk(request: DraftRequest, pool: KvPool, room: int, *, is_alone: bool) -> Feed:
    """Returns a chunk, which may be empty. The context's last token is left for the first draft."""
    costs, uncomputed = pool.prefill_costs, request.sequences.uncomputed
    seconds = _PREFILL_SECONDS if is_alone else _PREFILL_PASSES * costs.seconds(1)
    size = max(costs.tokens_within(seconds, request.length - uncomputed), _MIN_CHUNK)
    return request.sequences.prefill(min(size, room, uncomputed - 1))


def _best_expansions(
    requests: Sequence[DraftRequest], pool: KvPool
) -> list[tuple[DraftRequest, Expansion]]:
    """Returns those that give a pass the most worth for its time."""
    now, ranked = pool.clock(), []
    for request in requests:
        least = _OVERDUE_WORTH if now > request.due_at else 0.0
        ranked += [(request, each) for each in request.tree.expansions() if each.worth >= least]
    ranked.sort(key=lambda each: -each[1].worth)

    count = size = 0
    best = total = 0.0
    for index, (_, expansion) in enumerate(ranked):
        size, total = size + expansion.outputs, total + expansion.worth * expansion.outputs
        if size > pool.model.max_outputs:
            break
        if (rate := total / pool.costs.optimistic_by_size[size]) >= best:
            best, count = rate, index + 1
    return ranked[:count]
