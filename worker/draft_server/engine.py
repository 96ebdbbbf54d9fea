"""A draft server's step: one pass over the most valuable expansions of all its requests.

It does no I/O and starts no thread. It takes workers' messages, and gives its own.
"""

from collections import defaultdict
from collections.abc import Container

from common.protocol import drafts as wire
from worker.backend.protocol import Logits
from worker.draft_server import batch
from worker.draft_server.request import DraftRequest
from worker.draft_server.sequences import MAX_TREE_SEQUENCES, TreeSequences
from worker.draft_server.tree import BRANCHES
from worker.kv.cache import PrefixCache
from worker.kv.idle import IdleSweeper
from worker.kv.sequence import Feed
from worker.speculation.draft_runner import HEADROOM_CELLS, DraftRunner
from worker.speculation.pairing import within_vocabulary

# A request with no update for this long is closed, since its `Close` may have been lost. If it was
# only quiet, its worker opens it again.
IDLE_SECONDS = 20.0
_MAX_SKIPS = 4  # a prefill gives way to workers that are waiting, for so many passes in a row


class DraftEngine:
    def __init__(self, name: str, model: str, cache: PrefixCache, slots: int) -> None:
        self.name = name
        self._model = model
        self._slot_count = slots
        self.drafted = 0
        self.busy_seconds = 0.0
        self.pool = cache.pool
        self._runner, self._clock = DraftRunner(cache), cache.pool.clock
        self._sweeper = IdleSweeper(cache)
        self._sequences_each = min(self.pool.limits.sequences // slots, MAX_TREE_SEQUENCES)
        self._longest_draft = min(wire.LONGEST_DRAFT, self.pool.model.max_outputs - 1)
        self._requests: dict[tuple[str, int], DraftRequest] = {}  # by worker and handle
        self._clock_offsets: dict[str, float] = {}  # from this clock to each worker's stamps
        self._dropped = defaultdict[str, list[int]](list)
        self._skips = 0
        self._is_busy = False

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def step_seconds(self) -> float:
        lengths = [request.length for request in self._requests.values()] or [0]
        mean = sum(lengths) // len(lengths)
        return self.pool.costs.seconds(1, mean) + self._runner.overhead.value

    @property
    def token_seconds(self) -> float:
        costs, overhead = self.pool.costs, self._runner.overhead.value
        return (costs.seconds(1 + BRANCHES) - costs.seconds(1)) / BRANCHES + overhead

    def report(
        self, serves: list[str], unused: dict[str, str], redis_seconds: float
    ) -> wire.DrafterReport:
        cells = self.pool.model.cells
        return wire.DrafterReport(
            version=wire.DRAFTING_VERSION,
            name=self.name,
            model=self._model,
            serves=serves,
            unused=unused,
            slots=self._slot_count,
            requests=self.requests,
            cells=cells,
            used_cells=cells - self.pool.free_cells,
            step_seconds=self.step_seconds,
            token_seconds=self.token_seconds,
            redis_seconds=redis_seconds,
            drafted=self.drafted,
            busy_seconds=self.busy_seconds,
        )

    def receive(self, message: wire.WorkerMessage) -> None:
        now, worker, self._is_busy = self._clock(), message.worker, True
        self._clock_offsets[worker] = message.stamp - now
        for update in message.updates:
            request = self._requests.get((worker, update.handle))
            if isinstance(update, wire.Progress) and request and request.can_apply(update):
                request.apply(update, message.due_ms, self._longest_draft, now)
                continue
            if request:
                self._close(request)
            is_refused = isinstance(update, wire.Open) and not self._open(worker, update)
            if is_refused or isinstance(update, wire.Progress):
                self._dropped[worker].append(update.handle)

    def keep_only(self, workers: Container[str], seen_at: float) -> None:
        """Frees the requests of workers that were not alive at that time, and idle ones."""
        now = self._clock()
        for request in list(self._requests.values()):
            is_orphan = request.worker not in workers and request.opened_at < seen_at
            if is_orphan or now - request.heard_at > IDLE_SECONDS:
                self._close(request)
        known = {worker for worker, _ in self._requests} | self._dropped.keys()
        self._clock_offsets = {
            name: offset for name, offset in self._clock_offsets.items() if name in known
        }

    def step(self) -> bool:
        """Returns False if nothing was worth doing."""
        start = self._clock()
        self._make_room()
        # A move keeps only a sequence's last window, and a tree rolls back further than that.
        self._sweeper.sweep(may_compact=not self.pool.limits.window)
        requests = list(self._requests.values())
        behind = [each for each in requests if each.sequences.uncomputed > batch.MAX_LAG]
        ready = [each for each in requests if each not in behind]
        tasks = batch.draft_tasks(ready, self.pool, self._runner.max_tokens)
        feeds = [task.feed for task in tasks] + self._prefill(behind, tasks)
        self._is_busy = bool(feeds)

        def sample(outputs: list[Logits]) -> None:
            for task, logits in zip(tasks, outputs, strict=False):
                task.request.rank(task.expansion.path, logits)

        if feeds:
            self._runner.run(feeds, sample, start)
            self.busy_seconds += self._clock() - start
            self.drafted += sum(feed.outputs for feed in feeds)
        return self._is_busy

    def take_messages(self) -> list[tuple[str, wire.DrafterMessage]]:
        """Returns the messages to send now, by worker. Tokens go at once to a worker that waits.
        Otherwise they go together: just before they are due, and again when there is no work."""
        now, due = self._clock(), set(self._dropped)
        next_send = now + self.step_seconds + BRANCHES * self.token_seconds
        for request in self._requests.values():
            is_due = request.due_at < next_send and not request.has_sent
            if request.tree.has_unsent and (is_due or request.tree.is_awaited or not self._is_busy):
                due.add(request.worker)
        messages = []
        for worker in due:
            requests = [each for each in self._requests.values() if each.worker == worker]
            runs = [run for each in requests for run in each.tree.take_runs(each.handle)]
            for request in requests:
                request.has_sent = True
            dropped = self._dropped.pop(worker, [])
            messages.append(
                (
                    worker,
                    wire.DrafterMessage(
                        self.name, now + self._clock_offsets[worker], runs, dropped
                    ),
                )
            )
        return messages

    def _open(self, worker: str, update: wire.Open) -> bool:
        scope = f"{worker} {update.handle}" if update.scope is None else update.scope
        shared_ids = min(self.pool.model.vocabulary_size, update.vocabulary_size)
        context = within_vocabulary(update.tokens, shared_ids)
        cache, room = self._runner.cache, self._spare_cells() - HEADROOM_CELLS
        is_full = self.requests >= self._slot_count
        if is_full or not (
            first := self._runner.open(scope, context, cache.find(scope, context), room)
        ):
            return False
        sequences = TreeSequences(cache, scope, context, first, self._sequences_each)
        request = DraftRequest(worker, update, sequences, shared_ids, self._clock())
        self._requests[worker, update.handle] = request
        return True

    def _close(self, request: DraftRequest) -> None:
        del self._requests[request.worker, request.handle]
        request.sequences.close(keep=request.may_cache)

    def _spare_cells(self) -> int:
        return self.pool.free_cells - sum(
            each.sequences.uncomputed for each in self._requests.values()
        )

    def _make_room(self) -> None:
        """Drops the longest requests if the pool is full. Their workers may try another server."""
        while self._requests and self._spare_cells() <= 0:
            longest = max(self._requests.values(), key=lambda request: request.length)
            self._close(longest)
            self._dropped[longest.worker].append(longest.handle)

    def _prefill(self, behind: list[DraftRequest], tasks: list[batch.Task]) -> list[Feed]:
        if not behind:
            return []
        is_awaited = any(task.request.tree.is_awaited for task in tasks)
        if is_awaited and self._skips < _MAX_SKIPS:
            self._skips += 1
            return []
        self._skips = 0
        nearest = min(behind, key=lambda request: request.sequences.uncomputed)
        room = self._runner.max_tokens - sum(len(task.feed.tokens) for task in tasks)
        feed = batch.prefill_chunk(nearest, self.pool, room, is_alone=len(behind) == self.requests)
        return [feed] if feed.tokens else []
