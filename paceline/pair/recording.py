"""Runs real models to record a target's replies, a drafter's tokens, and what passes cost."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice

from common.errors import RequestError, SetupError
from common.model_file.gguf_header import GgufHeader
from common.protocol.card import ModelCard
from common.protocol.messages import Job, Sampling, Tokens
from gateway.dialects.openai.requests import parse_chat
from gateway.prompt.encoder import PromptEncoder
from gateway.request import RawPrompt
from paceline.bench.workload import Fields
from paceline.pair.head_recording import RECORDED_LENGTH, DraftLog, costs_of
from paceline.pair.stopwatch import Stopwatch
from worker.backend.llama.model import LlamaModel
from worker.config import Drafting, HeadConfig, ModelConfig, WorkerConfig
from worker.costs.calibration import FINE_SIZES, measure
from worker.costs.curve import CostCurve
from worker.engine.assembly import build_engine
from worker.engine.engine import Engine, EngineParts
from worker.head_startup import attach_head
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.kv.sequence import Feed
from worker.sampling.sampler import Sampler
from worker.simulation.traces import HeadRecord, Recording, Rollback, Trace
from worker.speculation.pairing import within_vocabulary
from worker.startup import RECURRENT, load_checked, load_worker_vocabulary, possible_drafting

_DRAFT_SIZES, _DRAFT_OUTPUTS = (1, 2, 4, 8, 16, 64), 64
_DRAFT_ROUNDS = 9
_TIMING_SHARE = 0.25  # of the time in which the target answers
_LONGEST_CONTEXT = 256  # at which costs are measured; a longer prefill would take too long
_MIN_TOKENS = 64  # of replies, for an estimate

log = logging.getLogger(__name__)


def jobs_for(
    config: WorkerConfig, prompts: Sequence[Fields], max_tokens: int, temperature: float
) -> list[Job]:
    """Returns a job for each prompt, with the sampling that `paceline bench` uses."""
    header = GgufHeader.read(config.target.path)
    card = ModelCard.of(
        config.model_name, header, config.target.cells or 2**20, config.chat_template
    )
    encoder, jobs = PromptEncoder(card), []
    for seed, fields in enumerate(prompts):
        try:
            prompt = parse_chat(fields).generation.prompts[0]
            if not (card.chat_template or card.tool_template):
                prompt = RawPrompt("\n\n".join(str(m["content"]) for m in fields["messages"]))
            tokens = encoder.encode(prompt)
        except RequestError as error:
            raise SetupError(f"prompt {seed + 1} cannot be used: {error}") from None
        sampling = Sampling(seed=seed, temperature=temperature, top_k=40)
        jobs.append(Job(id=str(seed), prompt=tokens, max_tokens=max_tokens, sampling=sampling))
    return jobs


class Recorder:
    """Holds the target, whose passes are timed beside each draft model's."""

    def __init__(self, config: WorkerConfig, jobs: Sequence[Job], seconds: float) -> None:
        """Has the target generate its replies, as far as it gets in so many seconds."""
        self._jobs, deadline = jobs, time.monotonic() + seconds
        self._drafts: dict[str, tuple[list[Trace], Stopwatch, Rollback | None]] = {}
        self._heads: dict[str, tuple[list[Trace], dict[int, float], HeadRecord]] = {}
        self._seconds, self._slots = seconds, min(config.target.sequences, len(jobs))
        self._model = load_checked(
            replace(config.target, sequences=self._slots + 1, caches_prompts=False)
        )
        try:
            self._record(config, deadline)
        except BaseException:
            self.close()
            raise

    def _record(self, config: WorkerConfig, deadline: float) -> None:
        target = config.target
        self._rollback = _rollback_of(self._model, "the target")
        self.drafting = possible_drafting(config.drafting, self._model.memory.limits)
        pool, self.watch = self._timed(
            self._model, FINE_SIZES, self._model.max_outputs // target.sequences
        )
        self._parts = EngineParts(
            target=PrefixCache(pool),
            drafting=self.drafting,
            vocabulary=load_worker_vocabulary(GgufHeader.read(target.path)),
            slot_count=self._slots,
        )
        self._replies = self._generate(build_engine(self._parts), deadline, self.watch)

    def close(self) -> None:
        self._model.close()

    def add_draft(self, name: str, config: ModelConfig) -> None:
        longest = max(len(job.prompt) + len(reply) for job, reply in self._replies)
        cells = longest + _LONGEST_CONTEXT + 4 * _DRAFT_SIZES[-1]
        config = replace(
            config, cells=cells, sequences=2, max_outputs=_DRAFT_OUTPUTS, caches_prompts=False
        )
        with closing(load_checked(config)) as model:
            rollback = _rollback_of(model, "it")
            pool, watch = self._timed(model, _DRAFT_SIZES, 1)
            for _ in range(_DRAFT_ROUNDS):
                watch.run_round(self.watch.run_round())
            self._drafts[name] = [_trace(pool, *each) for each in self._replies], watch, rollback

    def add_head(self, name: str, config: HeadConfig) -> None:
        """Has the target answer again. That empties its pool, so heads come after draft models."""
        assert self.drafting
        length, drafts = min(self.drafting.max_length, RECORDED_LENGTH), DraftLog()
        drafting = Drafting(max_length=length, is_fixed=True)
        own = replace(config, model=replace(config.model, sequences=self._slots))
        self._model.memory.clear()
        headed = attach_head(own, self._model, self.drafting.max_length)
        costs = CostCurve(self.watch.costs(self.watch.pace), self._model.max_batch_size)
        parts = replace(
            self._parts,
            target=PrefixCache(KvPool(headed, costs, time.perf_counter)),
            drafting=possible_drafting(drafting, self._model.memory.limits),
            more_drafters=[drafts],
        )
        before = costs.seconds(1)
        try:
            replies = self._generate(build_engine(parts), time.monotonic() + self._seconds / 2)
        finally:
            headed.follower.switch(False)
        # The target's curve has followed the host's speed since, and so has the head's.
        scale = before / costs.seconds(1)
        self._heads[name] = (
            [drafts.trace(*each) for each in replies],
            *costs_of(headed.follower, scale),
        )

    def recording(self, draft: str | None) -> Recording:
        """The replies with a draft model's or head's tokens, or none. Call it after the last
        `add_draft`, so that all recordings share the target's costs."""
        pace = self.watch.pace
        if draft is None:
            traces = [Trace(job.prompt, reply, []) for job, reply in self._replies]
            return Recording(traces, self.watch.costs(pace), {}, self._rollback)
        if draft in self._heads:
            traces, costs, head = self._heads[draft]
            return Recording(traces, self.watch.costs(pace), costs, self._rollback, head=head)
        traces, watch, rollback = self._drafts[draft]
        return Recording(
            traces, self.watch.costs(pace), watch.costs(pace), self._rollback, rollback
        )

    def _timed(
        self, model: LlamaModel, batch_sizes: Sequence[int], widest: int
    ) -> tuple[KvPool, Stopwatch]:
        """Opens a pool and its stopwatch. `widest` is a whole draft's batch size, to time too."""
        rough = measure(model, [r for r in batch_sizes if r <= model.cells // 4], time.perf_counter)
        pool = KvPool(model, CostCurve(rough, model.max_batch_size), time.perf_counter)
        usual = sum(len(job.prompt) + job.max_tokens // 2 for job in self._jobs) // len(self._jobs)
        text = islice(cycle(self._jobs[0].prompt), min(usual, _LONGEST_CONTEXT, model.cells // 4))
        return pool, Stopwatch(
            pool, sorted({*rough, max(widest, 1)}), within_vocabulary(text, model.vocabulary_size)
        )

    def _generate(
        self, engine: Engine, deadline: float, watch: Stopwatch | None = None
    ) -> list[tuple[Job, list[int]]]:
        replies: dict[str, list[int]] = {job.id: [] for job in self._jobs}
        waiting, next_round = list(reversed(self._jobs)), 0.0
        while waiting or not engine.is_idle:
            now = time.monotonic()
            if now > deadline and sum(map(len, replies.values())) >= _MIN_TOKENS:
                log.info("using the replies so far, since more would take too long")
                break
            if watch and now >= next_round:
                watch.run_round()
                next_round = now + (time.monotonic() - now) / _TIMING_SHARE
            while waiting and any(slot.state == "idle" for slot in engine.report()):
                engine.admit(waiting.pop())
            engine.step()
            for request_id, event in engine.take_events():
                if isinstance(event, Tokens):
                    replies[request_id] += event.ids
        for job in self._jobs:
            engine.cancel(job.id)
        if not (whole := [(job, replies[job.id]) for job in self._jobs if replies[job.id][1:]]):
            raise SetupError("the target wrote no reply of over one token; do the prompts fit -c?")
        return whole


def _rollback_of(model: LlamaModel, subject: str) -> Rollback | None:
    limits = model.memory.limits
    if limits.max_rollback is None:
        return None
    if not limits.checkpoints:
        raise SetupError(f"{subject} {RECURRENT}")
    return Rollback(limits.max_rollback, limits.checkpoints)


def _trace(draft: KvPool, job: Job, reply: list[int]) -> Trace:
    sampler, text, drafted = Sampler(job.sampling, len(job.prompt)), job.prompt + reply, []
    fed, sequence = within_vocabulary(text[:-1], draft.model.vocabulary_size), draft.open()
    for start in range(0, len(fed), draft.model.max_outputs):
        end = min(start + draft.model.max_outputs, len(fed))
        outputs = min(max(end - len(job.prompt) + 1, 0), end - start)
        (rows,) = draft.run([Feed(sequence, fed[start:end], outputs)])
        drafted += [
            sampler.draft(row, text[:at], []) for at, row in enumerate(rows, end + 1 - outputs)
        ]
    draft.release(sequence)
    return Trace(job.prompt, reply, drafted)
