"""Serves all slots, one step at a time: plan a batch, run the target once, and commit its tokens.

The engine does no I/O and starts no thread. It takes jobs and cancels, and gives events.
"""

from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field

from msgspec.structs import replace

from common.protocol.messages import (
    CacheSummary,
    Declined,
    Ending,
    Event,
    Failed,
    Finished,
    Job,
    SlotReport,
    Tokens,
)
from worker.backend.output_check import check_output
from worker.backend.protocol import Logits
from worker.config import Caching, Drafting
from worker.costs.average import MovingAverage
from worker.engine.image_prefill import ImagePrefill, Vision
from worker.engine.job_check import refusal_of
from worker.engine.kv_admission import KvAdmission
from worker.engine.reports import count_step, slot_reports, tokens_event
from worker.engine.step_plan import Drafts, StepPlan, plan_step
from worker.engine.verify import Verdict, grammar_failure, verify
from worker.kv.cache import PrefixCache
from worker.kv.sequence import Feed
from worker.metrics import WorkerMetrics
from worker.sampling.grammar import Constraint
from worker.slots.images import ImagePrompt
from worker.slots.slot import Slot, State, WorkerVocabulary
from worker.speculation.drafters.base import Drafter
from worker.speculation.proposal import DraftToken
from worker.speculation.speculator import Speculator

# Most grammars compile within this time, and so miss no step. Slower ones compile beside the steps.
_COMPILE_WAIT_SECONDS = 0.003


@dataclass(frozen=True, kw_only=True)
class EngineParts:
    """What `assembly.build_engine` makes an engine from."""

    target: PrefixCache
    vocabulary: WorkerVocabulary
    slot_count: int
    drafting: Drafting | None = None  # None for no speculation
    draft: PrefixCache | None = None
    vision: Vision | None = None
    more_drafters: Sequence[Drafter] = ()
    caching: Caching = field(default_factory=Caching)
    metrics: WorkerMetrics = field(default_factory=WorkerMetrics)
    # Raises if the model's file holds damaged embeddings for any of these tokens.
    check_embeddings: Callable[[set[int]], None] = lambda tokens: None


