"""Compares `auto` with the best fixed length, for invented trained heads on simulated devices."""

import argparse
import random
from functools import cache
from itertools import product
from typing import NamedTuple

from benchmarks.replay.gpus import BOTH
from benchmarks.replay.simulate import GPU_TARGET, drafting_for
from worker.config import Speculate
from worker.simulation.replay import Replay
from worker.simulation.traces import HeadRecord, Recording, Trace

# The shape of a 1.7B model's passes on two cores: flat up to 4 tokens, and then about linear.
CPU_TARGET = {1: 0.075, 4: 0.078, 8: 0.113, 16: 0.189, 32: 0.316, 512: 5.0}
# Each has the target's costs, what shapes add to them, and what launching a head's pass takes.
DEVICES = {
    "cpu": (CPU_TARGET, None, 0.0),
    "gpu": (GPU_TARGET, None, 0.0002),
    "gpu-shapes": (GPU_TARGET, BOTH, 0.0002),
}
# Shares of a target pass, for a draft and for upkeep. A chain head is one layer of 24 and the
# output layer. A block head has five layers, and its upkeep only projects states into their KV.
HEADS = {"chain": (0.10, 0.04), "block": (0.26, 0.04)}
_BLOCK_LENGTH = 15
_LENGTHS = 1, 2, 3, 5, 7, 11, 15
_PROMPT_TOKENS, _MIN_REPLIES = 16, 8


class Comparison(NamedTuple):
    best_length: int
    over_best: float  # the speed of `auto`, over that of the best length
    over_off: float


def invented_replay(
    device: str, head: str, acceptance: float, slots: int, *, tokens: int, is_informed: bool = False
) -> Replay:
    """No token repeats, so lookup cannot help. Unless the head `is_informed`, its confidence says
    nothing of which tokens are right, and then nothing can do much better than a fixed length."""
    rng, traces = random.Random(0), []
    for _ in range(max(slots, _MIN_REPLIES)):
        length = _PROMPT_TOKENS + rng.randint(tokens // 2, 3 * tokens // 2)
        text = rng.sample(range(1000, 1000 + _PROMPT_TOKENS + 2 * tokens), length)
        reply, drafted = text[_PROMPT_TOKENS:], []
        for token in reply:
            chance = (
                rng.betavariate(2 * acceptance, 2 - 2 * acceptance) if is_informed else acceptance
            )
            drafted.append((token if rng.random() < chance else 7, chance))
        traces.append(Trace(text[:_PROMPT_TOKENS], reply, drafted))
    target, shapes, launch = DEVICES[device]
    drafts, upkeep = ({n: launch + share * s for n, s in target.items()} for share in HEADS[head])
    record = HeadRecord(head == "block", _BLOCK_LENGTH, upkeep)
    return Replay(Recording(traces, target, drafts, head=record), gpu=shapes)


def compare(replay: Replay, slots: int) -> Comparison:
    """Finds the best length by climbing, from one that is usual for so many slots."""

    @cache
    def seconds(speculate: Speculate) -> float:
        return replay.run(drafting_for(speculate), slots).total

    index, last = 2 if slots < 16 else 0, None
    while index != last:
        near = range(max(index - 1, 0), min(index + 2, len(_LENGTHS)))
        index, last = min(near, key=lambda each: seconds(_LENGTHS[each])), index
    best = _LENGTHS[index]
    return Comparison(best, seconds(best) / seconds("auto"), seconds("off") / seconds("auto"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", choices=DEVICES, default=list(DEVICES))
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--acceptance", type=float, nargs="+", default=[0.5, 0.7, 0.9])
    parser.add_argument("--slots", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--tokens", type=int, default=64, help="of a reply, on average")
    parser.add_argument("--informed", action="store_true", help="confidences predict acceptance")
    arguments = parser.parse_args()
    print(f"Simulated speed of auto over the best (length) and over off; {arguments.slots} slots.")
    for device, head, acceptance in product(
        arguments.devices, arguments.heads, arguments.acceptance
    ):
        options = {"tokens": arguments.tokens, "is_informed": arguments.informed}
        results = (
            compare(invented_replay(device, head, acceptance, slots, **options), slots)
            for slots in arguments.slots
        )
        cells = (f"{best:.2f} ({length:2}) {off:.2f}" for length, best, off in results)
        print(f"{device:10} {head} {acceptance:.2f}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
