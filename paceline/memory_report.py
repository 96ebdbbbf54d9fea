"""Plans for this machine's memory and reports the plan, for `paceline plan` and a worker's log.
The choices, the sizes and the remedies are computed in `worker.backend.memory_plan`.

    contexts/HASH.json   {"format": 1, "cells": N}   the context that these flags last started with
"""

import io
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from common.errors import SetupError
from common.host.memory import available_bytes
from paceline.settings.worker import WorkerSettings
from worker.backend.fit.budget import Machine
from worker.backend.fit.policy import AGENT_CELLS
from worker.backend.llama import devices, kernels, rpc
from worker.backend.llama.footprint import COMPUTE, COPIED, KV, MAPPED, REPACKED, Footprints
from worker.backend.llama.heads.kinds import HEAD_CLASSES
from worker.backend.memory_plan import MIB, MemoryPlanner, Plan
from worker.config import WorkerConfig
from worker.costs import store

_FORMAT = 1

log = logging.getLogger(__name__)


class _LastStart(msgspec.Struct):
    format: int
    cells: int


def free_memory(gpus: Iterable[str]) -> dict[str, int]:
    return {devices.HOST: available_bytes(), **devices.free_bytes(gpus)}


def machine_for(config: WorkerConfig, workers: Sequence[WorkerSettings], own: int = 0) -> Machine:
    """The memory that the worker with index `own` has, and shares with the others. Only the GPUs
    that it may use are asked, since that opens a context on them."""
    settings, gpus = workers[own], tuple(devices.for_layers(config.target))
    used = devices.used_by(config.target, config.drafter)
    used += devices.select(settings.draft_devices or ())  # -md auto has no draft model yet
    remote = frozenset(filter(rpc.is_remote, used))
    # Each worker has RPC servers of its own, but all take the local GPUs that -devd names.
    lists = ((*(each.devices or used), *(each.draft_devices or ())) for each in workers)
    users = Counter(name for names in lists for name in {name.lower() for name in names})
    return Machine(
        free_memory(used),
        gpus,
        len(workers),
        {gpu: 1 if gpu in remote else users[gpu.lower()] or len(workers) for gpu in used},
        _margins(workers, gpus, used),
        frozenset(filter(devices.shares_host_memory, used)),
        remote,
    )


def _margins(
    workers: Sequence[WorkerSettings], gpus: Sequence[str], used: Sequence[str]
) -> dict[str, int]:
    """Gives --fit-target's figures to the GPUs, in their order before `up` divided them."""
    figures = workers[0].fit_margins
    if len(figures) == 1:
        return dict.fromkeys((devices.HOST, *used), figures[0])
    order = [name.lower() for each in workers for name in each.devices or gpus]
    by_name = dict(zip(dict.fromkeys(order), figures, strict=False))
    return {gpu: by_name[gpu.lower()] for gpu in used if gpu.lower() in by_name}


@contextmanager
def planner_for(
    config: WorkerConfig, workers: Sequence[WorkerSettings], own: int = 0
) -> Iterator[MemoryPlanner]:
    """By default it plans for the first worker, which has the fewest and most shared GPUs."""
    with closing(Footprints()) as footprints:
        yield MemoryPlanner(footprints, machine_for(config, workers, own))


def make_plan(
    config: WorkerConfig,
    workers: Sequence[WorkerSettings],
    own: int = 0,
    *,
    remembers: bool = False,
) -> Plan:
    """Fits the config to the free memory. With `remembers`, later plans keep to its context."""
    path = _last_start_file(config, workers, own) if config.fitting.context else None
    last = store.read(path, _LastStart) if path else None
    with planner_for(config, workers, own) as planner:
        plan = planner.plan(config, last.cells if last and last.format == _FORMAT else None)
    if path and remembers and not plan.overfull:
        store.write(path, _LastStart(_FORMAT, plan.config.target.cells))
    return plan


def _last_start_file(config: WorkerConfig, workers: Sequence[WorkerSettings], own: int) -> Path:
    settings = workers[own]
    models = config.target, config.drafter, config.fitting
    setup = ascii((*models, len(workers), settings.rpc_servers, settings.fit_margins))
    return store.file_for(config.costs_folder.with_name("contexts"), setup)


