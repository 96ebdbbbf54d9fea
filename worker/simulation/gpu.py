"""An invented GPU, on which a pass's cost depends on its shape as it does in llama.cpp."""

from collections.abc import Sequence

from worker.backend.protocol import Span
from worker.costs.curve import DeviceCosts
from worker.costs.load import Load, Streak, attention_slices


class SimulatedGpu:
    def __init__(self, costs: DeviceCosts) -> None:
        self._costs, self._streak = costs, Streak()

    def surcharge(self, spans: Sequence[Span]) -> float:
        """Returns how much longer this pass takes than a replay with equal spans."""
        costs, load = self._costs, Load.of(spans)
        outputs = sum(span.outputs for span in spans)
        repeats = self._streak.add((load.batch_size, outputs, attention_slices(spans)))
        launches = (costs.replay_saving, costs.capture_seconds, 0.0)[min(repeats, 2)]
        return launches + load.foreign * costs.per_foreign_cell
