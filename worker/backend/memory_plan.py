"""The memory plan: what the models will take on each device, and how to make them fit."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from common.errors import SetupError
from worker.backend.fit.budget import Budget, Machine, is_enough, largest
from worker.backend.fit.choice import Choice
from worker.backend.fit.policy import AGENT_CELLS
from worker.backend.fit.states import States, choose, states_of
from worker.backend.llama.devices import HOST
from worker.backend.llama.footprint import KV, MAPPED, REPACKED, WEIGHTS, Bytes, Footprints
from worker.backend.protocol import CELL_STEP
from worker.config import DEFAULT_CELLS, Fitting, ModelConfig, WorkerConfig

MIB = 2**20
_SMALL_MICRO_BATCH = 128
# These backends convert a quantized KV to F16 in each pass of more than a few tokens, for all the
# cells in use. That is slower than any other remedy.
_CONVERTING_BACKENDS = ("CUDA", "ROCm", "MUSA")
_STEADY_FACTOR = 1.5  # the last start's context is kept unless the new one differs by more

Sizes = dict[str, dict[str, Bytes]]  # by role and device

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    models: dict[str, ModelConfig]  # by role
    sizes: Sizes  # for one worker
    machine: Machine
    needed: dict[str, int]  # by device, for all workers
    largest_context: int  # 0 if none fits
    context_ceiling: int  # the trained length for each slot: no more is of use to requests
    trained_length: int
    chooses_layers: bool  # whether the fit was free to move layers to the host
    remedies: list[str]  # flags that would make it fit, each enough by itself
    choice: Choice  # of what the flags left open
    config: WorkerConfig  # to run with
    states: dict[str, States]  # of the recurrent models, by role
    keeps_last_context: bool = False  # in place of what the free memory suggests now

    @property
    def free(self) -> Mapping[str, int]:
        return self.machine.capacity

    @property
    def overfull(self) -> list[str]:
        """The devices that lack memory. One that does not report its memory is assumed to fit."""
        return sorted(
            name for name, size in self.needed.items() if size > self.free.get(name, size)
        )

    @property
    def skips_repacking(self) -> bool:
        """Whether repacking is off because only mapped weights fit."""
        return not self.choice.repacks

    @property
    def could_trade_speed_for_context(self) -> bool:
        """Whether the GPUs' memory has kept the fitted context too short for a coding agent."""
        is_short = 0 < (self.choice.cells or 0) < min(AGENT_CELLS, self.trained_length)
        return is_short and self.chooses_layers and bool(self.needed.keys() - {HOST})

    @property
    def repacked_bytes(self) -> int:
        """The bytes of the target's weights that Paceline's kernels repack."""
        return int(self.sizes["target"][HOST][REPACKED])

    @property
    def unpageable_bytes(self) -> int:
        """The bytes that must stay in RAM. Mapped weights need not, as they can be paged out."""
        on_host = (sizes[HOST] for sizes in self.sizes.values())
        return self.machine.workers * sum(int(parts.sum() - parts[MAPPED]) for parts in on_host)


