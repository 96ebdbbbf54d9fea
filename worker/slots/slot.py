"""A request while a worker holds it."""

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from common.protocol.messages import FinishReason, Job, SlotState
from worker.kv.pool import KvSequence
from worker.kv.reuse import ParkedTail
from worker.sampling.grammar import Constraint, Grammars
from worker.sampling.sampler import Sampler
from worker.slots.text import ReplyText


@dataclass(frozen=True)
class WorkerVocabulary:
    """All that a worker knows of its vocabulary."""

    piece: Callable[[int], bytes]
    end_tokens: frozenset[int]
    suppressed_tokens: frozenset[int] = frozenset()
    tags: Mapping[int, bytes] = field(default_factory=dict)  # for jobs that show them
    grammars: Grammars | None = None


class Slot:
    def __init__(self, index: int, job: Job, vocabulary: WorkerVocabulary, now: float) -> None:
        self.index = index
        self.job = job
        self.vocabulary = vocabulary
        self.tokens = list(job.prompt)
        # None until the pool has room for the request, and again while it is paused.
        self.sequence: KvSequence | None = None
        # A request that stays out of the cache has a scope of its own, for when it is paused,
        # and to share its prompt among its choices.
        self.is_cached = job.cache_scope is not None
        self.scope = (
            f"request {job.family or job.id}" if job.cache_scope is None else job.cache_scope
        )
        self.cached = 0  # tokens that it did not have to read
        self.was_paused = False
        self.leader: Slot | None = None  # is reading its first `led_length` tokens
        self.led_length = 0
        self.parked: ParkedTail | None = None
        self.snapshots: set[int] = set()  # lengths at which the cache wants its state
        self.steps_passed_over = 0
        banned = vocabulary.suppressed_tokens | (vocabulary.end_tokens if job.ignore_eos else set())
        self.sampler = Sampler(job.sampling, len(job.prompt), banned)
        self.text = ReplyText(job.stop, job.least_indent)
        self.compiling: Future[Constraint] | None = None  # it takes no cells until that is done
        self.finish_reason: FinishReason | None = None
        self.admitted_at = now
        self.first_token_at: float | None = None
        # Drafted tokens that the target verified, and those that it kept, by drafter.
        self.proposed = Counter[str]()
        self.accepted = Counter[str]()
        # Another worker has sent the text of these. Going over them brings back what it held back.
        for token in job.written:
            self.append(token)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def remaining(self) -> int:
        return self.job.max_tokens - self.generated

    @property
    def cells(self) -> int:
        return self.sequence.length if self.sequence else 0

    @property
    def unread(self) -> int:
        """Tokens that the target has not seen. While decoding, that is the newest one."""
        return len(self.tokens) - self.cells

    @property
    def lacking(self) -> int:
        """Unread tokens that have no cell waiting for them."""
        return self.unread - (self.parked.tokens_to_come if self.parked else 0)

    @property
    def readable(self) -> int:
        """Unread tokens that the next pass may take."""
        graft = self.parked.next_position if self.parked else None
        return min([graft or len(self.tokens), *self.snapshots]) - self.cells

    @property
    def is_decoding(self) -> bool:
        return self.sequence is not None and self.generated > 0 and self.unread == 1

    @property
    def state(self) -> SlotState:
        if self.sequence is None and self.leader is None and self.compiling is None:
            return "paused"
        return "decode" if self.is_decoding else "prompt"

    def count_cached(self, tokens: int) -> None:
        if not self.was_paused:  # else it may have read them itself
            self.cached = min(self.cached + tokens, len(self.job.prompt))

    def append(self, token: int) -> str:
        """Adds a token to the reply, and returns the text that it makes certain."""
        self.tokens.append(token)
        if token in self.vocabulary.end_tokens:
            self.finish_reason = "stop"
            return ""
        text = self.text.add(self.piece(token))
        if constraint := self.sampler.constraint:
            constraint.append(token)
        if self.text.stop or (constraint and constraint.is_complete):
            self.finish_reason = "stop"
        elif self.remaining <= 0 or self.text.is_outdented:
            self.finish_reason = "length"
        return text

    def piece(self, token: int) -> bytes:
        is_shown = self.job.shows_tags and token in self.vocabulary.tags
        return self.vocabulary.tags[token] if is_shown else self.vocabulary.piece(token)

    def constrain(self, constraint: Constraint) -> None:
        self.sampler.constraint = constraint
        if constraint.is_complete:
            self.finish_reason = "stop"

    def note_time(self, now: float) -> None:
        """After a step that added to the reply."""
        if self.first_token_at is None:
            self.first_token_at = now
        limit = self.job.soft_seconds
        if limit and self.text.has_line_break and now - self.first_token_at > limit:
            self.finish_reason = self.finish_reason or "length"
