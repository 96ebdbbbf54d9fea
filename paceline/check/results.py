"""What `paceline check` finds. `--json` prints a `Report`."""

import msgspec

from worker.costs.curve import DeviceCosts

SLOT_COUNTS = (1, 8, 32)


class Finding(msgspec.Struct, frozen=True):
    name: str
    has_passed: bool
    detail: str


class StepTime(msgspec.Struct, frozen=True):
    """A mean decode step, with speculation on."""

    slots: int
    seconds: float
    host_seconds: float  # outside the passes of both models


class Inspection(msgspec.Struct, frozen=True):
    """What is found by loading the models as a worker does."""

    hardware: list[str]
    findings: list[Finding]
    pass_seconds: dict[str, dict[int, float]]  # by role and batch size
    device_costs: DeviceCosts | None  # of the target, if it is on a GPU
    steps: list[StepTime]


class Speed(msgspec.Struct, frozen=True):
    server: str
    drafts: bool
    slots: int
    tokens_per_second: float  # of all replies together, prefill included
    acceptance: float | None


class Race(msgspec.Struct, frozen=True):
    findings: list[Finding]
    speeds: list[Speed]
    stop_seconds: list[float]  # from Stop to a free slot, in each trial


class Report(msgspec.Struct, frozen=True):
    format: int
    size: str
    draft_accuracy: float
    inspection: Inspection
    race: Race

    @property
    def findings(self) -> list[Finding]:
        return [*self.inspection.findings, *self.race.findings]
