"""Keeps the states that a recurrent draft model will have to return to.

Its draft takes several passes, so llama.cpp's rollback states are of no use. It takes a checkpoint
before each pass instead, which copies nothing. Once a slot has used its share of those, a rejection
costs the accepted tokens after the last one again, in the next step's first pass.
"""

from collections.abc import Collection

from worker.kv.sequence import Feed, KvSequence
from worker.kv.snapshots import snapshot_lengths
from worker.slots.slot import Slot
from worker.speculation.draft_runner import DraftRunner

# So many tokens are worth a pass of their own, if that saves running them again.
_WORTH_A_PASS = 12


class DraftStates:
    def __init__(self, runner: DraftRunner) -> None:
        self._runner, self._pool = runner, runner.pool
        self._snapshots: dict[Slot, list[int]] = {}  # the lengths that are due, rising

    def open(self, slot: Slot, sequence: KvSequence, common_length: int) -> None:
        """Plans the snapshots of a slot's prompt, at the same lengths as the target's."""
        lengths = snapshot_lengths(len(slot.job.prompt), common_length) if slot.may_cache else ()
        self._snapshots[slot] = sorted({n for n in lengths if n - sequence.length >= _WORTH_A_PASS})

    def close(self, slot: Slot, sequence: KvSequence) -> None:
        self._snapshots.pop(slot, None)
        self._pool.roll_back(sequence, sequence.length)  # a failed step leaves its checkpoints

    def prepare(self, slot: Slot, feed: Feed, sequences: Collection[KvSequence]) -> Feed:
        """Runs a feed up to the last state that is to be kept, and returns the rest of it.
        `sequences` are those of all slots, which share the checkpoints equally."""
        sequence, known, due = feed.sequence, len(slot.tokens), self._snapshots[slot]
        end = sequence.length + len(feed.tokens)
        while due and due[0] < end:
            feed = self._run_to(due.pop(0), feed)
            self._runner.cache.snapshot(sequence, sequence.length)
        if end > known:
            if known - sequence.length >= _WORTH_A_PASS:
                feed = self._run_to(known, feed)
            if len(sequence.checkpoints) < self._pool.limits.checkpoints // len(sequences):
                self._pool.checkpoint(sequence)
        return feed

    def _run_to(self, length: int, feed: Feed) -> Feed:
        count = length - feed.sequence.length
        if count:
            first = Feed(feed.sequence, feed.tokens[:count], 0)
            self._runner.run([first], lambda _: None, self._pool.clock())
        return feed._replace(tokens=feed.tokens[count:])
