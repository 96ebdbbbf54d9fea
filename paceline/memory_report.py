"""Reports whether the models fit this host, for `paceline plan` and a worker's start-up log.
The sizes and the remedies are computed in `worker.backend.memory_plan`."""

import io
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from common.errors import SetupError
from common.host.memory import available_bytes
from paceline.settings.worker import WorkerSettings
from worker.backend.llama import devices, kernels
from worker.backend.llama.footprint import COMPUTE, COPIED, KV, MAPPED, REPACKED, Footprints
from worker.backend.memory_plan import MIB, MemoryPlanner, Plan
from worker.config import WorkerConfig

log = logging.getLogger(__name__)


def free_memory() -> dict[str, int]:
    return {devices.HOST: available_bytes(), **devices.free_bytes()}


@contextmanager
def planner_for(workers: Sequence[WorkerSettings]) -> Iterator[MemoryPlanner]:
    """Plans for the first worker, the tightest case: it has the fewest and most shared GPUs."""
    by_gpu = Counter(gpu for each in workers for gpu in each.devices or ())
    own = {gpu: by_gpu[gpu] for gpu in workers[0].devices or ()}
    with closing(Footprints()) as footprints:
        yield MemoryPlanner(footprints, free_memory(), len(workers), own)


def make_plan(config: WorkerConfig, workers: Sequence[WorkerSettings]) -> Plan:
    with planner_for(workers) as planner:
        return planner.plan(config)


def planned(config: WorkerConfig, settings: WorkerSettings) -> WorkerConfig:
    """Logs a worker's memory plan, and returns the config adjusted to it. Free memory is only an
    estimate, so this refuses only what exceeds the host's total memory and swap."""
    plan = make_plan(config, [settings])
    for line in describe(plan):
        log.info("%s", line)
    if plan.unpageable_bytes > psutil.virtual_memory().total + psutil.swap_memory().total:
        raise SetupError(shortfall(plan))
    if plan.overfull:
        log.warning("%s; trying all the same", shortfall(plan))
    return plan.config


def describe(plan: Plan) -> list[str]:
    table = Table("MiB", "device", "cells", "K, V", box=box.SIMPLE_HEAD, show_edge=False)
    for name in ("weights", "of them repacked", "KV", "compute", "total"):
        table.add_column(name, justify="right")
    for role, model in plan.models.items():
        types = f"{model.key_type}, {model.value_type}"
        for device, parts in sorted(plan.sizes[role].items()):
            weights = parts[[MAPPED, COPIED, REPACKED]].sum()
            sizes = weights, parts[REPACKED], parts[KV], parts[COMPUTE], parts.sum()
            table.add_row(role, device, str(model.cells), types, *map(_mib, sizes))
    text = io.StringIO()
    Console(file=text, width=200, color_system=None).print(table)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    if plan.skips_repacking:
        lines.append("CPU kernels: llama.cpp's, which are slower; repacked weights would not fit")
    else:
        lines.append(kernels.describe(plan.config.target.placement, plan.repacked_bytes))
    workers = "one worker" if plan.workers == 1 else f"{plan.workers} workers"
    for device, size in sorted(plan.needed.items()):
        free = _mib(plan.free[device]) if device in plan.free else "unknown"
        lines.append(f"{device}: {_mib(size)} MiB for {workers} with a reserve, of {free} free")
    if not plan.largest_context:
        return [*lines, "No context fits"]
    or_more = " or more" if plan.largest_context >= plan.context_ceiling else ""
    return [*lines, f"The largest context that fits is -c {plan.largest_context}{or_more}"]


def shortfall(plan: Plan) -> str:
    """Says which devices lack memory, and which flags would make the models fit."""
    lacks = (f"{d} lacks {_mib(plan.needed[d] - plan.free[d])} MiB" for d in plan.overfull)
    advice = (
        f"it would with any one of: {', '.join(f'`{flags}`' for flags in plan.remedies)}"
        if plan.remedies
        else "no one flag is enough, so take a smaller model or quantization with -m"
    )
    return f"this will not fit, as {' and '.join(lacks)}: {advice}"


def _mib(size: int) -> str:
    return f"{size / MIB:,.0f}" if size >= 10 * MIB else f"{size / MIB:.1f}"
