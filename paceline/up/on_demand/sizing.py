"""Fetches one model, and plans it as if it were alone on the machine. It runs as a process of its
own, since a damaged file can abort llama.cpp, and only the end of a process closes a GPU."""

import logging
import signal
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.heads import head_kind
from common.protocol.card import COMPLETION, VISION, ability_of
from paceline.logs import set_up_logging
from paceline.memory_report import planner_for
from paceline.models.cache import ModelCache
from paceline.models.ollama import find_stored
from paceline.models.pull import source_of
from paceline.models.reference import Folder, Image, Reference, Repository, parse_reference
from paceline.pair.auto_draft import with_best_draft
from paceline.settings.build_worker_config import worker_config
from paceline.settings.flags import from_variables
from paceline.settings.several_models import ALL_DEVICES
from paceline.settings.shared import CacheSettings, LogSettings
from paceline.settings.worker import WorkerSettings
from paceline.up.joint_choices import settled_variables, variables_of_choice
from paceline.up.on_demand.shares import Size
from worker.backend.llama.devices import HOST
from worker.backend.memory_plan import MIB, MemoryPlanner
from worker.config import DEFAULT_CELLS, WorkerConfig


class Question(msgspec.Struct, frozen=True):
    capacity: dict[str, int]  # of the devices that are known already
    budget: dict[str, int]  # --models-memory, by a device's name in upper case
    pinned: dict[str, int]  # the bytes that pinned models take
    is_found: bool  # in a folder, so it may be no model at all


class Sizing(msgspec.Struct, frozen=True, tag=True):
    abilities: tuple[str, ...]
    sizes: list[Size]  # from the least context to the largest
    variables: dict[str, str]  # the fit's other choices
    capacity: dict[str, int]  # of its devices


class Refusal(msgspec.Struct, frozen=True, tag=True):
    message: str


class Companion(msgspec.Struct, frozen=True, tag=True):
    """The file is a projector, a trained head, an adapter or an importance matrix."""


Answer = Sizing | Refusal | Companion


def is_at_hand(settings: WorkerSettings, cache: Path) -> bool:
    """Whether a model and its draft model need no download or conversion."""
    stored, draft = ModelCache(cache), settings.draft_reference
    try:
        if settings.reference and not _is_stored(parse_reference(settings.reference), stored):
            return False
        if draft and draft != "auto":
            reference = parse_reference(draft)
            return _has_heads(reference, stored) or _is_stored(reference, stored)
    except (SetupError, OSError):
        pass  # sizing it will name the problem
    return True


def _is_stored(reference: Reference, cache: ModelCache) -> bool:
    match reference:
        case Image("ollama") if find_stored(reference):
            return True
    return not (source := source_of(reference)) or bool(cache.find(source))


def _has_heads(reference: Reference, cache: ModelCache) -> bool:
    """A folder or a repository that -md names stands for a head in it, which is a file apart."""
    match reference:
        case Folder(folder):
            return any(folder.glob("*.gguf"))
        case Repository(file=None):
            prefix = f"hf://{reference.id}/"
            paths = (each.path for each in cache.entries() if each.source.startswith(prefix))
            return any(path and head_kind(GgufHeader.read_shards(path)) for path in paths)
    return False


def answer(settings: WorkerSettings, cache: Path, question: Question) -> Answer:
    try:
        if question.is_found and _is_companion(Path(settings.reference or "")):
            return Companion()
        return _size(settings, cache, question)
    except SetupError as error:
        return Refusal(str(error).encode(errors="replace").decode())


def _is_companion(path: Path) -> bool:
    header = GgufHeader.read_shards(path)
    is_model = header.get("general.type") not in ("adapter", "mmproj", "imatrix")
    return not is_model or header.architecture == "clip" or head_kind(header) is not None


def _size(settings: WorkerSettings, cache: Path, question: Question) -> Sizing:
    config = worker_config(settings, cache)
    config = with_best_draft(config, [settings], cache, unmeasured="smallest")
    with planner_for(config, [settings]) as planner:
        free = {**planner.machine.capacity, **question.capacity}
        capacity = {name: min(size, _limit(question.budget, name)) for name, size in free.items()}
        left = {name: size - question.pinned.get(name, 0) for name, size in capacity.items()}
        planner = replace(planner, machine=replace(planner.machine, free=left))
        plan = planner.plan(config)
        sizes = [_at(cells, plan.config, planner) for cells in _ladder(plan.choice.cells, config)]
    for device, size in sizes[0].needs.items():
        if size > (limit := _limit(question.budget, device)):
            raise SetupError(
                f"it needs {size / MIB:,.0f} MiB on {device}, and --models-memory allows "
                f"{limit / MIB:,.0f}"
            )
    variables = settled_variables(settings, config)
    variables |= variables_of_choice(replace(plan.choice, cells=None))
    return Sizing(_abilities(config), sizes, variables, capacity)


def _limit(budget: Mapping[str, int], device: str) -> int:
    return budget.get(device.upper(), budget.get(ALL_DEVICES, sys.maxsize))


def _ladder(most: int | None, config: WorkerConfig) -> list[int | None]:
    """The contexts to choose from: the least, its doubles, and the most that fits."""
    if most is None:
        return [None]
    least = config.fitting.min_cells or DEFAULT_CELLS
    return [*(least << n for n in range(most.bit_length()) if least << n < most), most]


def _at(cells: int | None, config: WorkerConfig, planner: MemoryPlanner) -> Size:
    config = replace(config, target=replace(config.target, cells=cells or config.target.cells))
    target = planner.budget.models(config)["target"]
    trained = planner.footprints.trained_length(target) or target.cells
    limit = target.cells if target.is_stretched else min(target.cells, trained)
    needs = planner.budget.needed(config)
    if config.caching.is_on and (given := config.caching.host_bytes) and given < sys.maxsize:
        needs[HOST] += int(given)
    return Size(cells, limit, needs)


def _abilities(config: WorkerConfig) -> tuple[str, ...]:
    if embedding := config.target.embedding:
        return (ability_of(embedding.pooling),)
    return (COMPLETION, VISION) if config.projector else (COMPLETION,)


def _main(question: str, answer_file: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    set_up_logging("up", from_variables(LogSettings))
    settings, cache = from_variables(WorkerSettings), from_variables(CacheSettings).cache
    result = answer(settings, cache, msgspec.json.decode(question, type=Question))
    Path(answer_file).write_bytes(msgspec.json.encode(result))
    logging.shutdown()


if __name__ == "__main__":
    _main(*sys.argv[1:])
