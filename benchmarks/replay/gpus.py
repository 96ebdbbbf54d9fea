"""Prints what planning for a GPU gains over planning as for a CPU, on invented GPUs and replies."""

import argparse
import random
from dataclasses import replace

from benchmarks.replay.simulate import GPU_DRAFT, GPU_TARGET, drafting_for
from worker.costs.curve import DeviceCosts
from worker.simulation.replay import Replay
from worker.simulation.traces import Recording, Trace

# A new shape adds 2 ms to the target's 6 and 1.2 ms to the draft's 1.2. A capture adds a half more.
REPLAYS = DeviceCosts(0.002, 0.003), DeviceCosts(0.0012, 0.0018)
SLICES = DeviceCosts(per_foreign_cell=2e-8), DeviceCosts(per_foreign_cell=4e-9)
BOTH = DeviceCosts(0.002, 0.003, 2e-8), DeviceCosts(0.0012, 0.0018, 4e-9)
NEITHER = DeviceCosts(), DeviceCosts()
# Experts in host memory: the CPU computes small batches, and from 32 tokens they are all copied.
HOST_EXPERTS = {1: 0.04, 8: 0.15, 31: 0.55, 32: 1.5, 512: 1.9}


def invented_traces(count: int, prompt: int, reply: int, seed: int = 0) -> list[Trace]:
    """A fifth of each reply copies its prompt. The draft is right as often as it is confident."""
    rng, traces = random.Random(seed), []
    for _ in range(count):
        source = [rng.randrange(1000, 3000) for _ in range(prompt)]
        text: list[int] = []
        while len(text) < reply:
            start = rng.randrange(prompt)
            text += (
                source[start : start + 10] if rng.random() < 0.025 else [rng.randrange(1000, 3000)]
            )
        confidences = [rng.betavariate(1.5, 0.5) for _ in text]
        drafted = [
            (t if rng.random() < c else 7, c) for t, c in zip(text, confidences, strict=True)
        ]
        traces.append(Trace(source, text[:reply], drafted[:reply]))
    return traces


def speedup(replay: Replay, clients: int, *, with_draft_model: bool = True) -> float:
    as_cpu, as_gpu = (
        each.run(drafting_for("auto"), clients, with_draft_model=with_draft_model).total
        for each in (replace(replay, plans_for_gpu=False), replay)
    )
    return as_cpu / as_gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 8, 32])
    parser.add_argument("--noise", type=float, default=0.02, help="of a pass's time")
    arguments = parser.parse_args()
    chat = Recording(invented_traces(4, 400, 400), GPU_TARGET, GPU_DRAFT)
    documents = Recording(invented_traces(2, 4000, 64), HOST_EXPERTS, GPU_DRAFT)
    cases = [
        ("replays", chat, REPLAYS, True),
        ("replays, lookup alone", chat, REPLAYS, False),
        ("slices", chat, SLICES, True),
        ("both", chat, BOTH, True),
        ("neither", chat, NEITHER, True),
        ("experts in host memory", documents, NEITHER, False),
    ]
    print(f"Simulated speed-up in total, for {arguments.clients} clients.")
    for name, recording, gpu, has_draft in cases:
        replay = Replay(recording, arguments.noise, gpu=gpu)
        gains = (speedup(replay, n, with_draft_model=has_draft) for n in arguments.clients)
        print(f"{name:24}", *(f"{gain:.2f}" for gain in gains), flush=True)


if __name__ == "__main__":
    main()
