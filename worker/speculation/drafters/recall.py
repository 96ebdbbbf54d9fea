"""Drafts by n-gram match across requests: from the recent replies of the same API key."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from worker.slots.slot import Slot
from worker.speculation.drafters.base import Drafter
from worker.speculation.proposal import DraftToken
from worker.speculation.reply_index import CONTEXT_LENGTH, ReplyIndex, owner_of

# Ordinary text nearly always has a match this weak. Following it would only take the host's time.
_MIN_CONFIDENCE = 0.15


@dataclass(slots=True)
class _Reply:
    owner: int
    indexed: int  # of the slot's tokens


class Recall(Drafter):
    """Indexes replies as they grow, so requests that run together help each other too. A request
    that bypasses the prompt cache neither reads the index nor feeds it."""

    name = "recall"

    def __init__(self) -> None:
        self._index = ReplyIndex()
        self._replies: dict[Slot, _Reply] = {}

    def begin_step(self, running: Sequence[Slot]) -> None:
        for slot in running:
            if reply := self._replies.get(slot):
                self._update_index(slot, reply)
            elif (job := slot.job).cache_scope is not None:
                owner = owner_of(job.cache_scope if job.reply_scope is None else job.reply_scope)
                self._replies[slot] = _Reply(owner, len(slot.tokens))

    def propose(self, slot: Slot, after: Sequence[int]) -> Iterable[DraftToken]:
        if (reply := self._replies.get(slot)) is None:
            return ()
        return self._continuation(reply.owner, (*slot.tokens[-CONTEXT_LENGTH:], *after))

    def release(self, slot: Slot) -> None:
        if reply := self._replies.pop(slot, None):
            self._update_index(slot, reply)

    def _continuation(self, owner: int, context: tuple[int, ...]) -> Iterator[DraftToken]:
        while (found := self._index.predict(owner, context)) and found[1] >= _MIN_CONFIDENCE:
            yield DraftToken(*found, self.name)
            context = (*context, found[0])

    def _update_index(self, slot: Slot, reply: _Reply) -> None:
        tokens = slot.tokens
        for at in range(reply.indexed, len(tokens)):
            self._index.add(reply.owner, tokens[max(at - CONTEXT_LENGTH, 0) : at], tokens[at])
        reply.indexed = len(tokens)
