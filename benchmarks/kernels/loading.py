"""Times the loading of a model and its first pass, and takes the process's peak memory."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

from benchmarks.kernels.graph import own_kernels
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span
from worker.config import ModelConfig

# A virtual machine may return freed memory to its host within seconds, and is slow to touch it
# again. So a load is timed after this wait, and once more straight afterwards.
_SETTLING_SECONDS = 10


def run(config: ModelConfig, choices: Sequence[str | None], rounds: int) -> None:
    """Loads in a new process each time. A choice is an instruction set, or None for llama.cpp."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        results = list(pool.map(_load, [(config, choice) for choice in choices] * rounds))
    for index, choice in enumerate(choices):
        first, second, peaks = zip(*results[index :: len(choices)], strict=True)
        print(
            f"{choice or 'llama.cpp':12} into idle memory {_spread(first)}, "
            f"into memory just freed {_spread(second)}, peak {max(peaks) / 1024:,.0f} MiB"
        )


def _spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def _load(case: tuple[ModelConfig, str | None]) -> tuple[float, float, int]:
    config, choice = case
    own_kernels().use(choice)
    time.sleep(_SETTLING_SECONDS)
    return _seconds(config), _seconds(config), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _seconds(config: ModelConfig) -> float:
    start = time.perf_counter()
    with closing(LlamaModel(config)) as model:
        model.decode([Span(0, 0, [0], 1)])
        return time.perf_counter() - start
