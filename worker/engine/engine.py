"""The step: draft for all slots, verify in one target pass, and commit what the target agrees with.

The engine does no I/O and starts no thread. It takes jobs and cancels, and gives events.
"""

from collections.abc import Sequence
from concurrent import futures

from msgspec.structs import replace

from common.protocol.messages import (
    CacheSummary,
    Ending,
    Event,
    Failed,
    Finished,
    Job,
    Logprob,
    SlotReport,
    Timings,
    TokenOrigin,
    Tokens,
)
from worker.config import Caching
from worker.costs.curve import Clock
from worker.engine import prefill
from worker.engine.kv_admission import KvAdmission
from worker.engine.verify import Verdict, grammar_failure, verify
from worker.kv.cache import PrefixCache
from worker.kv.pool import Feed
from worker.metrics import WorkerMetrics
from worker.slots.slot import Slot, WorkerVocabulary
from worker.speculation.drafters.remote import DraftChannel, RemoteDrafters
from worker.speculation.proposal import DraftToken
from worker.speculation.speculator import Speculator

_NO_CACHING = Caching()
# Beside a prompt, drafts get at most this share of a pass's rows.
_DRAFT_SHARE = 0.125
_DURATION_TRACKING = 0.1
# Most grammars compile within this, and so miss no step. Others go on beside the steps.
_COMPILING_SECONDS = 0.003


