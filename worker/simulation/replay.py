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
from worker.engine.engine import Engine
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.simulation.playback import MAX_BATCH_SIZE, Playback, SimulatedClock, compact
from worker.simulation.traces import Recording, Trace
from worker.slots.slot import WorkerVocabulary
from worker.speculation.speculator import Speculator


class Times(NamedTuple):
    decode: float  # summed over replies, after each one's first token
    total: float


@dataclass(frozen=True)
class Replay:
    recording: Recording
    # The spread of a pass's time, such as 0.15. It misleads the planner as it would in earnest.
    noise: float = 0.0
    seed: int = field(default=0, kw_only=True)

    def timing(self, costs: CostCurve) -> Callable[[int], float]:
        """The seconds of one model's passes, by their rows."""
        dice, noise = random.Random(self.seed), self.noise
        return lambda rows: costs.seconds(rows) * dice.lognormvariate(-(noise**2) / 2, noise)

    def run(
        self, drafting: Drafting | None, clients: int, *, with_draft_model: bool = True
    ) -> Times:
        traces, size = compact(self.recording.traces)
        clock = SimulatedClock()

        def pool(is_target: bool) -> PrefixCache:
            true = self.recording.target_costs if is_target else self.recording.draft_costs
            answer = _reply if is_target else _guess
            model = Playback(
                traces, size, answer, self.timing(CostCurve(true, MAX_BATCH_SIZE)), clock
            )
            measured = measure(model, FINE_SIZES if is_target else COARSE_SIZES, clock)
            return PrefixCache(KvPool(model, CostCurve(measured, MAX_BATCH_SIZE), clock))

        target, draft = pool(True), pool(False) if with_draft_model else None
        engine = Engine(
            target=target,
            speculator=Speculator(drafting, target.pool, draft) if drafting else None,
            vocabulary=WorkerVocabulary(lambda _: b"", frozenset()),
            slot_count=clients,
            clock=clock,
        )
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


def _reply(trace: Trace, position: int) -> tuple[int, float]:
    return trace.reply[position], 1.0


def _guess(trace: Trace, position: int) -> tuple[int, float]:
    return trace.guesses[position]
