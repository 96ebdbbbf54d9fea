"""Times a model's passes at start-up, and keeps the result for the next start.

    costs/HASH.json   {"format": 1, "setup": ..., "seconds": {BATCH_SIZE: SECONDS}}

A file that is missing, damaged, of another format or far from what a pass takes now is replaced.
"""

import logging
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from worker.backend.protocol import Model, Span
from worker.costs import store
from worker.costs.curve import Clock

FORMAT = 1

# Kernels work in tiles, so the curve has steps, and the planner needs every small batch size.
FINE_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 24, 32, 48, 64, 96, 128, 256, 512)
COARSE_SIZES = (1, 2, 4, 8, 16, 64, 256, 512)

_LONGEST_PASS_SECONDS = 0.4
_MEASURING_SECONDS = 2.0
_LONGEST_WAIT_SECONDS = 60.0
_MIN_ROUNDS, _MAX_ROUNDS = 3, 7
# A stored curve is used if a pass is within this factor of it. Live passes correct the rest.
_STALE_FACTOR = 1.5

log = logging.getLogger(__name__)


class _Stored(msgspec.Struct, frozen=True):
    format: int
    setup: str
    seconds: dict[Annotated[int, msgspec.Meta(ge=1)], Annotated[float, msgspec.Meta(gt=0)]]


def measure(model: Model, batch_sizes: Sequence[int], clock: Clock) -> dict[int, float]:
    """Returns the seconds of a pass by batch size, on an empty model. Sizes are interleaved, and
    each gets the mean of its quicker half, since load on the host only ever adds time."""
    _time_pass(model, 1, clock)  # the first pass also pages the weights in
    start = clock()
    times: dict[int, list[float]] = {}
    for size in (count for count in batch_sizes if count <= model.max_batch_size):
        times[size] = [_time_pass(model, size, clock)]
        if size >= 8 and times[size][0] > _LONGEST_PASS_SECONDS:
            break
    for done in range(1, _MAX_ROUNDS):
        if done >= _MIN_ROUNDS and clock() - start > _MEASURING_SECONDS:
            break
        for size, samples in times.items():
            samples.append(_time_pass(model, size, clock))
    return {
        size: statistics.fmean(sorted(samples)[: (len(samples) + 1) // 2])
        for size, samples in times.items()
    }


def calibrate(
    model: Model, batch_sizes: Sequence[int], clock: Clock, folder: Path, setup: str
) -> dict[int, float]:
    """Returns what `measure` does, from `folder` if it can. `setup` is the key of the result."""
    setup = f"{setup}; rows {tuple(batch_sizes)}"  # stored, so the wording is fixed
    with store.measuring_lock(folder, setup, _LONGEST_WAIT_SECONDS) as path:
        stored = store.read(path, _Stored)
        if stored and stored.format == FORMAT and (before := stored.seconds.get(1)):
            now = statistics.median(_time_pass(model, 1, clock) for _ in range(_MIN_ROUNDS))
            if before / _STALE_FACTOR < now < before * _STALE_FACTOR:
                return stored.seconds
        log.info("measuring what a pass costs, which takes a few seconds")
        seconds = measure(model, batch_sizes, clock)
        store.write(path, _Stored(FORMAT, setup, seconds))
    return seconds


def _time_pass(model: Model, size: int, clock: Clock) -> float:
    tokens = [index % model.vocabulary_size for index in range(size)]
    start = clock()
    model.decode([Span(0, 0, tokens, min(size, model.max_outputs))])
    seconds = clock() - start
    model.memory.truncate(0, 0)
    return seconds
