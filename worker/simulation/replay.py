"""Runs the real engine over a recording, on a simulated clock."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

from common.protocol.messages import Finished, Job
from worker.config import Drafting
from worker.costs.calibration import COARSE_SIZES, FINE_SIZES, measure
from worker.costs.curve import CostCurve
from worker.engine.assembly import build_engine
from worker.engine.engine import EngineParts
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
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
            model = Playback(
                traces, size, token_at, self.timing(CostCurve(true, MAX_BATCH_SIZE)), clock
            )
            measured = measure(model, FINE_SIZES if is_target else COARSE_SIZES, clock)
            return PrefixCache(KvPool(model, CostCurve(measured, MAX_BATCH_SIZE), clock))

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
