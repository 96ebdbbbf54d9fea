"""A request while a worker holds it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from common.messages import FinishReason, Job, SlotState
from worker.kv import KvSequence
from worker.sampling import Sampler
from worker.text import ReplyText


@dataclass(frozen=True)
class Lexicon:
    """All that a worker knows of its vocabulary."""

    piece: Callable[[int], bytes]
    end_tokens: frozenset[int]
    suppressed_tokens: frozenset[int] = frozenset()


class Slot:
    def __init__(self, index: int, job: Job, lexicon: Lexicon, now: float) -> None:
        self.index = index
        self.job = job
        self.lexicon = lexicon
        self.tokens = list(job.prompt)
        # None until the pool has room for the request, and again while it is paused.
        self.sequence: KvSequence | None = None
        banned = lexicon.suppressed_tokens | (lexicon.end_tokens if job.ignore_eos else set())
        self.sampler = Sampler(job.sampling, len(job.prompt), banned)
        self.text = ReplyText(job.stop)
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
    def is_decoding(self) -> bool:
        return self.sequence is not None and self.generated > 0 and self.unread == 1

    @property
    def state(self) -> SlotState:
        if self.sequence is None:
            return "paused"
        return "decode" if self.is_decoding else "prompt"

    def append(self, token: int) -> str:
        """Adds a token to the reply, and returns the text that it makes certain."""
        self.tokens.append(token)
        if token in self.lexicon.end_tokens:
            self.finish_reason = "stop"
            return ""
        text = self.text.add(self.lexicon.piece(token))
        if self.text.stopped:
            self.finish_reason = "stop"
        elif self.remaining <= 0:
            self.finish_reason = "length"
        return text
