"""A worker with the real link to Redis, whose step is a sleep.

A token's text is the time at which it was written, so a client on this host can tell its delay. A
job's seed is the number of bytes to pad each token with.
"""

import sys
import time
from pathlib import Path

from common.broker.connection import connect
from common.broker.worker_side import WorkerBroker
from common.host.naming import new_name
from common.model_file.gguf_header import GgufHeader
from common.protocol.card import ModelCard
from common.protocol.messages import CacheSummary, Event, Finished, Job, SlotReport, Tokens
from worker.link.link import Link
from worker.main import tune_interpreter
from worker.metrics import WorkerMetrics

_CELLS = 8192
_IDLE, _BUSY = SlotReport(), SlotReport(state="decode")


class PacedWorker:
    def __init__(self, broker: WorkerBroker, slots: int) -> None:
        self._slots = slots
        self._jobs: dict[str, tuple[Job, int]] = {}  # with the tokens that are left
        self._link = Link(broker, [_IDLE] * slots, WorkerMetrics())

    def serve(self, step_seconds: float) -> None:
        """A step's tokens come at its start, so an idle worker adds nothing to the first."""
        self._link.start()
        due = 0.0
        while not self._link.inbox.is_closed:
            mail = self._link.inbox.take(wait=not self._jobs)
            self._jobs |= {job.id: (job, job.max_tokens) for job in mail.jobs}
            due = max(due + step_seconds, time.monotonic())
            self._step(mail.cancels)
            time.sleep(max(due + step_seconds - time.monotonic(), 0))

    def _step(self, cancels: set[str]) -> None:
        events: list[tuple[str, Event]] = []
        stamp = f"@{time.monotonic():.6f}@"
        for job, left in list(self._jobs.values()):
            events.append((job.id, Tokens(ids=[0], text=stamp + "." * job.sampling.seed)))
            self._jobs[job.id] = job, left - 1
            if left == 1 or job.id in cancels:
                events.append((job.id, Finished("length" if left == 1 else "abort")))
                del self._jobs[job.id]
        busy = len(self._jobs)
        slots = [_BUSY] * busy + [_IDLE] * (self._slots - busy)
        self._link.report(events, slots, CacheSummary(), wants_jobs=True)


def main(url: str, gguf: str, model: str, slots: str, step_seconds: str) -> None:
    card = ModelCard.of(model, GgufHeader.read(Path(gguf)), _CELLS)
    worker = PacedWorker(WorkerBroker(connect(url), new_name(), card), int(slots))
    tune_interpreter()
    worker.serve(float(step_seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
