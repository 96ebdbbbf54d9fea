"""Runs the real engine over a recording, on a simulated clock."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

from common.protocol.messages import Finished, Job
from worker.backend.head import Head
from worker.backend.protocol import Model, Span
from worker.config import Caching, Drafting
from worker.costs.calibration import COARSE_SIZES, FINE_SIZES, measure_all
from worker.costs.curve import CostCurve, DeviceCosts
from worker.costs.load import micro_batches
from worker.engine.assembly import build_engine
from worker.engine.engine import Engine, EngineParts
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.simulation.gpu import SimulatedGpu
from worker.simulation.head_playback import BlockPlayback, ChainPlayback
from worker.simulation.no_memory import NoMemory
from worker.simulation.playback import (
    MAX_BATCH_SIZE,
    Playback,
    SimulatedClock,
    compact,
    draft_token,
    reply_token,
)
from worker.simulation.traces import HeadRecord, Recording, Rollback, Trace
from worker.slots.slot import WorkerVocabulary
from worker.speculation.heads.headed_model import HeadedModel


class Times(NamedTuple):
    decode: float  # summed over replies, after each one's first token
    total: float


@dataclass(frozen=True)
class Replay:
    recording: Recording
    # The spread of a pass's time, such as 0.15. It misleads the planner as real noise would.
    noise: float = 0.0
    seed: int = field(default=0, kw_only=True)
    # What shapes add to the target's passes and to the draft's, on a simulated GPU.
    gpu: tuple[DeviceCosts, DeviceCosts] | None = field(default=None, kw_only=True)
    plans_for_gpu: bool = field(default=True, kw_only=True)  # or else as for a CPU, to compare
    recalls: bool = field(default=False, kw_only=True)  # drafts from the other traces' replies

    def timing(self, costs: CostCurve) -> Callable[[int], float]:
        """Returns a function from a batch size to the seconds of one such pass."""
        dice, noise = random.Random(self.seed), self.noise
        return lambda size: costs.seconds(size) * dice.lognormvariate(-(noise**2) / 2, noise)

    def run(
        self, drafting: Drafting | None, clients: int, *, with_draft_model: bool = True
    ) -> Times:
        """`with_draft_model` is whether the recording's draft model or head takes part."""
        traces, size = compact(self.recording.traces)
        clock, head = SimulatedClock(), self.recording.head

        def pool(is_target: bool) -> PrefixCache:
            token_at = reply_token if is_target else draft_token
            own = Playback(traces, size, token_at, self._passes(is_target), clock)
            own.memory = NoMemory(*self._rollback(is_target) or ())
            model: Model = own
            sizes = FINE_SIZES if is_target else COARSE_SIZES
            gpu_slots = clients if self.gpu and self.plans_for_gpu else 0
            found = measure_all(model, sizes, clock, gpu_slots)
            if head and with_draft_model and drafting:
                model = HeadedModel(own, self._head(head, own, drafting, clock), clock, clients)
            costs = CostCurve(found.seconds, MAX_BATCH_SIZE, found.device)
            return PrefixCache(KvPool(model, costs, clock))

        parts = EngineParts(
            target=pool(True),
            draft=pool(False) if with_draft_model and not head else None,
            drafting=drafting,
            vocabulary=WorkerVocabulary(lambda _: b"", frozenset()),
            slot_count=clients,
            caching=Caching(is_on=self.recalls),
        )
        return _serve(build_engine(parts), traces, clients, clock)

    def _rollback(self, is_target: bool) -> Rollback | None:
        return self.recording.target_rollback if is_target else self.recording.draft_rollback

    def _passes(self, is_target: bool) -> Callable[[Sequence[Span]], float]:
        """Returns a function from a pass of the target or the drafter to its seconds."""
        true = self.recording.target_costs if is_target else self.recording.draft_costs
        by_size = self.timing(CostCurve(true, MAX_BATCH_SIZE))
        gpu = SimulatedGpu(self.gpu[not is_target]) if self.gpu else None
        head = None if is_target else self.recording.head
        upkeep = CostCurve(head.upkeep_costs, MAX_BATCH_SIZE).seconds if head else None

        def seconds(spans: Sequence[Span]) -> float:
            extra = gpu.surcharge(spans) if gpu else 0.0
            lengths = [len(span.tokens) for span in spans]
            if upkeep:  # a head's tokens that need no logits cost only that
                outputs = sum(span.outputs for span in spans)
                drafts = by_size(outputs) - upkeep(outputs) if outputs else 0.0
                return drafts + upkeep(sum(lengths)) + extra
            sizes = micro_batches(lengths) if self._rollback(is_target) else [sum(lengths)]
            return sum(map(by_size, sizes)) + extra

        return seconds

    def _head(
        self, head: HeadRecord, target: Playback, drafting: Drafting, clock: SimulatedClock
    ) -> Head:
        seconds = self._passes(is_target=False)

        def run(spans: Sequence[Span]) -> None:
            clock.now += seconds(spans)

        kind = BlockPlayback if head.is_block else ChainPlayback
        return kind(target, min(head.max_length, drafting.max_length), run)


def _serve(engine: Engine, traces: Sequence[Trace], clients: int, clock: SimulatedClock) -> Times:
    """Each repeat of a prompt has a new cache scope, so that none recalls its own reply."""
    repeats = Counter[tuple[int, ...]]()
    waiting = list(enumerate(islice(cycle(traces), max(2 * len(traces), 3 * clients))))[::-1]
    start, decode, running = clock.now, 0.0, 0
    while waiting or running:
        while waiting and running < clients:
            number, trace = waiting.pop()
            repeats[prompt := tuple(trace.prompt[1:])] += 1  # `compact` has replaced the first
            scope, length = str(repeats[prompt]), len(trace.reply)
            engine.admit(
                Job(id=str(number), prompt=trace.prompt, max_tokens=length, cache_scope=scope)
            )
            running += 1
        engine.step()
        for _, event in engine.take_events():
            if isinstance(event, Finished):
                decode, running = decode + event.timings.decode_seconds, running - 1
    return Times(decode, clock.now - start)
