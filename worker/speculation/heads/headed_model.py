"""A target together with its head. To the KV pool and the prompt cache it is one model."""

from collections.abc import Sequence

from worker.backend.head import Head
from worker.backend.protocol import Logits, Model, Span
from worker.costs.curve import Clock
from worker.kv.pool import KvPool
from worker.kv.sequence import KvSequence
from worker.speculation.heads.companion import CompanionMemory
from worker.speculation.heads.costs import measure_head
from worker.speculation.heads.follower import Follower
from worker.speculation.heads.track import Track


class HeadedModel:
    def __init__(self, target: Model, head: Head, clock: Clock, slots: int) -> None:
        """Takes an empty target, and measures the head. If that raises, the target is as before."""
        head.tap(True)
        try:
            costs = measure_head(target, head, clock, slots)
        except BaseException:
            head.tap(False)
            raise
        self.target, self.follower = target, Follower(head, costs, clock)
        self._clock = clock
        self.memory = CompanionMemory(target.memory, self.follower)
        self.vocabulary_size, self.cells = target.vocabulary_size, target.cells
        self.max_batch_size, self.max_outputs = target.max_batch_size, target.max_outputs

    def decode(self, spans: Sequence[Span]) -> Logits:
        start = self._clock()
        logits = self.target.decode(spans)
        self.follower.last_pass_seconds = self._clock() - start
        if self.follower.is_on:
            self.follower.follow(spans)
        return logits


def repeat_last_token(pool: KvPool, sequence: KvSequence) -> None:
    """Takes back the last token of a cached prefix, if a chain head needs its hidden state. Only
    the state at a sequence's end is kept, and a prefix often ends before that. The head keeps its
    own cell of that token, since that would need yet an earlier state."""
    if not isinstance(pool.model, HeadedModel) or sequence.length <= pool.shortest_prefix(sequence):
        return
    follower, token, end = pool.model.follower, sequence.tokens[-1], sequence.end
    cells = follower.memory
    if not (follower.is_on and follower.is_chain and cells) or token < 0:
        return
    if follower.state_before(sequence.id, end) is not None:
        return
    if end == 1:  # as when prompts share only their BOS. The first cell needs no state.
        pool.roll_back(sequence, 0)
    elif cells.length(sequence.id) == end:
        # With this track, the head seems to have nothing that the rollback must drop.
        track = follower.tracks[sequence.id] = Track(end - 1)
        pool.roll_back(sequence, sequence.length - 1)
        track.written, track.ahead = end, token