class Engine:
    def __init__(self, parts: EngineParts, speculator: Speculator) -> None:
        self.metrics = parts.metrics
        self._cache, self._pool = parts.target, parts.target.pool
        self._clock = self._pool.clock
        self._admission = KvAdmission(
            self._cache, parts.caching, parts.slot_count, on_preempt=speculator.release
        )
        self._images = ImagePrefill(parts.vision, self._cache, parts.metrics)
        self._speculator = speculator
        self._vocabulary = parts.vocabulary
        self._check_embeddings = parts.check_embeddings
        self._slot_count = parts.slot_count
        self._is_caching = parts.caching.is_on
        self._slots: dict[str, Slot] = {}  # by request id, oldest first
        self._compiling: dict[Slot, futures.Future[Constraint]] = {}
        self._skips: dict[Slot, int] = {}  # steps in a row that had no room for a prompt
        self._isolated: list[Slot] = []  # see `_isolate`; only the first of them runs
        self._request_seconds = MovingAverage(0.1)  # how long a request holds its slot
        self._events: list[tuple[str, Event]] = []

    @property
    def is_idle(self) -> bool:
        return not self._slots

    @property
    def is_short_of_cells(self) -> bool:
        return any(slot.state is State.NEEDS_CELLS for slot in self._slots.values())

    def admit(self, job: Job) -> None:
        """Puts a job into a free slot, of which there must be one."""
        if refusal := refusal_of(job, self._pool.model, self._vocabulary):
            self._events.append((job.id, refusal))
            return
        # The job may have been queued for a worker with a larger pool.
        room, images = self._pool.model.cells - len(job.prompt), None
        if job.images:
            if not (images := self._lay_out(job)):
                return
            room = images.room
        scope = job.cache_scope if self._is_caching else None
        job = replace(job, max_tokens=min(job.max_tokens, room), cache_scope=scope)
        index = min(set(range(self._slot_count)) - {slot.index for slot in self._slots.values()})
        slot = self._slots[job.id] = Slot(index, job, self._vocabulary, self._clock(), images)
        self._images.admit(slot)
        if slot.finish_reason:  # after a failover, the reply so far may fill this pool
            self._complete(slot)
        elif job.grammar is not None and self._vocabulary.grammars:
            self._compiling[slot] = self._vocabulary.grammars.compile(
                job.grammar, job.written, job.tags
            )
            self._await_grammars([slot], _COMPILE_WAIT_SECONDS)
        self._rebalance()
        self._emit_progress([slot])

    def cancel(self, request_id: str) -> None:
        """Ends a request, and frees its slot and KV cells before the next step."""
        if slot := self._slots.get(request_id):
            runs_alone = slot in self._isolated[:1]
            self._end(slot, Finished("abort", slot.timings(self._clock())))
            if runs_alone:  # the next to run alone must not be blamed for this one's cells
                self._cache.clear()
            self._rebalance()

    def step(self) -> None:
        if self._compiling:
            seconds = 0.0 if self._running() else _COMPILE_WAIT_SECONDS
            self._await_grammars(list(self._compiling), seconds)
            self._rebalance()
        if self._images.requests:
            self._prefill_images()
        if not (running := self._running()):
            return
        started_at = self._clock()

        plan = self._plan(running)
        if not (plan.decoding or plan.prefills):
            return  # all are waiting for their images
        # A request that runs alone after a NaN gets no drafts, so only its tokens can be at fault.
        room = 0 if self._isolated else plan.draft_room
        drafts = self._speculator.propose(plan.decoding, room, plan.prefill_tokens, len(running))
        feeds = plan.feeds(drafts, self._speculator.padding)
        replying = plan.decoding
        if plan.prefills and plan.prefills[0].slot.is_replaying:
            replying = [slot for slot in running if slot.is_decoding or slot.is_replaying]
        logits = self._run(running, plan, feeds)
        model_seconds = self._clock() - started_at
        gained = self._commit(logits, drafts)

        seconds = self._clock() - started_at
        count_step(self.metrics, self._pool.costs, replying, feeds, gained, model_seconds, seconds)

    def take_events(self) -> list[tuple[str, Event]]:
        events, self._events = self._events, []
        return events

    def report(self) -> list[SlotReport]:
        slots = self._slots.values()
        return slot_reports(slots, self._slot_count, self._pool, self._speculator.cells)

    def cache_summary(self) -> CacheSummary:
        turnover = self._request_seconds.value / self._slot_count
        token_seconds = self._pool.prefill_costs.token_seconds
        return CacheSummary(self._cache.hashes(), token_seconds, turnover)

    def _running(self) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.sequence]

    def _lay_out(self, job: Job) -> ImagePrompt | None:
        """Reports the size of a prompt with images. Returns None if the job ends there."""
        images = self._images.lay_out(job)
        if isinstance(images, Failed):
            self._events.append((job.id, images))
            return None
        self._events.append((job.id, Tokens([], "", prompt_tokens=len(images.tokens))))
        if job.counts_only:
            self._events.append((job.id, Finished("length")))
            return None
        return images

    def _prefill_images(self) -> None:
        slot, failure = self._images.advance(self._running())
        if not slot:
            return
        if failure:
            self._end(slot, failure)
        else:
            self._admission.end_prefills([slot])
            self._emit_progress([slot])
        self._rebalance()

    def _plan(self, running: list[Slot]) -> StepPlan:
        prefills = self._admission.begin_prefills(running)
        self._speculator.begin_step(running)
        decoding = [slot for slot in running if slot.is_decoding]
        spare_cells = self._admission.spare_cells(running)
        return plan_step(decoding, prefills, self._skips, spare_cells, self._pool)

    def _run(
        self, running: list[Slot], plan: StepPlan, feeds: dict[Slot, Feed]
    ) -> dict[Slot, Logits]:
        """Runs the step's one pass of the target."""
        size = sum([len(feed.tokens) for feed in feeds.values()])
        self._cache.make_room(size)
        self._speculator.begin_pass(running, size)
        if self._pool.limits.checkpoints:
            for sequence in plan.beyond_rollback(feeds, self._pool.limits):
                self._pool.checkpoint(sequence)
        logits = self._pool.run(list(feeds.values()))
        if prefilling := [each.slot for each in plan.prefills]:
            self._admission.end_prefills(slot for slot in prefilling if slot in feeds)
            self._emit_progress([slot for slot in prefilling if slot in feeds])
        self._skips = {s: self._skips.get(s, 0) + 1 for s in prefilling if s not in feeds}
        return dict(zip(feeds, logits, strict=True))

    def _commit(self, logits: dict[Slot, Logits], drafts: Drafts) -> int:
        """Verifies each draft and extends its reply. Returns how many tokens the replies gained."""
        # Scanning logits flushes the CPU's cache, so all of that comes before the bookkeeping.
        verdicts = {slot: verify(slot, rows, drafts.get(slot, [])) for slot, rows in logits.items()}
        gained, declined = 0, None
        for slot, verdict in verdicts.items():
            if isinstance(verdict, Failed):
                declined = verdict if isinstance(verdict, Declined) else declined
                if verdict is not declined or self._isolated:
                    self._end(slot, verdict)
                continue
            if scores := verdict.prompt_logprobs:
                slot.count_scored(len(scores))
                self._events.append((slot.job.id, Tokens([], "", prompt_logprobs=scores)))
            if verdict.picks:  # a prompt gives none before its last chunk
                gained += self._extend_reply(slot, verdict, drafts.get(slot, []))
                if self._isolated:
                    self._end_isolation(slot)
        if declined:
            self._isolate()
        self._rebalance()
        return gained

    def _isolate(self) -> None:
        """Finds the cause of logits that are not finite. Attention spreads one request's NaN to
        others, so the pool is cleared. If the model then fails a check, this raises. Otherwise
        each running request runs alone, in turn, until it gains a token or fails."""
        running = self._running()
        self._isolated += running
        for slot in running:
            self._admission.preempt(slot)
        self._cache.clear()
        check_output(self._pool.model)
        self._check_embeddings({token for slot in running for token in slot.tokens})

    def _end_isolation(self, slot: Slot) -> None:
        if slot is self._isolated[0]:
            del self._isolated[0]
            if self._isolated:
                self._admission.preempt(slot)

    def _extend_reply(self, slot: Slot, verdict: Verdict, draft: list[DraftToken]) -> int:
        """Appends and emits the picked tokens, up to a stop. Returns how many."""
        known, texts, accepted = len(slot.tokens), [], 0
        for token, drafted in zip(verdict.picks, [*draft, None], strict=False):
            texts.append(slot.append(token))
            accepted += drafted is not None and drafted.token == token
            if slot.finish_reason:
                break
        gained = slot.tokens[known:]

        # Frees the cells of rejected draft tokens. The newest token goes into the next batch.
        assert slot.sequence is not None
        self._pool.roll_back(slot.sequence, len(slot.kv_tokens) - 1)
        self._speculator.observe(slot, gained)
        if drafters := [each.drafter for each in draft]:
            self.metrics.count_draft(drafters, accepted)
            slot.stats.proposed.update(drafters)
            slot.stats.accepted.update(drafters[:accepted])
        slot.check_time(self._clock())
        logprobs = verdict.logprobs[: len(texts)] or None
        event = tokens_event(slot, gained, texts, drafters[:accepted], logprobs)
        self._events.append((slot.job.id, event))
        if slot.finish_reason:
            self._complete(slot)
        return len(gained)

    def _emit_progress(self, slots: list[Slot]) -> None:
        for slot in slots:
            if progress := slot.progress(self._clock()):
                self._events.append((slot.job.id, Tokens([], "", progress=progress)))

    def _complete(self, slot: Slot) -> None:
        assert slot.finish_reason is not None
        timings = slot.timings(self._clock())
        self._end(slot, Finished(slot.finish_reason, timings, stop=slot.text.stop))

    def _end(self, slot: Slot, ending: Ending) -> None:
        """Frees a slot and its KV cells in all models. Every request leaves through here."""
        if compiling := self._compiling.pop(slot, None):
            compiling.cancel()
        self._admission.release(slot, has_failed=isinstance(ending, Failed))
        self._speculator.release(slot)
        self._images.release(slot)
        del self._slots[slot.job.id]
        if slot in self._isolated:
            self._isolated.remove(slot)
        # The worker that takes a declined request over will send the text that is held back.
        if not isinstance(ending, Declined) and (held := slot.text.flush()):
            self._events.append((slot.job.id, tokens_event(slot, [], [held])))
        self._events.append((slot.job.id, ending))

        seconds, usual = self._clock() - slot.stats.admitted_at, self._request_seconds
        usual.value = usual.value or seconds
        usual.add(seconds)
        self.metrics.cached.inc(slot.stats.cached)
        if isinstance(ending, Finished) and slot.stats.first_token_at is not None:
            self.metrics.count_reply(ending.timings)

    def _rebalance(self) -> None:
        """Preempts and starts requests, after anything that changes the use of the KV pool."""
        slots = self._isolated[:1] or list(self._slots.values())
        if preempted := self._admission.rebalance(slots):
            self.metrics.preemptions.inc(preempted)
        self.metrics.host_bytes.set(self._cache.host.size)

    def _await_grammars(self, slots: list[Slot], seconds: float) -> None:
        """Gives these slots their compiled grammars. It waits up to so long for the first."""
        compiling = {self._compiling[slot]: slot for slot in slots}
        for done in futures.wait(compiling, seconds, futures.FIRST_COMPLETED).done:
            del self._compiling[slot := compiling[done]]
            if error := done.exception():
                self._end(slot, grammar_failure(error))
            else:
                slot.set_grammar(done.result())
                if slot.finish_reason:
                    self._complete(slot)
