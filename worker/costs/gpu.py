"""Measures what a GPU's pass costs beyond its batch size.

llama.cpp builds a graph for each new shape of batch, and keeps only the last. CUDA captures the
kernel launches on a shape's first repeat, and replays them from the second. A model that is partly
in host memory has its weights copied to the GPU for each large batch.
"""

import statistics
from collections.abc import Mapping, Sequence

from worker.backend.protocol import Model, Span
from worker.costs.curve import Clock, DeviceCosts
from worker.costs.load import Load
from worker.costs.timing import MIN_ROUNDS, MIN_TIMED_BYTES, rounds, time_pass, time_spans, usual

# llama.cpp copies host weights to the GPU for batches of this size or more.
_OFFLOAD_SIZE = 32
_LARGE_SIZES = (_OFFLOAD_SIZE, 64, 256, 512, 1024, 2048)
# After a pass this long, larger ones are timed only while a token's cost still falls to this share.
_LONG_PASS_SECONDS, _FALLING = 2.0, 0.7
# A difference counts only if it is this share of a pass.
_MIN_SAVING, _MIN_SURCHARGE = 0.05, 0.02
# Unequal spans are timed on so many sequences of this length, or what this time can prefill.
_SEQUENCES, _CONTEXT, _PREFILL_SECONDS = 8, 512, 1.0
_SPAN = 4
# A copy is timed for a sequence of so many runs of so many cells. A quicker run is not counted.
_RUNS, _RUN_CELLS, _MIN_RUN_SECONDS = 8, 8, 1e-4


def extend(model: Model, seconds: Mapping[int, float], clock: Clock) -> dict[int, float]:
    """Returns a curve that goes on to the largest batch. A pass may be slow for its fixed cost, and
    then the small batches say nothing of the large ones."""
    seconds, last = dict(seconds), max(seconds)
    for size in sorted({min(size, model.max_batch_size) for size in _LARGE_SIZES}):
        if size > last:
            seconds[size] = min(time_pass(model, size, clock) for _ in range(2))
            is_flat = seconds[size] / size < _FALLING * seconds[last] / last
            if seconds[size] > _LONG_PASS_SECONDS and last >= _OFFLOAD_SIZE and not is_flat:
                break
            last = size
    return seconds


def measure_device(
    model: Model, seconds: Mapping[int, float], clock: Clock, slots: int
) -> DeviceCosts:
    """Takes the extended curve, and the most sequences that a pass will have."""
    saving, capture = _measure_repeats(model, clock)
    largest = max(seconds)
    affordable = int(_PREFILL_SECONDS * largest / seconds[largest])
    foreign = _measure_unequal(model, clock, min(slots, _SEQUENCES), affordable)
    copies = _measure_copies(model, clock)
    return DeviceCosts(saving, capture, foreign, _break_even_size(seconds), *copies)


def _measure_repeats(model: Model, clock: Clock) -> tuple[float, float]:
    """Returns what a replay saves, and how much longer than a replay the first repeat takes."""
    if model.max_batch_size < 2:
        return 0.0, 0.0
    runs = [[time_pass(model, size, clock) for size in (1, 2, 2, 2)] for _ in rounds(clock)]
    _, new, captured, replayed = map(usual, zip(*runs, strict=True))
    if not _differ([run[1] - run[3] for run in runs], _MIN_SAVING * new):
        return 0.0, 0.0
    return max(new - replayed, 0.0), max(captured - replayed, 0.0)


def _measure_unequal(model: Model, clock: Clock, sequences: int, tokens: int) -> float:
    """Returns the seconds for each foreign cell, in a pass whose spans are not equally long."""
    limits = model.memory.limits
    context = min(min(tokens, model.cells // 2) // sequences, _CONTEXT, model.max_batch_size)
    context = min(context, limits.window or context)  # windowed layers may have room for no more
    fits = context >= 2 * _SPAN and _SPAN * sequences <= model.max_batch_size
    if sequences < 2 or limits.is_recurrent or not fits:
        return 0.0

    def spans(lengths: Sequence[int]) -> list[Span]:
        return [Span(number, context, [0] * length, 1) for number, length in enumerate(lengths)]

    equal = spans([_SPAN] * sequences)
    unequal = spans([_SPAN - 1, _SPAN + 1] + [_SPAN] * (sequences - 2))
    for number in range(sequences):
        model.decode([Span(number, 0, [0] * context, 0)])
    # A pass of one sequence goes before each, so that both are new shapes.
    order = equal[:1], equal, equal[:1], unequal
    runs = [[time_spans(model, each, clock) for each in order] for _ in rounds(clock)]
    for number in range(sequences):
        model.memory.truncate(number, 0)
    _, quick, _, slow = map(usual, zip(*runs, strict=True))
    if not _differ([run[3] - run[1] for run in runs], _MIN_SURCHARGE * quick):
        return 0.0
    return max(slow - quick, 0.0) / Load.of(unequal).foreign


def _measure_copies(model: Model, clock: Clock) -> tuple[float, float]:
    """Returns the seconds that saving a sequence takes for each byte, and for each run of cells."""
    memory = model.memory
    room = min(model.max_batch_size, model.cells // 2, memory.limits.window or model.cells)
    if not (run := min(room // _RUNS, _RUN_CELLS)) or memory.limits.sequences < 2:
        return 0.0, 0.0
    model.decode([Span(0, 0, [0] * run * _RUNS, 0)])
    size, adjacent = memory.state_size(0), _time_save(model, clock)
    memory.truncate(0, 0)
    for position in range(0, run * _RUNS, run):
        model.decode([Span(number, position, [0] * run, 0) for number in (0, 1)])
    per_run = (_time_save(model, clock) - adjacent) / (_RUNS - 1)
    for number in (0, 1):
        memory.truncate(number, 0)
    per_run = per_run if per_run >= _MIN_RUN_SECONDS else 0.0
    return max(adjacent - per_run, 0.0) / size if size >= MIN_TIMED_BYTES else 0.0, per_run


def _time_save(model: Model, clock: Clock) -> float:
    times = []
    for _ in range(MIN_ROUNDS):
        start = clock()
        model.memory.save(0)
        times.append(clock() - start)
    return min(times)


def _differ(differences: Sequence[float], least: float) -> bool:
    """Returns whether paired times differ by more than noise: in all rounds but one, and mostly by
    `least` or more."""
    return sorted(differences)[1] > 0 and statistics.median(differences) >= least


def _break_even_size(seconds: Mapping[int, float]) -> int:
    """Returns the batch size whose tokens take as long as the fixed cost of a large pass."""
    sizes = sorted(size for size in seconds if size >= _OFFLOAD_SIZE)
    if len(sizes) < 2:
        return 0
    largest = sizes[-1]
    lower = max((size for size in sizes if size <= largest // 2), default=sizes[0])
    slope = (seconds[largest] - seconds[lower]) / (largest - lower)
    fixed = seconds[largest] - slope * largest
    return largest if fixed >= slope * largest else max(round(fixed / slope), 0)