class Engine:
    def __init__(
        self,
        *,
        target: PrefixCache,
        speculator: Speculator | None,
        vocabulary: WorkerVocabulary,
        slot_count: int,
        clock: Clock,
        caching: Caching = _NO_CACHING,
    ) -> None:
        self.metrics = WorkerMetrics()
        self._cache, self._target = target, target.pool
        self._is_caching = caching.is_on
        self._allotment = KvAdmission(target, caching.least_reused_chunk, slot_count)
        self._usual_seconds = 0.0  # that a request holds its slot
        self._speculator = speculator
        self._vocabulary = vocabulary
        self._slot_count = slot_count
        self._clock = clock
        self._slots: dict[str, Slot] = {}  # by request id, oldest first
        self._events: list[tuple[str, Event]] = []

    @property
    def is_idle(self) -> bool:
        return not self._slots

    @property
    def is_short_of_cells(self) -> bool:
        return any(slot.state == "paused" for slot in self._slots.values())

    @property
    def can_reuse_chunks(self) -> bool:
        return self._allotment.least_reused_chunk > 0

    @property
    def speculates(self) -> bool:
        return self._speculator is not None

    def use_remote_drafters(self, post: DraftChannel, card_id: str) -> None:
        assert self._speculator is not None
        size = self._target.model.vocabulary_size
        self._speculator.remote = RemoteDrafters(post, card_id, size, self._clock, self.metrics)

    def admit(self, job: Job) -> None:
        """Puts a job into a free slot, of which there must be one."""
        if refusal := self._refusal_of(job):
            self._events.append((job.id, refusal))
            return
        # The job may have been queued for a worker with a larger pool.
        room = self._target.model.cells - len(job.prompt)
        scope = job.cache_scope if self._is_caching else None
        job = replace(job, max_tokens=min(job.max_tokens, room), cache_scope=scope)
        index = min(set(range(self._slot_count)) - {slot.index for slot in self._slots.values()})
        slot = self._slots[job.id] = Slot(index, job, self._vocabulary, self._clock())
        if slot.finish_reason:  # a reply that was taken over may fill this pool already
            self._finish(slot)
        elif job.grammar is not None and self._vocabulary.grammars:
            slot.compiling = self._vocabulary.grammars.compile(job.grammar, job.written)
            self._take_grammars([slot], _COMPILING_SECONDS)
        self._share_cells()

    def cancel(self, request_id: str) -> None:
        if slot := self._slots.get(request_id):
            self._end(slot, Finished("abort", self._timings(slot)))
            self._share_cells()

    def step(self) -> None:
        if compiling := [slot for slot in self._slots.values() if slot.compiling]:
            is_busy = any(slot.sequence for slot in self._slots.values())
            self._take_grammars(compiling, 0.0 if is_busy else _COMPILING_SECONDS)
            self._share_cells()
        if running := [slot for slot in self._slots.values() if slot.sequence]:
            self._step(running)

    def _step(self, running: list[Slot]) -> None:
        start = self._clock()
        self._allotment.prepare(running)
        if self._speculator:
            self._speculator.begin_step()
        decoding = [slot for slot in running if slot.is_decoding]
        reading = prefill.in_reading_order(self._slots.values())

        rows = prefill.step_rows(reading, decoding, self._target) if reading else 0
        drafts = self._draft(decoding, reading, rows)
        decode_tokens = len(decoding) + sum(map(len, drafts.values()))
        chunks = prefill.prompt_chunks(reading, rows - decode_tokens)
        feeds = {slot: _feed(slot, 1, drafts.get(slot, [])) for slot in decoding}
        feeds |= {slot: _feed(slot, count, []) for slot, count in chunks.items()}

        prefill_tokens = sum(chunks.values())
        self._cache.make_room(decode_tokens + prefill_tokens)
        if self._speculator:
            context = sum(slot.cells for slot in feeds) // len(feeds)
            seconds = self._target.costs.seconds(decode_tokens + prefill_tokens, context)
            self._speculator.begin_pass(running, seconds)
        logits = self._target.run(list(feeds.values()))
        self._allotment.note_reading(chunks)
        model_seconds = self._clock() - start

        # Reading logits empties the CPU's cache, so all of that comes before the bookkeeping.
        verdicts = {
            slot: verify(slot, rows, drafts.get(slot, []))
            for slot, rows in zip(feeds, logits, strict=True)
        }
        gained = 0
        for slot, verdict in verdicts.items():
            if isinstance(verdict, Failed):
                self._end(slot, verdict)
            elif verdict.picks:
                gained += self._commit(slot, verdict, drafts.get(slot, []))
        self._share_cells()

        for slot in reading:
            slot.steps_passed_over = 0 if slot in chunks else slot.steps_passed_over + 1
        if not prefill_tokens:
            plain_step = self._target.costs.plain_step_seconds([len(s.tokens) for s in decoding])
            self.metrics.count_decoding(model_seconds, plain_step * gained / len(decoding))
        self.metrics.generated.inc(gained)
        self.metrics.count_step(
            self._clock() - start, decode_tokens + prefill_tokens, prefill_tokens
        )

    def take_events(self) -> list[tuple[str, Event]]:
        events, self._events = self._events, []
        return events

    def report(self) -> list[SlotReport]:
        pool = self._target
        idle = SlotReport(
            n_ctx=pool.model.cells,
            pool_used_cells=pool.model.cells - pool.free_cells,
            pool_cached_cells=pool.free_cells - pool.empty_cells,
        )
        reports = [idle] * self._slot_count
        for slot in self._slots.values():
            draft_cells = self._speculator.cells(slot) if self._speculator else 0
            reports[slot.index] = replace(
                idle, state=slot.state, kv_cells=slot.cells, draft_kv_cells=draft_cells
            )
        return reports

    def cache_summary(self) -> CacheSummary:
        turnover = self._usual_seconds / self._slot_count
        return CacheSummary(
            self._cache.hashes(), self._target.prefill_costs.token_seconds, turnover
        )

    def _take_grammars(self, slots: list[Slot], seconds: float) -> None:
        compiling = {slot.compiling: slot for slot in slots if slot.compiling}
        for done in futures.wait(compiling, seconds, futures.FIRST_COMPLETED).done:
            slot = compiling[done]
            slot.compiling = None
            if error := done.exception():
                self._end(slot, grammar_failure(error))
            else:
                slot.constrain(done.result())
                if slot.finish_reason:
                    self._finish(slot)

    def _draft(
        self, decoding: list[Slot], reading: list[Slot], rows: int
    ) -> dict[Slot, list[DraftToken]]:
        """`rows` are those of the pass, if it reads prompts."""
        if self._speculator is None or not decoding:
            return {}
        running, streams, model = decoding + reading, len(decoding), self._target.model
        if self._target.limits.undo is not None and len(running) > 1:
            # llama.cpp splits such a pass, and a later part may spoil an earlier one's snapshots.
            return {}
        prefill_tokens = sum(prefill.prompt_chunks(reading, rows - streams).values())
        # Drafts get only what is spare: no request is ever paused for their sake.
        room = min(
            self._allotment.spare_cells(running),
            model.max_outputs - len(running),
            model.max_batch_size - streams - prefill_tokens,
        )
        if reading:
            room = min(
                room, max(rows - streams - prefill_tokens, int(_DRAFT_SHARE * prefill_tokens))
            )
        return self._speculator.propose(decoding, room, prefill_tokens, len(running))

    def _commit(self, slot: Slot, verdict: Verdict, draft: list[DraftToken]) -> int:
        """Returns how many tokens the reply gained."""
        known, texts, accepted = len(slot.tokens), [], 0
        for token, guess in zip(verdict.picks, [*draft, None], strict=False):
            texts.append(slot.append(token))
            accepted += guess is not None and guess.token == token
            if slot.finish_reason:
                break

        assert slot.sequence is not None
        self._target.roll_back(slot.sequence, len(slot.tokens) - 1)
        if self._speculator:
            self._speculator.settle(slot, known)
        if drafters := [guess.drafter for guess in draft]:
            self.metrics.count_draft(drafters, accepted)
            slot.proposed.update(drafters)
            slot.accepted.update(drafters[:accepted])
        slot.note_time(self._clock())
        logprobs = verdict.logprobs[: len(texts)] or None
        self._emit(slot, slot.tokens[known:], texts, drafters[:accepted], logprobs)
        if slot.finish_reason:
            self._finish(slot)
        return len(texts)

    def _emit(
        self,
        slot: Slot,
        ids: list[int],
        texts: list[str],
        drafters: Sequence[str] = (),
        logprobs: list[Logprob] | None = None,
    ) -> None:
        """`drafters` proposed the first tokens. One more may follow, which is the target's own."""
        origins = []
        if slot.job.token_origins:
            origins = list(map(TokenOrigin.of, [*drafters, "target"], texts))
        self._events.append((slot.job.id, Tokens(ids, "".join(texts), origins, logprobs=logprobs)))

    def _finish(self, slot: Slot) -> None:
        assert slot.finish_reason is not None
        self._end(slot, Finished(slot.finish_reason, self._timings(slot), stop=slot.text.stop))

    def _end(self, slot: Slot, ending: Ending) -> None:
        """The one exit from a slot."""
        if slot.compiling:
            slot.compiling.cancel()
        self._allotment.release(slot, is_sound=isinstance(ending, Finished))
        self._stop_drafting(slot)
        self.metrics.cached.inc(slot.cached)
        seconds = self._clock() - slot.admitted_at
        usual = self._usual_seconds or seconds
        self._usual_seconds = usual + _DURATION_TRACKING * (seconds - usual)
        del self._slots[slot.job.id]
        if held := slot.text.flush():
            self._emit(slot, [], [held])
        if isinstance(ending, Finished) and slot.first_token_at is not None:
            self.metrics.count_reply(ending.timings)
        self._events.append((slot.job.id, ending))

    def _share_cells(self) -> None:
        for slot in self._allotment.rebalance(list(self._slots.values())):
            self._stop_drafting(slot)
            self.metrics.pauses.inc()
        self.metrics.host_bytes.set(self._cache.host.size)

    def _stop_drafting(self, slot: Slot) -> None:
        if self._speculator:
            self._speculator.release(slot)

    def _timings(self, slot: Slot) -> Timings:
        now = self._clock()
        first_token_at = now if slot.first_token_at is None else slot.first_token_at
        return Timings(
            prompt_seconds=first_token_at - slot.admitted_at,
            decode_seconds=now - first_token_at,
            proposed=slot.proposed.total(),
            accepted=slot.accepted.total(),
            prediction_proposed=slot.proposed["prediction"],
            prediction_accepted=slot.accepted["prediction"],
            inherited=len(slot.job.written),
            cached=slot.cached,
        )

    def _refusal_of(self, job: Job) -> Failed | None:
        """A gateway checks all this. But one bad job must not take its batch mates with it."""
        model = self._target.model
        if len(job.prompt) >= model.cells:
            counts = f"{len(job.prompt)} tokens, but the worker's context holds {model.cells}"
            return Failed("context_length_exceeded", f"The prompt has {counts}, reply included.")
        if not job.prompt or job.max_tokens < 1 or "" in job.stop:
            return Failed("worker_error", "The job has an empty prompt, reply or stop string.")
        if job.grammar is not None and not (self._vocabulary.grammars and job.shows_tags):
            return Failed("worker_error", "The job has a grammar that this worker cannot follow.")
        ids = [*job.prompt, *job.written, *job.prediction]
        ids += [*job.sampling.logit_bias, *job.sampling.banned]
        if min(ids) < 0 or max(ids) >= model.vocabulary_size:
            return Failed("worker_error", "The job has a token id outside the vocabulary.")
        return None


def _feed(slot: Slot, count: int, draft: list[DraftToken]) -> Feed:
    """A slot's next `count` unread tokens and its draft. Logits start at its newest token."""
    assert slot.sequence is not None
    tokens = slot.tokens[slot.cells : slot.cells + count] + [guess.token for guess in draft]
    return Feed(slot.sequence, tokens, outputs=1 + len(draft) if count == slot.unread else 0)
