"""A remote drafter's step: one pass over the guesses most worth making, for all its requests.

It does no I/O and starts no thread. It takes letters, and gives answers.
"""

from collections import defaultdict
from collections.abc import Container

from common.protocol.drafts import (
    DRAFTING_VERSION,
    LONGEST_DRAFT,
    DrafterMessage,
    DrafterReport,
    Open,
    Progress,
    WorkerMessage,
)
from worker.draft_server import batch
from worker.draft_server.lanes import MOST_LANES, Lanes
from worker.draft_server.request import DraftRequest
from worker.draft_server.tree import BRANCHES
from worker.kv.cache import PrefixCache
from worker.kv.pool import Feed
from worker.speculation.pairing import within_vocabulary

# A request's `Close` may be lost. One that was only quiet is opened again by its worker.
IDLE_SECONDS = 20.0
_HEADROOM_CELLS = 64  # for a new request to grow, and for its tree
_MOST_PASSES_UNREAD = 4  # reading gives way to workers that wait, but not for ever
_TRACKING = 0.1


class DraftEngine:
    def __init__(self, name: str, model: str, cache: PrefixCache, slots: int) -> None:
        self.name = name
        self._model = model
        self._slots = slots
        self.drafted = 0
        self.busy_seconds = 0.0
        self.pool = cache.pool
        self._cache, self._clock = cache, cache.pool.clock
        self._lanes = min(self.pool.limits.sequences // slots, MOST_LANES)
        self._longest_line = min(LONGEST_DRAFT, self.pool.model.max_outputs - 1)
        self._requests: dict[tuple[str, int], DraftRequest] = {}  # by worker and handle
        self._offsets: dict[str, float] = {}  # from this clock to each worker's stamps
        self._dropped = defaultdict[str, list[int]](list)
        self._passes_unread = 0
        self._is_busy = False
        self._host_seconds = 0.0  # that a step takes beside its pass, for each guess

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def step_seconds(self) -> float:
        lengths = [request.length for request in self._requests.values()] or [0]
        return self.pool.costs.seconds(1, sum(lengths) // len(lengths)) + self._host_seconds

    @property
    def token_seconds(self) -> float:
        costs = self.pool.costs
        return (costs.seconds(1 + BRANCHES) - costs.seconds(1)) / BRANCHES + self._host_seconds

    def report(
        self, serves: list[str], unused: dict[str, str], redis_seconds: float
    ) -> DrafterReport:
        cells = self.pool.model.cells
        return DrafterReport(
            version=DRAFTING_VERSION,
            name=self.name,
            model=self._model,
            serves=serves,
            unused=unused,
            slots=self._slots,
            requests=self.requests,
            cells=cells,
            used_cells=cells - self.pool.free_cells,
            step_seconds=self.step_seconds,
            token_seconds=self.token_seconds,
            redis_seconds=redis_seconds,
            drafted=self.drafted,
            busy_seconds=self.busy_seconds,
        )

    def read(self, letter: WorkerMessage) -> None:
        now, worker, self._is_busy = self._clock(), letter.worker, True
        self._offsets[worker] = letter.stamp - now
        for note in letter.updates:
            request = self._requests.get((worker, note.handle))
            if isinstance(note, Progress) and request and request.can_take(note):
                request.take(note, letter.due_ms, self._longest_line, now)
                continue
            if request:
                self._close(request)
            is_refused = isinstance(note, Open) and not self._open(worker, note)
            if is_refused or isinstance(note, Progress):
                self._dropped[worker].append(note.handle)

    def keep_only(self, workers: Container[str], seen_at: float) -> None:
        """Frees the requests of workers that were not alive at that time, and forgotten ones."""
        now = self._clock()
        for request in list(self._requests.values()):
            is_orphan = request.worker not in workers and request.opened_at < seen_at
            if is_orphan or now - request.heard_at > IDLE_SECONDS:
                self._close(request)
        known = {worker for worker, _ in self._requests} | self._dropped.keys()
        self._offsets = {name: offset for name, offset in self._offsets.items() if name in known}

    def step(self) -> bool:
        """Returns False if nothing was worth doing."""
        start = self._clock()
        self._make_room()
        behind = [each for each in self._requests.values() if each.lanes.unread > batch.USUAL_LAG]
        tasks = batch.guessing([r for r in self._requests.values() if r not in behind], self.pool)
        feeds = [task.feed for task in tasks] + self._reading(behind, tasks)
        self._is_busy = bool(feeds)
        if not feeds:
            return False

        self._cache.make_room(sum(len(feed.tokens) for feed in feeds))
        pass_start = self._clock()
        outputs = self.pool.run(feeds)
        pass_seconds = self._clock() - pass_start
        for task, logits in zip(tasks, outputs, strict=False):
            task.request.rank(task.want.path, logits)

        seconds = self._clock() - start
        self.busy_seconds += seconds
        if guesses := sum(feed.outputs for feed in feeds):
            self.drafted += guesses
            each = (seconds - pass_seconds) / guesses
            self._host_seconds += _TRACKING * min(each - self._host_seconds, pass_seconds)
        return True

    def take_answers(self) -> list[tuple[str, DrafterMessage]]:
        """By worker. Unless that is waiting, guesses leave together: as late as they may, and then
        once more when there is nothing left to do."""
        now, due = self._clock(), set(self._dropped)
        next_chance = now + self.step_seconds + BRANCHES * self.token_seconds
        for request in self._requests.values():
            is_due = request.due_at < next_chance and not request.has_answered
            if request.tree.has_news and (is_due or request.tree.is_awaited or not self._is_busy):
                due.add(request.worker)
        answers = []
        for worker in due:
            requests = [each for each in self._requests.values() if each.worker == worker]
            runs = [run for each in requests for run in each.tree.take_runs(each.handle)]
            for request in requests:
                request.has_answered = True
            dropped = self._dropped.pop(worker, [])
            answers.append(
                (worker, DrafterMessage(self.name, now + self._offsets[worker], runs, dropped))
            )
        return answers

    def _open(self, worker: str, note: Open) -> bool:
        scope = f"{worker} {note.handle}" if note.scope is None else note.scope
        shared_ids = min(self.pool.model.vocabulary_size, note.vocabulary_size)
        text = within_vocabulary(note.tokens, shared_ids)
        match, room = self._cache.find(scope, text), self._spare_cells() - _HEADROOM_CELLS
        if self.requests >= self._slots or len(text) - match.pinned > room:
            return False
        first = self._cache.open(scope, text, match, room)
        lanes = Lanes(self._cache, scope, text, first, self._lanes)
        request = DraftRequest(worker, note, lanes, shared_ids, self._clock())
        self._requests[worker, note.handle] = request
        return True

    def _close(self, request: DraftRequest) -> None:
        del self._requests[request.worker, request.handle]
        request.lanes.close(keep=request.is_cached)

    def _spare_cells(self) -> int:
        return self.pool.free_cells - sum(each.lanes.unread for each in self._requests.values())

    def _make_room(self) -> None:
        """The longest texts go. Their workers are told, and may offer them to another drafter."""
        while self._requests and self._spare_cells() <= 0:
            longest = max(self._requests.values(), key=lambda request: request.length)
            self._close(longest)
            self._dropped[longest.worker].append(longest.handle)

    def _reading(self, behind: list[DraftRequest], tasks: list[batch.Task]) -> list[Feed]:
        if not behind:
            return []
        is_awaited = any(task.request.tree.is_awaited for task in tasks)
        if is_awaited and self._passes_unread < _MOST_PASSES_UNREAD:
            self._passes_unread += 1
            return []
        self._passes_unread = 0
        nearest = min(behind, key=lambda request: request.lanes.unread)
        feed = batch.reading(nearest, tasks, self.pool, is_alone=len(behind) == self.requests)
        return [feed] if feed.tokens else []
