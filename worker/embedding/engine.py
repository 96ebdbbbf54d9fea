"""Packs the inputs of all slots' jobs into passes. A job's vectors leave in its last event.

Like the engine that generates, it does no I/O: it takes jobs and cancels, and gives events.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from common.errors import DamagedModelError
from common.protocol.messages import (
    CacheSummary,
    Declined,
    Ending,
    Event,
    Failed,
    Finished,
    Job,
    SlotReport,
    Timings,
)
from worker.backend.embedder import Embedder, Piece, Vectors
from worker.backend.output_check import probe_tokens
from worker.metrics import WorkerMetrics

_OLDEST_EVERY = 4  # passes; the others begin with the job that has the fewest tokens left
_SPLIT_SEQUENCE = 0  # of the one input that is under way between passes
_NOT_FINITE = Declined("worker_error", "The model's output for this request is not finite.")


@dataclass(frozen=True, kw_only=True)
class EmbeddingParts:
    model: Embedder
    slot_count: int
    metrics: WorkerMetrics = field(default_factory=WorkerMetrics)
    clock: Callable[[], float] = time.perf_counter
    # Raises if the model's file holds damaged embeddings for any of these tokens.
    check_embeddings: Callable[[set[int]], None] = lambda tokens: None


class _Slot:
    def __init__(self, job: Job, now: float) -> None:
        self.job, self.admitted_at = job, now
        bounds = pairwise(accumulate(job.input_lengths, initial=0))
        self.inputs = [job.prompt[start:end] for start, end in bounds]
        self.outputs: list[Vectors] = []  # of the first inputs
        self.tokens_left = len(job.prompt)  # in the other inputs
        self.position = 0  # in the next input, if that is being split
        self.is_isolated = False  # it shares no pass, since it may be the cause of a NaN


class EmbeddingEngine:
    is_short_of_cells = False

    def __init__(self, parts: EmbeddingParts) -> None:
        self._parts, self._model, self._metrics = parts, parts.model, parts.metrics
        self._slots: dict[str, _Slot] = {}  # by request id, oldest first
        self._events: list[tuple[str, Event]] = []
        self._passes = 0
        self._cache_summary = CacheSummary()

    @property
    def is_idle(self) -> bool:
        return not self._slots

    def admit(self, job: Job) -> None:
        if refusal := _refusal_of(job, self._model):
            self._events.append((job.id, refusal))
        else:
            self._slots[job.id] = _Slot(job, self._parts.clock())

    def cancel(self, request_id: str) -> None:
        if slot := self._slots.get(request_id):
            self._end(slot, Finished("abort"))

    def step(self) -> None:
        started_at = self._parts.clock()
        plan = self._plan()
        # The oldest job keeps its turn while another's split input shuts it out.
        oldest = next(iter(self._slots.values()))
        self._passes += not self._is_turn_of_oldest or plan[0][0] is oldest
        outputs = self._model.embed([piece for _, piece in plan])
        if np.isfinite(np.concatenate(outputs)).all():
            for (slot, piece), output in zip(plan, outputs, strict=True):
                self._commit(slot, piece, output)
        else:
            self._isolate(plan)
        size = sum(len(piece.tokens) for _, piece in plan)
        self._metrics.count_step(self._parts.clock() - started_at, size, size)

    def take_events(self) -> list[tuple[str, Event]]:
        events, self._events = self._events, []
        return events

    def report(self) -> list[SlotReport]:
        cells, busy = self._model.longest_input, len(self._slots)
        idle = [SlotReport(n_ctx=cells)] * (self._parts.slot_count - busy)
        return [SlotReport(state="prompt", n_ctx=cells)] * busy + idle

    def cache_summary(self) -> CacheSummary:
        return self._cache_summary

    @property
    def _is_turn_of_oldest(self) -> bool:
        return (self._passes + 1) % _OLDEST_EVERY == 0

    def _plan(self) -> list[tuple[_Slot, Piece]]:
        slots = list(self._slots.values())
        if not self._is_turn_of_oldest:
            slots.sort(key=lambda slot: slot.tokens_left)
        plan: list[tuple[_Slot, Piece]] = []
        for slot in slots:
            if not (plan and (slot.is_isolated or plan[0][0].is_isolated)):
                self._add_pieces(slot, plan)
        return plan

    def _add_pieces(self, slot: _Slot, plan: list[tuple[_Slot, Piece]]) -> None:
        """Adds a slot's next inputs to a pass, as far as they fit."""
        model, query_length = self._model, slot.job.query_length
        room = model.batch_size - sum(len(piece.tokens) for _, piece in plan)
        for index in range(len(slot.outputs), len(slot.inputs)):
            tokens, sequence = slot.inputs[index], len(plan) + 1
            if plan and (room <= 0 or sequence >= model.max_sequences):
                return
            if model.can_split and len(tokens) > model.batch_size:
                if self._may_split(slot, plan):
                    start, end = slot.position, slot.position + room
                    piece = Piece(_SPLIT_SEQUENCE, tokens[start:end], start, end >= len(tokens))
                    plan.append((slot, piece))
                return
            if plan and len(tokens) > room:
                return
            plan.append((slot, Piece(sequence, tokens, query_length=query_length)))
            room -= len(tokens)

    def _may_split(self, slot: _Slot, plan: list[tuple[_Slot, Piece]]) -> bool:
        is_taken = any(piece.sequence == _SPLIT_SEQUENCE for _, piece in plan)
        return bool(slot.position) or not (is_taken or self._is_splitting)

    @property
    def _is_splitting(self) -> bool:
        return any(slot.position for slot in self._slots.values())

    def _commit(self, slot: _Slot, piece: Piece, output: Vectors) -> None:
        if not piece.is_last:
            slot.position += len(piece.tokens)
            return
        slot.tokens_left -= slot.position + len(piece.tokens)
        slot.position = 0
        slot.outputs.append(output)
        if len(slot.outputs) == len(slot.inputs):
            timings = Timings(prompt_seconds=self._parts.clock() - slot.admitted_at)
            vectors = np.concatenate(slot.outputs).astype("<f4", copy=False).tobytes()
            self._metrics.count_embedded(len(slot.inputs), timings)
            self._end(slot, Finished("stop", timings, vectors=vectors))

    def _isolate(self, plan: list[tuple[_Slot, Piece]]) -> None:
        """Finds the cause of output that is not finite, which attention may have spread to other
        inputs. This raises if the model fails a check. Otherwise each job goes on alone."""
        self._model.clear()
        for slot in self._slots.values():
            slot.position = 0
        check_embedder(self._model)
        self._parts.check_embeddings({token for _, piece in plan for token in piece.tokens})
        in_pass = {slot for slot, _ in plan}
        for slot in in_pass:
            slot.is_isolated = True
            if len(in_pass) == 1:
                self._end(slot, _NOT_FINITE)

    def _end(self, slot: _Slot, ending: Ending) -> None:
        if slot.position:
            self._model.clear()
        del self._slots[slot.job.id]
        self._events.append((slot.job.id, ending))


def check_embedder(model: Embedder, name: str = "the model") -> None:
    """Runs a few fixed tokens through a model that has no input under way."""
    count = min(4, model.batch_size, model.longest_input)
    tokens = probe_tokens(model.vocabulary_size, count)
    if not np.isfinite(model.embed([Piece(0, tokens)])[0]).all():
        raise DamagedModelError(
            f"{name} gives output that is not finite: its weights are damaged, or its device fails"
        )


def _refusal_of(job: Job, model: Embedder) -> Failed | None:
    """A gateway checks all of this first. But one bad job must not fail the others in its pass."""
    lengths = job.input_lengths
    if not lengths:
        return Failed("worker_error", "This model embeds or reranks, and cannot generate text.")
    if min(lengths) < 1 or sum(lengths) != len(job.prompt) or job.query_length < 0:
        return Failed("worker_error", "The job has an empty input, or lengths that do not add up.")
    if max(lengths) > model.longest_input:
        counts = f"{max(lengths)} tokens, but the worker's context holds {model.longest_input}"
        return Failed("context_length_exceeded", f"An input has {counts}.")
    if min(job.prompt) < 0 or max(job.prompt) >= model.vocabulary_size:
        return Failed("worker_error", "The job has a token id outside the vocabulary.")
    return None
