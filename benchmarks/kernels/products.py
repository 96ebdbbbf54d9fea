"""Times matrix products on more weights than any cache holds. Paceline's kernels, llama.cpp's and
the loops that measure the limits are interleaved, so drift in the machine affects all alike."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from gguf import GGMLQuantizationType

from benchmarks.kernels.graph import Graph, own_kernels, random_weights
from benchmarks.kernels.limits import Limits

TYPES = ("Q8_0", "Q4_0", "Q5_0", "Q5_1", "MXFP4", "Q4_K", "Q5_K", "Q6_K")
_ROWS, _COLUMNS = 4096, 2048
_BYTES = 2**29
_ROUNDS = 5
# llama.cpp's kernels get fewer matrices above this batch size, where all would take seconds.
_MAX_STOCK_TOKENS = 8


def run(types: Sequence[str], tokens: Sequence[int], instruction_set: str, threads: int) -> None:
    limits = Limits(instruction_set, threads, 2 * _BYTES)
    print(f"{instruction_set}, {threads} threads. GB/s and G multiply-adds/s, with their limits:")
    print("type   tokens    GB/s  limit  share    GMAC/s  limit  share   over llama.cpp")
    for name in types:
        with closing(Graph()) as graph:
            _run_type(graph, GGMLQuantizationType[name], tokens, instruction_set, threads, limits)


def _run_type(
    graph: Graph,
    kind: GGMLQuantizationType,
    token_counts: Sequence[int],
    instruction_set: str,
    threads: int,
    limits: Limits,
) -> None:
    data = np.tile(random_weights(kind, (_ROWS // 16, _COLUMNS)), (16, 1))
    matrices = {}
    for choice in (None, instruction_set):
        own_kernels().use(choice)
        matrices[choice] = [graph.weights(data, kind) for _ in range(_BYTES // data.nbytes)]
    passes = {}
    for count in token_counts:
        tokens = graph.tensor(np.random.default_rng(0).random((count, _COLUMNS), np.float32))
        for choice, weights in matrices.items():
            step = 1 if choice else max(count // _MAX_STOCK_TOKENS, 1)
            products = [graph.apply("mul_mat", each, tokens) for each in weights[::step]]
            passes[count, choice] = graph.build(*products), len(products)

    seconds, memory, arithmetic = defaultdict(list), [], []
    for _ in range(_ROUNDS):
        memory.append(limits.bytes_a_second())
        arithmetic.append(limits.multiply_adds_a_second())
        for key, (built, products_in_it) in passes.items():
            start = time.perf_counter()
            graph.run(built, threads)
            seconds[key].append((time.perf_counter() - start) / products_in_it)
    for count in token_counts:
        ours, stock = (statistics.median(seconds[count, each]) for each in (instruction_set, None))
        print(
            f"{kind.name:6} {count:6}",
            _beside(data.nbytes / ours, statistics.median(memory)),
            " " + _beside(count * _ROWS * _COLUMNS / ours, statistics.median(arithmetic)),
            f"{stock / ours:15.2f}x",
            flush=True,
        )


def _beside(rate: float, limit: float) -> str:
    return f"{rate / 1e9:7.1f} {limit / 1e9:6.0f} {rate / limit:6.0%} "