def planned(config: WorkerConfig, settings: WorkerSettings) -> WorkerConfig:
    """Logs a worker's memory plan, and returns the config adjusted to it. Free memory is only an
    estimate, so this refuses only what exceeds the host's total memory and swap."""
    plan = make_plan(config, [settings], remembers=True)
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
    for role, by_device in plan.sizes.items():
        model = plan.models.get(role)  # a projector has no cells
        pool = (str(model.cells), f"{model.key_type}, {model.value_type}") if model else ("", "")
        for device, parts in sorted(by_device.items()):
            weights = parts[[MAPPED, COPIED, REPACKED]].sum()
            sizes = weights, parts[REPACKED], parts[KV], parts[COMPUTE], parts.sum()
            table.add_row(role, device, *pool, *map(_mib, sizes))
    text = io.StringIO()
    Console(file=text, width=200, color_system=None).print(table)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    if plan.skips_repacking:
        lines.append("CPU kernels: llama.cpp's, which are slower; repacked weights would not fit")
    else:
        target = plan.config.target
        has_halves = bool(target.embedding) and set(plan.needed) == {devices.HOST}
        lines.append(kernels.describe(target.placement, plan.repacked_bytes, has_halves=has_halves))
    lines.append(_describe_drafters(plan))
    lines += (_describe_states(plan, role) for role in plan.states)
    lines += (_describe_total(plan, device) for device in sorted(plan.needed))
    if plan.choice.flags:
        kept = ", with the last start's context" if plan.keeps_last_context else ""
        lines.append(f"Fitted to the free memory{kept}: {plan.choice}")
    if plan.could_trade_speed_for_context:
        lines.append(
            f"For a coding agent, --fit-ctx {AGENT_CELLS} moves weights to the CPU to make room"
        )
    if not plan.largest_context:
        return [*lines, "No context fits"]
    or_more = " or more" if plan.largest_context >= plan.context_ceiling else ""
    return [*lines, f"The largest context that fits is -c {plan.largest_context}{or_more}"]


def _describe_drafters(plan: Plan) -> str:
    config = plan.config
    if embedding := config.target.embedding:
        does = (
            "reranks" if embedding.pooling == "rank" else f"embeds, by {embedding.pooling} pooling"
        )
        return f"Drafters: none, since the model {does}"
    if config.drafting is None:
        return "Drafters: none, since speculation is off"
    names = config.drafting.match_drafters(config.caching, has_model=bool(config.drafter))
    if config.head:
        place = "in the target's file" if config.has_own_head else config.head.model.path.name
        names.append(f"{HEAD_CLASSES[config.head.kind].name} ({place})")
    elif config.draft:
        names.append(f"draft_model ({config.draft.path.name})")
    note = "; the head is left out, to make room for the target" if plan.choice.drops_head else ""
    return f"Drafters: {', '.join(names)}{note}"


def _describe_states(plan: Plan, role: str) -> str:
    rollback, checkpoints, snapshots, size = plan.states[role]
    counts = {"slot": plan.models[role].sequences, "snapshot": snapshots, "checkpoint": checkpoints}
    held = ", ".join(f"{count} {name}{'s' * (count != 1)}" for name, count in counts.items())
    more = f", each with {rollback} more for rollback" if rollback else ""
    total = _mib(sum(counts.values()) * (1 + rollback) * size)
    return (
        f"Recurrent states of the {role}, {_mib(size)} MiB each and {total} of its KV: {held}{more}"
    )


def _describe_total(plan: Plan, device: str) -> str:
    count = plan.machine.workers_on(device)
    workers = "one worker" if count == 1 else f"{count} workers"
    free = _mib(plan.free[device]) if device in plan.free else "unknown"
    sharing = sorted(plan.machine.unified & plan.needed.keys()) if device == devices.HOST else []
    note = f", counting {' and '.join(sharing)} in the same memory" if sharing else ""
    needed = _mib(plan.needed[device])
    return f"{device}: {needed} MiB for {workers} with a reserve, of {free} free{note}"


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