@dataclass(frozen=True)
class MemoryPlanner:
    footprints: Footprints
    machine: Machine

    @cached_property
    def budget(self) -> Budget:
        return Budget(self.footprints, self.machine)

    def fitted(self, wanted: WorkerConfig) -> WorkerConfig:
        return choose(wanted, self.budget).applied(wanted)

    def paired(self, wanted: WorkerConfig) -> WorkerConfig | None:
        """Fits a config that has a draft model or a head. Returns None if there is no room for that
        too, or only without repacking, which gains more than drafting does."""
        repacks = self.fitted(wanted.without_drafter()).target.placement.repacks
        with suppress(SetupError):
            paired = self.fitted(wanted)
            if self.fits(paired) and paired.target.placement.repacks == repacks:
                return paired
        return None

    def bytes_of(self, config: WorkerConfig, role: str) -> dict[str, int]:
        sizes = self._with_heads_weights(self.budget.sizes(config), config)
        return {name: int(parts.sum()) for name, parts in sizes[role].items()}

    def head_problem(self, config: WorkerConfig) -> str | None:
        """Returns why llama.cpp cannot load the config's head, such as for a missing tensor."""
        try:
            self.budget.sizes(config)
        except SetupError as error:
            self.budget.sizes(config.without_drafter())  # raises if the target is at fault
            return str(error)
        return None

    def plan(self, wanted: WorkerConfig, last_cells: int | None = None) -> Plan:
        """Fits what the flags leave open. `last_cells` is the context of the last start. Free
        memory drifts, and clients size their chats by the context, so a restart keeps it where it
        can, even at the cost of half the margins."""
        if wanted.head and (problem := self.head_problem(wanted)):
            log.warning("the head is not used: %s", problem)
            wanted = wanted.without_drafter()
        choice = choose(wanted, self.budget)
        if choice.cells and last_cells and _is_worth_keeping(last_cells, choice.cells):
            kept = replace(choice, cells=last_cells)
            margins = {device: self.machine.margin(device) // 2 for device in self.machine.free}
            for planner in (self, self._on(margins=margins)):
                if planner.fits(kept.applied(wanted)):
                    return replace(planner._plan(wanted, kept), keeps_last_context=kept != choice)
        return self._plan(wanted, choice)

    def fits(self, config: WorkerConfig) -> bool:
        """Whether the config fits as it stands."""
        with suppress(SetupError):  # such as a KV type that its attention heads do not allow
            return is_enough(self.budget.slack(config))
        return False

    def _plan(self, wanted: WorkerConfig, choice: Choice) -> Plan:
        config = replace(choice.applied(wanted), fitting=Fitting())
        models = self.budget.models(config)
        target = models["target"]
        trained = self.footprints.trained_length(target)
        ceiling = max(trained * (1 if target.embedding else target.sequences), target.cells)
        most = self._largest_fitting(
            range(CELL_STEP, ceiling + CELL_STEP, CELL_STEP),
            lambda cells: _with_target(config, cells=cells),
        )
        sizes = self.budget.sizes(config)
        sizes |= {role: self.footprints.of(each) for role, each in models.items() if role != "head"}
        return Plan(
            models,
            self._with_heads_weights(sizes, config),
            self.machine,
            self.budget.needed(config),
            most,
            ceiling,
            trained,
            wanted.fitting.layers,
            [] if self.fits(config) else list(self._remedies(config, most)),
            choice,
            config,
            {
                role: states_of(self.footprints, each)
                for role, each in models.items()
                if role != "head" and not each.embedding and self.footprints.is_recurrent(each)
            },
        )

    def _with_heads_weights(self, sizes: Sizes, config: WorkerConfig) -> Sizes:
        """Moves the weights of the target's own head from its account to the head's."""
        if config.has_own_head:
            trunk = self.budget.sizes(config.without_drafter())["target"]
            for device, parts in sizes["target"].items():
                own = parts[WEIGHTS] - (trunk[device][WEIGHTS] if device in trunk else 0)
                sizes["head"].setdefault(device, 0 * parts)[WEIGHTS] += own
                parts[WEIGHTS] -= own
        return sizes

    def _on(self, **changes: Any) -> "MemoryPlanner":
        return MemoryPlanner(self.footprints, replace(self.machine, **changes))

    def _largest_fitting(self, values: Sequence[int], change: Callable[[int], WorkerConfig]) -> int:
        """The largest value whose config fits, or 0 if none does."""
        return largest(values, lambda value: self.budget.slack(change(value))) or 0

    def _remedies(self, config: WorkerConfig, most_cells: int) -> Iterator[str]:
        if most_cells:
            yield f"-c {most_cells}"
        if config.draft:
            cells = range(CELL_STEP, self.budget.models(config)["draft"].cells, CELL_STEP)
            if most := self._largest_fitting(cells, lambda count: config.with_drafter(cells=count)):
                yield f"-cd {most}"
        for flags, changed in (*self._with_quantized_kv(config), *_cheaper(config)):
            if self.fits(changed):
                yield flags
        if self.machine.gpus and config.target.gpu_layers:
            layers = range(1, len(self.footprints.layers(config.target).weights))
            gpus = self._on(free={**self.machine.free, HOST: 2**62})  # only the GPUs set a limit
            most = gpus._largest_fitting(layers, lambda n: _with_target(config, gpu_layers=n))
            if self.fits(_with_target(config, gpu_layers=most)):
                yield f"-ngl {most}"
        for workers in reversed(range(1, self.machine.workers)):
            if self._on(workers=workers, by_gpu={}).fits(config):
                yield f"--workers {workers}"
                break

    def _with_quantized_kv(self, config: WorkerConfig) -> Iterator[tuple[str, WorkerConfig]]:
        """Offers a quantized KV for each model whose devices read one directly."""
        slowed = {
            role
            for role, sizes in self.budget.sizes(config).items()
            for device, parts in sizes.items()
            if parts[KV] and device.startswith(_CONVERTING_BACKENDS)
        }
        has_own_kv = config.drafter and not (config.head and config.head.kind == "gemma4")
        for kind in ("q8_0", "q4_0"):
            types, draft_flags = {"key_type": kind, "value_type": kind}, ""
            if has_own_kv and not slowed - {"target"}:
                yield (draft_flags := f"-ctkd {kind} -ctvd {kind}"), config.with_drafter(**types)
            if not slowed:  # the draft model follows -ctk and -ctv
                flags = f"-ctk {kind} -ctv {kind} {draft_flags}".strip()
                yield flags, _with_target(config, **types).with_drafter(**types)


def _is_worth_keeping(last_cells: int, cells: int) -> bool:
    """Whether a new context is near the last, and brings none of the sizes that clients need."""
    is_a_step_up = any(last_cells < needed <= cells for needed in (DEFAULT_CELLS, AGENT_CELLS))
    return not is_a_step_up and 1 / _STEADY_FACTOR <= cells / last_cells <= _STEADY_FACTOR


def _cheaper(config: WorkerConfig) -> Iterator[tuple[str, WorkerConfig]]:
    batch = {"micro_batch_size": _SMALL_MICRO_BATCH}
    yield f"-ub {_SMALL_MICRO_BATCH}", _with_target(config, **batch).with_drafter(**batch)
    if config.drafter and not config.has_own_head:
        yield "-devd none", config.with_drafter(devices=(), tensor_split=None)
    if config.drafter:
        yield "-md none" if config.head else "--speculate off", config.without_drafter()


def _with_target(config: WorkerConfig, **changes: Any) -> WorkerConfig:
    return replace(config, target=replace(config.target, **changes))
