"""Which models have workers, or lately had them, and why a model has none that serves."""

from common.broker.gateway_side import Fleet
from common.protocol.messages import WorkerFault


class Presence:
    def __init__(self, patience: float) -> None:
        """A model whose last worker has gone is expected back for `patience` seconds."""
        self.loading: set[str] = set()
        self._patience = patience
        self._present: set[str] = set()  # served, loading or draining
        self._gone_at: dict[str, float] = {}
        self._faults: list[WorkerFault] = []
        self._only_other_versions = False

    def update(self, fleet: Fleet, now: float) -> None:
        present = fleet.loading | {worker.model for worker in fleet.workers}
        gone_at = self._gone_at | dict.fromkeys(self._present - present, now)
        self._gone_at = {name: at for name, at in gone_at.items() if now - at < self._patience}
        self._present, self.loading, self._faults = present, fleet.loading, fleet.faults
        self._only_other_versions = bool(fleet.other_versions and not fleet.workers)

    @property
    def expected(self) -> set[str]:
        """The models that are worth waiting for."""
        return self._present | self._gone_at.keys()

    def is_faulty(self, name: str) -> bool:
        return any(fault.model == name for fault in self._faults)

    def why_unserved(self, name: str | None) -> str:
        """Says why a model, or with no name the whole fleet, serves no request."""
        if self._only_other_versions:
            return "All workers speak another protocol version than this gateway."
        if loading := sorted(each for each in self.loading if name in (None, each)):
            return f"No worker is ready: {', '.join(loading)} is still loading."
        if any(name in (None, each) for each in self._present):
            return "No worker takes new requests: all are draining."
        if name:
            return f"No worker is serving {name}."
        return "No worker is serving a model, and none is loading one."

    def causes(self, name: str | None) -> str:
        """Returns a sentence to append for the latest fault of a model, or of each model."""
        latest = {fault.model: fault.cause for fault in self._faults if name in (None, fault.model)}
        return "".join(
            f" A worker of {model} failed: {cause.rstrip('.')}." for model, cause in latest.items()
        )
