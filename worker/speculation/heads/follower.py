"""Gives a head the target's tokens and hidden states, and runs its passes.

A chain head's cell needs the target's state of the position before it, which only a pass of the
target gives. So each sequence keeps the state at its end, and that goes wherever its cells go.

A head cannot make up for tokens that it missed, as while it was off, or in an image. It goes on
after the gap, with its cells from before. The target's states still carry much of the rest.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from worker.backend.head import Block, ChainHead, Head, HeadSpan, States
from worker.backend.protocol import Logits, Span
from worker.costs.curve import Clock
from worker.costs.load import Load
from worker.speculation.heads.costs import HeadCosts
from worker.speculation.heads.track import Track

# A backlog usually joins the next draft's first pass. Beyond this length it gets its own.
_LONGEST_BACKLOG = 32

log = logging.getLogger(__name__)


class Follower:
    def __init__(self, head: Head, costs: HeadCosts, clock: Clock) -> None:
        self.head, self.costs, self.memory = head, costs, head.memory
        self._chain = head if isinstance(head, ChainHead) else None
        self._block = None if isinstance(head, ChainHead) else head
        self.is_chain = self._chain is not None
        self.is_on = True
        self.has_failed = False  # it then runs no more passes, and must be switched off
        self.is_shifting = False  # only a pass completes a shift of its cells
        self.seconds = 0.0  # of all its work so far
        self.last_pass_seconds = 0.0  # of the target's
        self.tracks: dict[int, Track] = {}  # by sequence
        self._behind: set[int] = set()  # the sequences that may have a backlog
        self._clock = clock

    def switch(self, is_on: bool) -> None:
        """While it is off, the target gives no states, and the head keeps the cells that it has."""
        self.flush()
        if not is_on:
            for sequence in list(self.tracks):
                self.forget(sequence)
        if self.has_failed and self.memory:
            self.memory.clear(zeroes=False)
        self.head.tap(is_on)
        self.is_on = is_on

    def fail(self, error: RuntimeError) -> None:
        if not self.has_failed:
            log.error("the %s head has failed, and drafts no more: %s", self.head.name, error)
        self.has_failed = True

    def follow(self, spans: Sequence[Span]) -> None:
        """Takes in the target's last pass."""
        for span in spans:
            if (track := self.tracks.get(span.sequence)) and track.end != span.position:
                self.flush()  # the tokens before the gap
                self.forget(span.sequence)
        with self._working():
            states, row = self.head.target_states(spans), 0
            for span in spans:
                sequence, tokens = span.sequence, span.tokens
                if (track := self.tracks.get(sequence)) is None:
                    track = self.tracks[sequence] = Track(span.position)
                elif track.ahead not in (None, tokens[0]):
                    self.truncate(sequence, track.end)
                own = states[row : (row := row + len(tokens))]
                track.extend(tokens, own, has_cells=self.memory is not None)
            if self.memory:
                self._behind.update([span.sequence for span in spans])

    def truncate(self, sequence: int, length: int) -> None:
        track = self.tracks.get(sequence)
        if self.memory and (track is None or length < track.written or not length):
            self.memory.truncate(sequence, length)
        if track and not (length and track.truncate(length)):
            del self.tracks[sequence]

    def forget(self, sequence: int) -> None:
        """Drops a sequence's track, but not the cells for its tokens."""
        if track := self.tracks.get(sequence):
            self.truncate(sequence, track.end)
        self.tracks.pop(sequence, None)

    def settle(self, sequence: int) -> None:
        """Leaves a sequence with no backlog, and no state but its last."""
        self.flush()
        if (track := self.tracks.get(sequence)) and track.ahead is None:
            state = track.state_before(track.end)
            self.forget(sequence)
            if state is not None:
                self.tracks[sequence] = Track(track.end, state)

    def state_before(self, sequence: int, position: int) -> States | None:
        track = self.tracks.get(sequence)
        return track.state_before(position) if track else None

    def flush_long_backlogs(self) -> None:
        tracks = filter(None, map(self.tracks.get, self._behind))
        if any(track.end - track.written > _LONGEST_BACKLOG for track in tracks):
            self.flush()

    def flush(self) -> None:
        """Writes the cells of every backlog."""
        spans = [span for each in sorted(self._behind) if (span := self._take_backlog(each))]
        self._behind.clear()
        self._write(spans)

    def start_chains(self, newest: Mapping[int, int], others: int) -> list[HeadSpan]:
        """Returns the spans that give the first draft token after each sequence's newest token.
        They have its backlog too, if one pass can take all that beside so many `others`."""
        tracks = [self.tracks[sequence] for sequence in newest]
        size = others + sum([each.end + 1 - each.written for each in tracks])
        if size > self.head.max_batch_size:
            self.flush()
        spans = []
        for (sequence, token), track in zip(newest.items(), tracks, strict=True):
            if track.ahead is not None:
                self.truncate(sequence, track.end)
            if self.memory:
                self._align(sequence, track)
            else:
                track.written = track.end
            tokens, states = track.backlog(is_shifted=True)
            spans.append(HeadSpan(sequence, track.written, [*tokens, token], states, outputs=1))
            track.written, track.ahead = track.end + 1, token
        return spans

    def extend_chains(self, spans: Sequence[HeadSpan]) -> tuple[Logits, States] | None:
        """Returns None if the head has failed."""
        assert self._chain
        if self.has_failed:
            return None
        with self._working():
            start = self._clock()
            logits, states = self._chain.decode(spans)
            seconds = self._clock() - start
            upkeep = (sum([len(span.tokens) for span in spans]) - len(spans)) * self._row_seconds
            context = sum([span.position for span in spans])
            self.costs.drafts.observe(
                Load(len(spans), context, context), max(seconds - upkeep, seconds / 2)
            )
            self.is_shifting = False
            return logits, states.copy()
        return None

    def end_chain(self, sequence: int) -> None:
        """Drops the cells of draft tokens, which came from the head's own states."""
        if self.memory:
            self.memory.truncate(sequence, self.tracks[sequence].written)

    def block_rows(self, length: int) -> int:
        assert self._block
        return self._block.rows(length)

    def draft_blocks(self, newest: Mapping[int, int], length: int) -> list[Block]:
        """Returns a block for each sequence, or none if the head has failed."""
        assert self._block
        self.flush()
        if self.has_failed:
            return []
        anchors = []
        for sequence, token in newest.items():
            self._align(sequence, track := self.tracks[sequence])
            _, state = track.backlog(is_shifted=True)  # no backlog is left, so this is the last
            anchors.append(HeadSpan(sequence, track.end, [token], state, 1))
        with self._working():
            start = self._clock()
            blocks = self._block.draft(anchors, length)
            context = sum([anchor.position for anchor in anchors])
            rows = self.block_rows(length)
            total, most = len(anchors) * rows, self.head.max_batch_size // rows * rows
            passes = tuple(min(total - done, most) for done in range(0, total, most))
            load = Load(total, context, context * length, micro_batches=passes)
            self.costs.drafts.observe(load, self._clock() - start)
            return blocks
        return []

    @property
    def _row_seconds(self) -> float:
        return self.costs.upkeep.token_seconds

    def _take_backlog(self, sequence: int) -> HeadSpan | None:
        track = self.tracks.get(sequence)
        if track is None or track.written >= track.end:
            return None
        self._align(sequence, track)
        return self._take(sequence, track, track.end - track.written)

    def _take(self, sequence: int, track: Track, count: int) -> HeadSpan:
        tokens, states = track.backlog(is_shifted=self.is_chain)
        track.written += count
        return HeadSpan(sequence, track.written - count, tokens[:count], states[:count])

    def _align(self, sequence: int, track: Track) -> None:
        """Makes a sequence's cells end where its backlog starts, since llama.cpp takes no batch
        after a gap. It allows the gap itself, so the older cells wait under a spare id while the
        first new one is written. With no such id or token, they are dropped."""
        memory = self.memory
        if not memory or (length := memory.length(sequence)) in (0, track.written):
            return
        empty = (each for each in range(memory.limits.sequences) if not memory.length(each))
        spare = next(empty, None) if length < track.written < track.end else None
        if spare is None:
            memory.truncate(sequence, 0)
            return
        memory.truncate(spare, 0)  # its length counts only the windowed layers, if there are any
        memory.share(sequence, spare, 0, length)
        memory.truncate(sequence, 0)
        self._write([self._take(sequence, track, 1)])
        memory.share(spare, sequence, 0, length)
        memory.truncate(spare, 0)

    def _write(self, spans: Sequence[HeadSpan]) -> None:
        for batch in _batches(spans, self.head.max_batch_size):
            if self.has_failed:
                return
            with self._working():
                start = self._clock()
                if self._chain:
                    self._chain.decode(batch)
                elif self._block:
                    self._block.write(batch)
                load = Load.of([Span(*each[:3], 0) for each in batch])
                self.costs.upkeep.observe(load, self._clock() - start)
            self.is_shifting = False

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Times a call to the head. An error of its backend ends the block, but no request."""
        start = self._clock()
        try:
            yield
        except RuntimeError as error:
            self.fail(error)
        self.seconds += self._clock() - start


def _batches(spans: Sequence[HeadSpan], size: int) -> Iterator[list[HeadSpan]]:
    """Packs spans into batches of `size` tokens, and splits those that do not fit."""
    batch, room = list[HeadSpan](), size
    for sequence, position, tokens, states, *_ in spans:
        at = 0
        while count := min(len(tokens) - at, room):
            part = slice(at, at + count)
            batch.append(HeadSpan(sequence, position + at, tokens[part], states[part]))
            at, room = at + count, room - count
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch
