"""Replays a recording under each way of speculating, and prints the speed-ups over none."""

import argparse
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.replay.models import (
    GPU_DRAFT,
    GPU_TARGET,
    MAX_ROWS,
    Device,
    SimulatedClock,
    TraceModel,
    compact,
)
from benchmarks.replay.traces import Recording, Trace
from common.messages import Finished, Job
from worker.calibration import COARSE_ROWS, FINE_ROWS, measure
from worker.config import Drafting, Speculate
from worker.costs import CostCurve
from worker.engine import Engine
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.slot import Lexicon
from worker.speculation.lookup import Source
from worker.speculation.speculator import Speculator

_DRAFT_MAX = 16
_FIXED_LENGTHS = (1, 2, 3, 4, 5, 7, 11, 15)


class Times(NamedTuple):
    decode: float  # summed over replies, after each one's first token
    total: float


@dataclass(frozen=True)
class Replay:
    recording: Recording
    device: Device

    def run(self, speculate: Speculate, clients: int, *, with_draft_model: bool = True) -> Times:
        traces, size = compact(self.recording.traces)
        clock = SimulatedClock()

        def pool(is_target: bool) -> PrefixCache:
            true = self.recording.target_costs if is_target else self.recording.draft_costs
            answer = _reply if is_target else _guess
            model = TraceModel(traces, size, answer, CostCurve(true, MAX_ROWS), clock, self.device)
            measured = measure(model, FINE_ROWS if is_target else COARSE_ROWS, clock)
            return PrefixCache(KvPool(model, CostCurve(measured, MAX_ROWS), clock))

        target, draft = pool(True), pool(False) if with_draft_model else None
        drafting = _drafting(speculate)
        engine = Engine(
            target=target,
            speculator=Speculator(drafting, target.pool, draft) if drafting else None,
            lexicon=Lexicon(lambda _: b"", frozenset()),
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

    def ceiling(self) -> float:
        """The decoding speed-up, for one client, of a planner that knows which guesses will be
        right, and whose draft model reads for free."""
        target = CostCurve(self.recording.target_costs, MAX_ROWS)
        draft_step = self.recording.draft_costs[1]
        traces = self.recording.traces
        plain = sum(len(trace.reply) - 1 for trace in traces) * target.seconds(1)
        return plain / sum(_least_seconds(trace, target, draft_step) for trace in traces)


def _drafting(speculate: Speculate) -> Drafting | None:
    if isinstance(speculate, int):
        return Drafting(longest=speculate, is_fixed=True)
    return Drafting(longest=_DRAFT_MAX) if speculate == "auto" else None


def _reply(trace: Trace, position: int) -> tuple[int, float]:
    return trace.reply[position], 1.0


def _guess(trace: Trace, position: int) -> tuple[int, float]:
    return trace.guesses[position]


def _least_seconds(trace: Trace, target: CostCurve, draft_step: float) -> float:
    text = list(trace.prompt)
    source, prices = Source(text, text, "lookup"), []
    for token, (guess, _) in zip(trace.reply, trace.guesses, strict=True):
        match = source.find([])
        is_free = match.strength and text[match.position] == token
        prices.append(0.0 if is_free else draft_step if guess == token else float("inf"))
        text.append(token)
    count = len(trace.reply)
    to_go = [0.0] * (count + 1)  # from having this many tokens
    for known in reversed(range(1, count)):
        to_go[known] = min(
            sum(prices[known : known + rows - 1]) + target.seconds(rows) + to_go[known + rows]
            for rows in range(1, min(_DRAFT_MAX + 1, count - known) + 1)
        )
    return to_go[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[1])
    parser.add_argument("--noise", type=float, default=0.0, help="of a pass's time, such as 0.15")
    parser.add_argument(
        "--reshaping", type=float, default=0.0, help="a new shape's cost, in passes of one row"
    )
    parser.add_argument("--gpu", action="store_true", help="use invented, GPU-shaped cost curves")
    arguments = parser.parse_args()
    recording = msgspec.json.decode(arguments.recording.read_bytes(), type=Recording)
    if arguments.gpu:
        recording = Recording(recording.traces, GPU_TARGET, GPU_DRAFT)
    replay = Replay(recording, Device(arguments.noise, arguments.reshaping))

    print("Simulated speed-up: of decoding for one client, and in total for more.")
    for clients in arguments.clients:
        runs = {f"fixed {length}": replay.run(length, clients) for length in _FIXED_LENGTHS}
        runs["lookup alone"] = replay.run("auto", clients, with_draft_model=False)
        runs["auto"] = replay.run("auto", clients)
        plain, figure = replay.run("off", clients), 0 if clients == 1 else 1
        cells = [f"{name} {plain[figure] / times[figure]:.2f}" for name, times in runs.items()]
        if clients == 1:
            cells.append(f"ceiling {replay.ceiling():.2f}")
        print(f"{clients:3} clients: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
