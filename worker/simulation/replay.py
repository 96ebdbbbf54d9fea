"""Runs the real engine over a recording, on a simulated clock."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

from common.protocol.messages import Finished, Job
from worker.backend.protocol import Span
from worker.config import Drafting
from worker.costs.calibration import COARSE_SIZES, FINE_SIZES, measure_all
from worker.costs.curve import CostCurve, DeviceCosts
from worker.costs.load import micro_batches
from worker.engine.assembly import build_engine
from worker.engine.engine import EngineParts
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.simulation.gpu import SimulatedGpu
from worker.simulation.no_memory import NoMemory
from worker.simulation.playback import MAX_BATCH_SIZE, Playback, SimulatedClock, compact
from worker.simulation.traces import Recording, Trace
from worker.slots.slot import WorkerVocabulary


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

    def timing(self, costs: CostCurve) -> Callable[[int], float]:
        """Returns a function from a batch size to the seconds of one such pass."""
        dice, noise = random.Random(self.seed), self.noise
        return lambda size: costs.seconds(size) * dice.lognormvariate(-(noise**2) / 2, noise)

    def run(
        self, drafting: Drafting | None, clients: int, *, with_draft_model: bool = True
    ) -> Times:
        traces, size = compact(self.recording.traces)
        clock = SimulatedClock()

        def pool(is_target: bool) -> PrefixCache:
            true = self.recording.target_costs if is_target else self.recording.draft_costs
            token_at = _reply_token if is_target else _draft_token
            by_size = self.timing(CostCurve(true, MAX_BATCH_SIZE))
            rollback = (
                self.recording.target_rollback if is_target else self.recording.draft_rollback
            )
            gpu = SimulatedGpu(self.gpu[not is_target]) if self.gpu else None

            def seconds(spans: Sequence[Span]) -> float:
                extra = gpu.surcharge(spans) if gpu else 0.0
                lengths = [len(span.tokens) for span in spans]
                sizes = micro_batches(lengths) if rollback else [sum(lengths)]
                return sum(map(by_size, sizes)) + extra

            model = Playback(traces, size, token_at, seconds, clock)
            model.memory = NoMemory(*rollback or ())
            sizes = FINE_SIZES if is_target else COARSE_SIZES
            found = measure_all(model, sizes, clock, clients if gpu and self.plans_for_gpu else 0)
            costs = CostCurve(found.seconds, MAX_BATCH_SIZE, found.device)
            return PrefixCache(KvPool(model, costs, clock))

        parts = EngineParts(
            target=pool(True),
            draft=pool(False) if with_draft_model else None,
            drafting=drafting,
            vocabulary=WorkerVocabulary(lambda _: b"", frozenset()),
            slot_count=clients,
        )
        engine = build_engine(parts)
        waiting = list(enumerate(islice(cycle(traces), max(2 * len(traces), 3 * clients))))[::-1]
        start, decode, running = clock.now, 0.0, 0
        while waiting or running:
            while waiting and running < clients:
                number, trace = waiting.pop()
                engine.admit(Job(id=str(number), prompt=trace.prompt, max_tokens=len(trace.reply)))
                running += 1
            engine.step()
            for _, event in engine.take_events():
                if isinstance(event, Finished):
                    decode, running = decode + event.timings.decode_seconds, running - 1
        return Times(decode, clock.now - start)


def _reply_token(trace: Trace, position: int) -> tuple[int, float]:
    return trace.reply[position], 1.0


def _draft_token(trace: Trace, position: int) -> tuple[int, float]:
    return trace.drafted[position]
