"""A request while a worker holds it."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from common.protocol.messages import FinishReason, Job, Progress, Timings
from worker.kv.sequence import KvSequence
from worker.sampling.grammar import Constraint, Grammars
from worker.sampling.sampler import Sampler
from worker.slots.budget import Budget
from worker.slots.images import ImagePrompt, PlacedTile
from worker.slots.text import ReplyText


@dataclass(frozen=True)
class WorkerVocabulary:
    """All that a worker knows of its vocabulary. Only the gateway tokenizes prompts."""

    piece: Callable[[int], bytes]
    end_tokens: frozenset[int]
    suppressed_tokens: frozenset[int] = frozenset()
    # The text of control tokens such as `<think>`, for jobs that want it in the reply.
    tags: Mapping[int, bytes] = field(default_factory=dict)
    grammars: Grammars | None = None
    # The text of all tokens that add none to a reply, for the logprobs of a prompt.
    spellings: Mapping[int, bytes] = field(default_factory=dict)


class State(Enum):
    """The engine moves a slot out of the first state, and `KvAdmission` between the others."""

    COMPILING = auto()  # its grammar, on another thread
    NEEDS_CELLS = auto()  # it is new, or was preempted, and the KV pool has no room for it
    FOLLOWING = auto()  # another request is prefilling a prefix that the two will share
    RUNNING = auto()  # it has a KV sequence, and prefills or decodes


@dataclass(slots=True)
class Stats:
    admitted_at: float
    first_token_at: float | None = None
    cached: int = 0  # tokens of the prompt that needed no prefill
    # Draft tokens that the target verified, and those that it accepted, by drafter.
    proposed: Counter[str] = field(default_factory=Counter)
    accepted: Counter[str] = field(default_factory=Counter)


class Slot:
    def __init__(
        self,
        index: int,
        job: Job,
        vocabulary: WorkerVocabulary,
        now: float,
        images: ImagePrompt | None = None,
    ) -> None:
        self.index = index
        self.job = job
        self.vocabulary = vocabulary
        self.state = State.NEEDS_CELLS if job.grammar is None else State.COMPILING
        self.sequence: KvSequence | None = None  # the target's, while it is running
        self.tokens = list(job.prompt)  # and then the reply; samplers and drafters see only this
        self.images = images
        self.kv_tokens = list(images.tokens) if images else self.tokens  # as the target has them
        self.prompt_cells = len(self.kv_tokens)
        banned = vocabulary.suppressed_tokens | (vocabulary.end_tokens if job.ignore_eos else set())
        self.sampler = Sampler(job.sampling, len(job.prompt), banned)
        self.text = ReplyText(job.stop, job.least_indent, job.sections)
        budget = job.reasoning_budget
        self.budget = Budget.of(budget, job.sections) if budget else None
        self.finish_reason: FinishReason | None = None
        self.stats = Stats(now)
        # How many of the prompt's tokens have their logprobs, or need none.
        self.scored = job.scored if job.scores_prompt else len(job.prompt)
        self.is_scoring = self.scored < len(job.prompt)  # so its prefill must give logits
        # After a failover, the reply so far is replayed. Its text has been sent, but this restores
        # what was held back, such as the start of a stop string.
        for token in job.written:
            self.append(token)

    @property
    def may_cache(self) -> bool:
        """Whether its tokens may stay in the prompt cache after it ends."""
        return self.job.cache_scope is not None

    @property
    def scope(self) -> str:
        """Its scope in the prompt cache. A request that is not cached has a private one, which
        holds its cells if it is preempted, and lets its `n` choices share their prompt."""
        job = self.job
        return f"request {job.family or job.id}" if job.cache_scope is None else job.cache_scope

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def remaining(self) -> int:
        return self.job.max_tokens + len(self.job.prompt) - len(self.tokens)

    @property
    def n_past(self) -> int:
        """Its tokens that are in the target's KV cache."""
        return len(self.sequence.tokens) if self.sequence else 0

    @property
    def uncomputed(self) -> int:
        """Its tokens that have no KV cell yet. While it decodes, that is only the newest."""
        return len(self.kv_tokens) - (len(self.sequence.tokens) if self.sequence else 0)

    @property
    def tiles_left(self) -> list[PlacedTile]:
        return self.images.tiles_after(self.n_past) if self.images else []

    @property
    def is_at_tile(self) -> bool:
        """Whether its next cell to prefill is an image's."""
        return self.kv_tokens[self.n_past] < 0

    @property
    def is_decoding(self) -> bool:
        return self.uncomputed == 1 and self.generated > 0

    @property
    def is_replaying(self) -> bool:
        """Whether a rejection took its state back to a checkpoint, before tokens that it keeps."""
        return self.sequence is not None and self.n_past < self.sequence.replay_end

    @property
    def first_output(self) -> int:
        """The position of the first token whose logits it needs: usually, that is its newest."""
        return max(self.scored - 1, 0) if self.is_scoring else len(self.kv_tokens) - 1

    def append(self, token: int) -> str:
        """Adds a token to the reply, and returns the text that is now safe to send."""
        self.tokens.append(token)
        if self.images:
            self.kv_tokens.append(token)
        if token in self.vocabulary.end_tokens:
            self._finish("stop")
            return ""
        text = self.text.add(piece := self.piece(token))
        if self.budget:
            self.budget = self.budget.after(piece)
        if constraint := self.sampler.constraint:
            constraint.append(token)
        if self.text.stop or (constraint and constraint.is_complete):
            self._finish("stop")
        elif self.remaining <= 0 or self.text.is_outdented:
            self._finish("length")
        return text

    def count_scored(self, count: int) -> None:
        self.scored += count
        self.is_scoring = self.scored < len(self.job.prompt)

    def piece(self, token: int) -> bytes:
        if token in self.job.tags:
            return self.job.tags[token].encode()
        is_shown = self.job.shows_tags and token in self.vocabulary.tags
        return self.vocabulary.tags[token] if is_shown else self.vocabulary.piece(token)

    def set_grammar(self, constraint: Constraint) -> None:
        self.sampler.constraint, self.state = constraint, State.NEEDS_CELLS
        if constraint.is_complete:
            self.finish_reason = "stop"

    def check_time(self, now: float) -> None:
        """Records the first token's time, and applies the job's time limit to a growing reply."""
        if self.stats.first_token_at is None:
            self.stats.first_token_at = now
        limit = self.job.soft_seconds
        if limit and self.text.has_line_break and now - self.stats.first_token_at > limit:
            self.finish_reason = self.finish_reason or "length"

    def progress(self, now: float) -> Progress | None:
        """Returns how far its prefill has come, if the job asks and its reply has not begun."""
        if not (self.job.reports_progress and self.sequence) or self.generated:
            return None
        milliseconds = round(1000 * (now - self.stats.admitted_at))
        return Progress(self.prompt_cells, self.stats.cached, self.n_past, milliseconds)

    def timings(self, now: float) -> Timings:
        stats = self.stats
        first_token_at = now if stats.first_token_at is None else stats.first_token_at
        return Timings(
            prompt_seconds=first_token_at - stats.admitted_at,
            decode_seconds=now - first_token_at,
            proposed=stats.proposed.total(),
            accepted=stats.accepted.total(),
            prediction_proposed=stats.proposed["prediction"],
            prediction_accepted=stats.accepted["prediction"],
            inherited=len(self.job.written),
            cached=stats.cached,
        )

    def _finish(self, reason: FinishReason) -> None:
        self.text.end()
        self.finish_reason = "stop" if self.text.stop else reason
