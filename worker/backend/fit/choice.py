"""What the fit has chosen, as a change to a config and as the flags that make the same change."""

from dataclasses import dataclass, replace
from typing import Any

from worker.backend.llama.devices import HOST
from worker.config import ModelConfig, WorkerConfig, draft_checkpoints, expert_patterns


@dataclass(frozen=True)
class Choice:
    """A field that has its default leaves the config as it is."""

    cells: int | None = None
    devices: tuple[str, ...] | None = None
    gpu_layers: int | None = None
    tensor_split: tuple[int, ...] | None = None
    host_experts: int = 0
    draft_devices: tuple[str, ...] | None = None
    repacks: bool = True
    drops_head: bool = False
    rollback_states: int | None = None
    snapshots: int | None = None

    def applied(self, config: WorkerConfig) -> WorkerConfig:
        target = self._changed(
            config.target,
            cells=self.cells,
            devices=self.devices,
            gpu_layers=self.gpu_layers,
            tensor_split=self.tensor_split,
            rollback_states=self.rollback_states,
            snapshots=self.snapshots,
        )
        experts = ((pattern, HOST) for pattern in expert_patterns(self.host_experts))
        placement = replace(target.placement, overrides=(*target.placement.overrides, *experts))
        config = replace(config, target=replace(target, placement=placement))
        if draft := config.draft:
            checkpoints = self.rollback_states and draft_checkpoints(
                draft.sequences, self.rollback_states
            )
            draft = self._changed(draft, checkpoints=checkpoints, snapshots=self.snapshots)
            config = replace(config, draft=draft)
        return config.without_drafter() if self.drops_head else self._with_drafter_placed(config)

    def _with_drafter_placed(self, config: WorkerConfig) -> WorkerConfig:
        if config.has_own_head:
            return config.with_drafter(**config.target.weights_placement)
        if not config.drafter:
            return config
        placement = self._changed(config.drafter).placement
        if self.draft_devices is None:
            return config.with_drafter(placement=placement)
        placement = replace(placement, main_gpu=0)
        return config.with_drafter(devices=self.draft_devices, placement=placement)

    @property
    def flags(self) -> dict[str, str]:
        """Each flag with its value, which is empty for a switch."""
        values = {
            "-c": self.cells,
            "-dev": self.devices,
            "-ngl": self.gpu_layers,
            "-ts": self.tensor_split,
            "-ncmoe": self.host_experts or None,
            "-devd": self.draft_devices,
            "-md": "none" if self.drops_head else None,
            "--rollback-states": self.rollback_states,
            "--state-snapshots": self.snapshots,
            "--no-repack": None if self.repacks else "",
        }
        return {flag: _as_text(value) for flag, value in values.items() if value is not None}

    def __str__(self) -> str:
        return " ".join(word for pair in self.flags.items() for word in pair if word)

    def _changed(self, model: ModelConfig, **fields: Any) -> ModelConfig:
        placement = replace(model.placement, repacks=model.placement.repacks and self.repacks)
        chosen = {name: value for name, value in fields.items() if value is not None}
        return replace(model, placement=placement, **chosen)


def _as_text(value: object) -> str:
    return (",".join(map(str, value)) or "none") if isinstance(value, tuple) else str(value)
