"""Chooses what the flags leave open: a placement for a modest context, and then the largest useful
context that the placement has room for. docs/devices.md states the rules."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from worker.backend.fit.budget import Budget, Slack, is_enough, largest
from worker.backend.fit.choice import Choice
from worker.backend.fit.placing import Placer, is_whole
from worker.backend.llama.devices import HOST
from worker.backend.llama.footprint import COMPUTE, KV
from worker.backend.protocol import CELL_STEP
from worker.config import DEFAULT_CELLS, WorkerConfig

_LEAST_CELLS = 4096  # only where no placement has room for DEFAULT_CELLS
AGENT_CELLS = 32768  # what a coding agent needs
_MANY_CELLS = 131072  # above this, slots share one trained length instead of having one each
_STEP = 1024


@dataclass(frozen=True)
class Fit:
    config: WorkerConfig
    budget: Budget

    def choose(self) -> Choice:
        """A head that no flag asked for is left out if the target is better off without it."""
        choice = self._choose()
        if not (self.config.head and self.config.fitting.head) or all(self._merits(choice)):
            return choice
        alone = replace(Fit(self.config.without_drafter(), self.budget).choose(), drops_head=True)
        return alone if self._merits(alone) > self._merits(choice) else choice

    def _merits(self, choice: Choice) -> tuple[bool, ...]:
        fits = is_enough(self.budget.slack(choice.applied(self.config)))
        return (
            fits,
            is_whole(choice),
            choice.repacks,
            (choice.cells or DEFAULT_CELLS) > _LEAST_CELLS,
        )

    def _choose(self) -> Choice:
        start = self._placer.first_choice()
        if not self.config.fitting.context:
            return self._placed(start)
        useful = self._useful_cells
        if is_enough(self._slack_to_grow(start, useful, is_modest=useful > AGENT_CELLS)):
            return self._with_repacking(replace(start, cells=useful))
        for cells, may_cut_layers in self._floors():
            choice = self._placed(replace(start, cells=cells))
            has_all_layers = is_whole(replace(choice, host_experts=0))
            if (may_cut_layers or has_all_layers) and is_enough(self._slack(choice)):
                return self._rebalanced(self._grown(choice))
        return self._placed(replace(start, cells=self._floor(DEFAULT_CELLS)))

    @cached_property
    def _placer(self) -> Placer:
        return Placer(self.config, self.budget)

    @cached_property
    def _useful_cells(self) -> int:
        """The most cells that are of use. With a RoPE flag a request may fill the whole pool, so
        that is no longer than the stretched context. A shift rotates every key of the pool, used or
        not, so --cache-reuse keeps it small."""
        target = self.config.target
        trained = self.budget.sizer.trained_length(target)
        if target.is_stretched:
            cells = int(trained / dict(target.rope).get("rope_freq_scale", 1))
        else:
            cells = max(trained, min(trained * target.sequences, _MANY_CELLS))
        if target.shifts_cells:
            cells = min(cells, max(AGENT_CELLS, self.config.fitting.min_cells or 0))
        return max(cells, DEFAULT_CELLS)

    def _floor(self, cells: int) -> int:
        least = self.config.fitting.min_cells or cells
        return min(least + -least % CELL_STEP, self._useful_cells)

    def _floors(self) -> Iterator[tuple[int, bool]]:
        """The contexts to place the models for, each with whether it is worth moving whole layers
        to the host. Moving experts costs less, so it may pay for an agent's context."""
        if self._placer.moves_experts:
            yield self._floor(AGENT_CELLS), False
        yield self._floor(DEFAULT_CELLS), True
        yield self._floor(_LEAST_CELLS), True

    def _placed(self, start: Choice) -> Choice:
        return self._with_repacking(self._placer.place(start))

    def _with_repacking(self, choice: Choice) -> Choice:
        return replace(choice, repacks=self.budget.can_repack(choice.applied(self.config)))

    def _grown(self, choice: Choice) -> Choice:
        """Gives a placement the largest context that it has room for."""

        def most(least: int, limit: int, *, is_modest: bool) -> int:
            values = [least, *range(least + _STEP - least % _STEP, limit, _STEP), limit]
            slack_at = partial(self._slack_to_grow, choice, is_modest=is_modest)
            return (least < limit and largest(values, slack_at)) or least

        assert choice.cells
        cells = most(choice.cells, min(self._useful_cells, AGENT_CELLS), is_modest=False)
        if cells >= AGENT_CELLS:
            cells = most(cells, self._useful_cells, is_modest=True)
        return replace(choice, cells=cells)

    def _rebalanced(self, choice: Choice) -> Choice:
        """Divides the layers again, since a longer context may fill one GPU before the others."""
        is_limited = choice.cells != self._useful_cells
        if not (is_limited and is_whole(choice) and self._placer.chooses_split):
            return choice
        other = self._placer.place_target(choice)
        if other == choice or not is_whole(other):
            return choice
        return max(choice, self._grown(other), key=lambda each: each.cells or 0)

    def _slack(self, choice: Choice) -> Slack:
        """The slack that the context has a bearing on. A host with no KV that is short even of room
        for its weights will page them, whatever the context."""
        config = choice.applied(self.config)
        slack, host = self.budget.slack(config), self.budget.totals(config)[HOST]
        if not host[KV] and slack.get(HOST, 0) + host[COMPUTE] < 0:
            del slack[HOST]
        return slack

    def _slack_to_grow(self, choice: Choice, cells: int, *, is_modest: bool) -> Slack:
        """The slack for a context above the floor. Other programs need the host's memory too, and
        an RPC device's may be its host's. So the host keeps its margin, and under `is_modest` a
        pool in such memory leaves as much free as it takes."""
        choice, machine = replace(choice, cells=cells), self.budget.machine
        slack, kv = self._slack(choice), self.budget.kv_bytes(choice.applied(self.config))
        if any(size and device not in machine.free for device, size in kv.items()):
            return {HOST: -1}  # nothing says how much such a device can hold
        if kv[HOST]:
            slack[HOST] -= machine.margin(HOST)
        if is_modest:
            for device in slack.keys() & {HOST, *machine.remote}:
                slack[device] -= kv[device]
        return slack
