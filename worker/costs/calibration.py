"""Times a model's passes at start-up, and keeps the result for the next start.

    costs/HASH.json   {"format": 2, "setup": ..., "seconds": {BATCH_SIZE: SECONDS}, "device": ...}

`device` is null on a CPU. Format 1 lacks it: such a file's curve is used, and on a GPU the rest is
measured and added. A file that is missing, damaged, of another format, cut short or far from what a
pass takes now is replaced.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from worker.backend.protocol import Model
from worker.costs import gpu, store
from worker.costs.curve import Clock, DeviceCosts
from worker.costs.timing import MIN_ROUNDS, rounds, time_pass, usual

FORMAT = 2

# Kernels work in tiles, so the curve has steps, and the planner needs every small batch size.
FINE_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 24, 32, 48, 64, 96, 128, 256, 512)
COARSE_SIZES = (1, 2, 4, 8, 16, 64, 256, 512)

_LONGEST_PASS_SECONDS = 0.4
_LONGEST_WAIT_SECONDS = 60.0
# A stored curve is used if a pass is within this factor of it. Live passes correct the rest.
_STALE_FACTOR = 1.5

log = logging.getLogger(__name__)


class Measurement(NamedTuple):
    seconds: dict[int, float]  # of a pass with a new shape, by batch size
    device: DeviceCosts | None = None


class _Stored(msgspec.Struct, frozen=True):
    format: int
    setup: str
    seconds: dict[Annotated[int, msgspec.Meta(ge=1)], Annotated[float, msgspec.Meta(gt=0)]]
    device: DeviceCosts | None = None


def measure(model: Model, batch_sizes: Sequence[int], clock: Clock) -> dict[int, float]:
    """Returns the seconds of a pass by batch size, on an empty model. It ends at the first size
    that is slow, unless that proves to have been a stall, as when kernels compile on first use."""
    time_pass(model, 1, clock)  # the first pass also pages the weights in
    seconds: dict[int, float] = {}
    while sizes := _still_to_measure(seconds, batch_sizes, model):
        seconds |= _measure_until_slow(model, sizes, clock)
    return seconds


def measure_all(
    model: Model, batch_sizes: Sequence[int], clock: Clock, gpu_slots: int = 0
) -> Measurement:
    """`gpu_slots` is the number of slots if any part of the model is on a GPU, and otherwise 0."""
    return _with_device(model, measure(model, batch_sizes, clock), clock, gpu_slots)


def calibrate(
    model: Model,
    batch_sizes: Sequence[int],
    clock: Clock,
    folder: Path,
    setup: str,
    gpu_slots: int = 0,
) -> Measurement:
    """Returns what `measure_all` does, from `folder` if it can. `setup` is the result's key."""
    setup = f"{setup}; rows {tuple(batch_sizes)}"  # stored, so the wording is fixed
    with store.measuring_lock(folder, setup, _LONGEST_WAIT_SECONDS) as path:
        stored = store.read(path, _Stored)
        if stored and not _is_usable(stored, model, batch_sizes, clock):
            stored = None
        if stored and (stored.device or not gpu_slots):
            return Measurement(stored.seconds, stored.device)
        log.info("measuring what a pass costs, which takes a few seconds")
        seconds = stored.seconds if stored else measure(model, batch_sizes, clock)
        measured = _with_device(model, seconds, clock, gpu_slots)
        store.write(path, _Stored(FORMAT, setup, *measured))
    return measured


def _with_device(model: Model, seconds: dict[int, float], clock: Clock, slots: int) -> Measurement:
    if not slots:
        return Measurement(seconds)
    seconds = gpu.extend(model, seconds, clock)
    return Measurement(seconds, gpu.measure_device(model, seconds, clock, slots))


def _measure_until_slow(model: Model, sizes: Sequence[int], clock: Clock) -> dict[int, float]:
    """Sizes are interleaved, so that each pass has a new shape and all meet the same load."""
    times: dict[int, list[float]] = {size: [] for size in sizes}
    for done in rounds(clock):
        for size, samples in times.items():
            samples.append(time_pass(model, size, clock))
            if not done and size >= 8 and samples[0] > _LONGEST_PASS_SECONDS:
                samples.append(time_pass(model, size, clock))  # the first may have compiled kernels
                if min(samples) > _LONGEST_PASS_SECONDS:
                    break
        times = {size: samples for size, samples in times.items() if samples}
    return {size: usual(samples) for size, samples in times.items()}


def _still_to_measure(
    seconds: Mapping[int, float], batch_sizes: Sequence[int], model: Model
) -> list[int]:
    """Returns the sizes past the end of a curve, unless it ends with a pass that is slow."""
    last = max(seconds, default=0)
    if last >= 8 and seconds[last] > _LONGEST_PASS_SECONDS / 2:
        return []
    return [size for size in batch_sizes if last < size <= model.max_batch_size]


def _is_usable(stored: _Stored, model: Model, batch_sizes: Sequence[int], clock: Clock) -> bool:
    seconds = stored.seconds
    if stored.format not in (1, FORMAT) or 1 not in seconds:
        return False
    if _still_to_measure(seconds, batch_sizes, model):
        return False
    # The first of these passes may compile kernels, and on a GPU the last is a replay.
    now = min(time_pass(model, 1, clock) for _ in range(MIN_ROUNDS))
    replayed = seconds[1] - (stored.device.replay_saving if stored.device else 0.0)
    return replayed / _STALE_FACTOR < now < seconds[1] * _STALE_FACTOR
