"""Replays a recording under each way of speculating, and prints the speed-ups over none."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from worker.config import Drafting, Speculate
from worker.costs.curve import CostCurve
from worker.simulation.playback import MAX_BATCH_SIZE
from worker.simulation.replay import Replay
from worker.simulation.traces import Recording, Trace
from worker.speculation.drafters.ngram import Source

_DRAFT_MAX = 16
# An invented GPU: a pass is nearly flat up to 32 tokens, and then rises. No GPU was measured.
GPU_TARGET = {1: 0.0060, 32: 0.0070, 64: 0.0100, 512: 0.0600}
GPU_DRAFT = {1: 0.0012, 64: 0.0016, 512: 0.0080}
_FIXED_LENGTHS = (1, 2, 3, 4, 5, 7, 11, 15)


@dataclass(frozen=True)
class UnsteadyReplay(Replay):
    """Its passes also pay for a change of shape."""

    reshaping: float = 0.0  # as a share of a pass of one token

    def timing(self, costs: CostCurve) -> Callable[[int], float]:
        noisy, last_size = super().timing(costs), 0

        def seconds(size: int) -> float:
            nonlocal last_size
            extra = self.reshaping * costs.seconds(1) if size != last_size else 0.0
            last_size = size
            return noisy(size) * (1 + extra / costs.seconds(size))

        return seconds


def ceiling(recording: Recording) -> float:
    """Returns the decoding speed-up, for one client, of a planner that knows which draft tokens
    will be right, and whose draft model prefills for free."""
    target = CostCurve(recording.target_costs, MAX_BATCH_SIZE)
    draft_step = recording.draft_costs[1]
    traces = recording.traces
    plain = sum(len(trace.reply) - 1 for trace in traces) * target.seconds(1)
    return plain / sum(_least_seconds(trace, target, draft_step) for trace in traces)


def drafting_for(speculate: Speculate) -> Drafting | None:
    if isinstance(speculate, int):
        return Drafting(max_length=speculate, is_fixed=True)
    return Drafting(max_length=_DRAFT_MAX) if speculate == "auto" else None


def _least_seconds(trace: Trace, target: CostCurve, draft_step: float) -> float:
    text = list(trace.prompt)
    source, prices = Source(text, text, "lookup"), []
    for token, (drafted, _) in zip(trace.reply, trace.drafted, strict=True):
        match = source.find([])
        is_free = match.strength and text[match.position] == token
        prices.append(0.0 if is_free else draft_step if drafted == token else float("inf"))
        text.append(token)
    count = len(trace.reply)
    to_go = [0.0] * (count + 1)  # from having this many tokens
    for known in reversed(range(1, count)):
        to_go[known] = min(
            sum(prices[known : known + size - 1]) + target.seconds(size) + to_go[known + size]
            for size in range(1, min(_DRAFT_MAX + 1, count - known) + 1)
        )
    return to_go[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[1])
    parser.add_argument("--noise", type=float, default=0.0, help="of a pass's time, such as 0.15")
    parser.add_argument(
        "--reshaping", type=float, default=0.0, help="a new shape's cost, in passes of one token"
    )
    parser.add_argument("--gpu", action="store_true", help="use invented, GPU-shaped cost curves")
    arguments = parser.parse_args()
    recording = msgspec.json.decode(arguments.recording.read_bytes(), type=Recording)
    if arguments.gpu:
        recording = msgspec.structs.replace(
            recording, target_costs=GPU_TARGET, draft_costs=GPU_DRAFT
        )
    replay = UnsteadyReplay(recording, arguments.noise, arguments.reshaping)

    print("Simulated speed-up: of decoding for one client, and in total for more.")
    for clients in arguments.clients:
        runs = {
            f"fixed {length}": replay.run(drafting_for(length), clients)
            for length in _FIXED_LENGTHS
        }
        runs["lookup alone"] = replay.run(drafting_for("auto"), clients, with_draft_model=False)
        runs["auto"] = replay.run(drafting_for("auto"), clients)
        plain, figure = replay.run(drafting_for("off"), clients), 0 if clients == 1 else 1
        cells = [f"{name} {plain[figure] / times[figure]:.2f}" for name, times in runs.items()]
        if clients == 1:
            cells.append(f"ceiling {ceiling(recording):.2f}")
        print(f"{clients:3} clients: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
