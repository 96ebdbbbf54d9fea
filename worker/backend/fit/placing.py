"""Places the target, and the draft model or head, on the GPUs, for one size of context."""

from dataclasses import dataclass, replace
from functools import cached_property

from worker.backend.fit.budget import Budget, is_enough
from worker.backend.fit.choice import Choice
from worker.backend.fit.layout import Estimate, Layout, offloads
from worker.backend.llama.devices import HOST
from worker.backend.llama.footprint import COMPUTE, KV, Layers
from worker.config import ModelConfig, WorkerConfig

# For so many dry runs an estimate is corrected both ways. After that it only gets more cautious,
# which rules out every layout that has failed, so the search ends.
_HOPEFUL_ROUNDS = 2
_MAX_ROUNDS = 6  # once a layout fits
_MAX_DRAFT_SHARE = 0.5  # of its GPU, when the target does not fit there whole


@dataclass(frozen=True)
class Placer:
    config: WorkerConfig
    budget: Budget

    @cached_property
    def gpus(self) -> tuple[str, ...]:
        """The GPUs to fill. One with no room beyond its reserve is left out, if the flags allow.
        There are none if one does not report its memory, and llama.cpp then places the layers."""
        machine = self.budget.machine
        if not all(gpu in machine.free for gpu in machine.gpus):
            return ()
        if self._may_leave_out_gpus:
            return tuple(gpu for gpu in machine.gpus if machine.room(gpu) > 0)
        return machine.gpus

    @property
    def _may_leave_out_gpus(self) -> bool:
        """A model cannot load without a GPU that -ot names."""
        fitting, overrides = self.config.fitting, self.config.target.placement.overrides
        return fitting.layers and fitting.split and all(to.upper() == HOST for _, to in overrides)

    @property
    def _drafter(self) -> ModelConfig | None:
        """The draft model or head, if it has weights of its own to place."""
        return None if self.config.has_own_head else self.config.drafter

    @cached_property
    def layers(self) -> Layers:
        return self.budget.sizer.layers(self.config.target)

    @property
    def moves_experts(self) -> bool:
        return bool(self.gpus) and self.config.fitting.experts and any(self.layers.experts)

    @property
    def chooses_split(self) -> bool:
        return self.config.fitting.split and len(self.gpus) > 1

    def first_choice(self) -> Choice:
        """All layers on the GPUs."""
        machine = self.budget.machine
        is_known = all(gpu in machine.free for gpu in machine.gpus)
        return self._using(self.gpus) if is_known else Choice()

    def place(self, start: Choice) -> Choice:
        """A GPU with no layers still needs buffers for prefill, so the last resort uses none."""
        choice = self._place_both(start)
        if self._fits(choice) or not self._may_leave_out_gpus:
            return choice
        on_host = replace(self._using(()), cells=start.cells)
        return on_host if self._fits(on_host) else choice

    def _using(self, gpus: tuple[str, ...]) -> Choice:
        """Gives the target these GPUs, and the draft model one of them, which spares its short
        steps the copies between devices. A head gets the last, where the output layer is, which
        most heads borrow."""
        machine, draft = self.budget.machine, self._drafter
        choice = Choice(devices=None if gpus == machine.gpus else gpus)
        if not draft or not (self.chooses_split or choice.devices is not None):
            return choice
        if not self.config.fitting.draft:  # it must not follow a -dev or -ts that nobody gave
            own = draft.devices
            return replace(choice, draft_devices=machine.gpus if own is None else own)
        ranked = sorted(gpus, key=lambda gpu: (gpu not in machine.remote, machine.room(gpu)))
        return replace(choice, draft_devices=gpus[-1:] if self.config.head else tuple(ranked[-1:]))

    def _place_both(self, start: Choice) -> Choice:
        """The draft model leaves the GPU if that keeps the target whole, or if it is large."""
        on_gpu = self.place_target(start)
        can_move = self.gpus and self._drafter and self.config.fitting.draft
        if not can_move or all(self._merits(on_gpu)):
            return on_gpu
        on_host = self.place_target(replace(start, draft_devices=()))
        is_better = self._merits(on_host) > self._merits(on_gpu)
        return on_host if is_better or self._has_large_draft(start) else on_gpu

    def place_target(self, start: Choice) -> Choice:
        """Estimates the best layout, corrects the estimate by a dry run of it, and repeats."""
        fitting = self.config.fitting
        if not self.chooses_split and (not (self.gpus and fitting.layers) or self._fits(start)):
            return start
        given = None if fitting.layers else self.config.target.gpu_layers
        choices = offloads(self.layers, given, moves_experts=fitting.experts)
        estimate = self._first_estimate(start)
        room = self._room_beside(start, self._on_gpus(start, slice(COMPUTE)))
        tried, fitting_layouts = list[Layout](), list[Layout]()
        while True:
            layout = estimate.best(choices, room)
            if fitting_layouts and (layout in tried or len(tried) >= _MAX_ROUNDS):
                best = min(reversed(fitting_layouts), key=lambda each: choices.index(each.offload))
                return self._with(start, best)
            if self._fits(choice := self._with(start, layout)):
                fitting_layouts.append(layout)
            elif layout in tried[_HOPEFUL_ROUNDS:]:
                return start if self._fits(start) else choice
            tried.append(layout)
            estimate = estimate.corrected(layout, self._on_gpus(choice, KV))
            measured = self._room_beside(choice, estimate.bytes_of(layout))
            room = measured if len(tried) <= _HOPEFUL_ROUNDS else list(map(min, room, measured))

    def _first_estimate(self, start: Choice) -> Estimate:
        target, sizes = self.config.target, self.budget.sizes(start.applied(self.config))["target"]
        kv_bytes = sum(int(parts[KV]) for parts in sizes.values()) if target.offloads_kv else 0
        proportions = target.tensor_split if len(self.gpus) > 1 else None
        return Estimate(self.layers, {0: 0, len(self.layers.weights): kv_bytes}, proportions)

    def _on_gpus(self, choice: Choice, parts: int | slice) -> list[int]:
        """The bytes that some parts of the target take on each GPU."""
        sizes = self.budget.sizes(choice.applied(self.config))["target"]
        return [int(sizes[gpu][parts].sum()) if gpu in sizes else 0 for gpu in self.gpus]

    def _with(self, start: Choice, layout: Layout) -> Choice:
        (gpu_layers, host_experts), count = layout.offload, len(self.layers.weights)
        is_cut = self.config.fitting.layers and gpu_layers < count
        return replace(
            start,
            gpu_layers=gpu_layers if is_cut else None,
            host_experts=host_experts if gpu_layers else 0,
            tensor_split=layout.counts if self.chooses_split and gpu_layers else None,
        )

    def _room_beside(self, choice: Choice, in_layers: list[int]) -> list[int]:
        """Each GPU's room for the target's layers, less all else that a dry run finds on it."""
        models = self.budget.sizes(choice.applied(self.config)).values()
        used = [sum(int(each[gpu].sum()) for each in models if gpu in each) for gpu in self.gpus]
        rooms = map(self.budget.machine.room, self.gpus)
        return [room - total + own for room, total, own in zip(rooms, used, in_layers, strict=True)]

    def _fits(self, choice: Choice) -> bool:
        return is_enough(self.budget.slack(choice.applied(self.config)) | {HOST: 0})

    def _merits(self, choice: Choice) -> tuple[bool, bool]:
        return self._fits(choice), is_whole(choice)

    def _has_large_draft(self, choice: Choice) -> bool:
        role = "head" if self.config.head else "draft"
        sizes = self.budget.sizes(choice.applied(self.config))[role]
        room = self.budget.machine.room
        return any(sizes[gpu].sum() > _MAX_DRAFT_SHARE * room(gpu) for gpu in sizes.keys() - {HOST})


def is_whole(choice: Choice) -> bool:
    """Whether the choice sends none of the target's weights to the host."""
    return choice.gpu_layers is None and not choice.host_experts and choice.devices != ()
