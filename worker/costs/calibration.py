"""Times a model's passes at start-up, and keeps the result for the next start.

    costs/HASH.json   {"format": 1, "setup": ..., "seconds": {ROWS: SECONDS}}

The files are only a shortcut: one that is missing, damaged, of another format or far from what a
pass takes now is measured again and replaced.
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

# Kernels work in tiles, so the curve has steps, and a planner needs the small counts one by one.
FINE_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 24, 32, 48, 64, 96, 128, 256, 512)
COARSE_SIZES = (1, 2, 4, 8, 16, 64, 256, 512)

_LONGEST_PASS_SECONDS = 0.4
_MEASURING_SECONDS = 2.0
_LONGEST_WAIT_SECONDS = 60.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 7
# A kept curve is used while a pass is within this factor of it. Live passes correct the rest.
_STALE_FACTOR = 1.5

log = logging.getLogger(__name__)


class _Kept(msgspec.Struct, frozen=True):
    format: int
    setup: str
    seconds: dict[Annotated[int, msgspec.Meta(ge=1)], Annotated[float, msgspec.Meta(gt=0)]]


def measure(model: Model, batch_sizes: Sequence[int], clock: Clock) -> dict[int, float]:
    """Seconds by rows, on an empty model. Sizes take turns, and each keeps the mean of its quicker
    half, since a busy moment on the host only ever adds time."""
    _time_pass(model, 1, clock)  # the first pass also pages the weights in
    start = clock()
    times: dict[int, list[float]] = {}
    for rows in (count for count in batch_sizes if count <= model.max_batch_size):
        times[rows] = [_time_pass(model, rows, clock)]
        if rows >= 8 and times[rows][0] > _LONGEST_PASS_SECONDS:
            break
    for done in range(1, _MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and clock() - start > _MEASURING_SECONDS:
            break
        for rows, samples in times.items():
            samples.append(_time_pass(model, rows, clock))
    return {
        rows: statistics.fmean(sorted(samples)[: (len(samples) + 1) // 2])
        for rows, samples in times.items()
    }


def calibrate(
    model: Model, batch_sizes: Sequence[int], clock: Clock, folder: Path, setup: str
) -> dict[int, float]:
    """`measure`, unless `folder` has its result. `setup` names all that the result depends on."""
    setup = f"{setup}; rows {tuple(batch_sizes)}"
    with store.turn_to_measure(folder, setup, _LONGEST_WAIT_SECONDS) as path:
        if kept := _read(path):
            now = statistics.median(_time_pass(model, 1, clock) for _ in range(_LEAST_ROUNDS))
            if kept[1] / _STALE_FACTOR < now < kept[1] * _STALE_FACTOR:
                return kept
        log.info("measuring what a pass costs, which takes a few seconds")
        seconds = measure(model, batch_sizes, clock)
        store.write(path, _Kept(FORMAT, setup, seconds))
    return seconds


def _time_pass(model: Model, rows: int, clock: Clock) -> float:
    tokens = [row % model.vocabulary_size for row in range(rows)]
    start = clock()
    model.decode([Span(0, 0, tokens, min(rows, model.max_outputs))])
    seconds = clock() - start
    model.memory.truncate(0, 0)
    return seconds


def _read(path: Path) -> dict[int, float] | None:
    kept = store.read(path, _Kept)
    return kept.seconds if kept and kept.format == FORMAT and 1 in kept.seconds else None
