"""The requests that a worker holds, and the numbered events that it has written for each.

It keeps a request's events until the request ends, since a Redis that comes back from an older
state needs them again.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from common.broker.rq_records import read_job
from common.broker.worker_side import ClaimedJob, Entry
from common.protocol.messages import Event, Finished, Job, Tokens, decode_event, extend_digest


@dataclass
class _History:
    queue_seconds: float
    inherited: int  # events of earlier attempts
    failovers: int
    digest: int = 0
    entries: list[Entry] = field(default_factory=list)


class Ledger:
    def __init__(self) -> None:
        self.attempts: dict[str, int] = {}  # by request id
        self.unconfirmed: list[Entry] = []
        self._histories: dict[str, _History] = {}

    def open(self, request_id: str, claimed: ClaimedJob) -> Job:
        """Holds a claimed request. Raises ValueError for a bad job, which is held until it ends."""
        self.attempts[request_id] = claimed.attempt
        history = self._histories[request_id] = _History(
            claimed.queue_seconds, len(claimed.events), claimed.failovers
        )
        written, scored = [], 0
        for event in map(decode_event, claimed.events):
            if isinstance(event, Tokens):
                written += event.ids
                scored += len(event.prompt_logprobs or ())
                history.digest = extend_digest(history.digest, event.text)
        job = read_job(claimed.data)
        images = [replace(it, data=claimed.images.get(it.hash.encode(), b"")) for it in job.images]
        if not (job.counts_only or all(image.data for image in images)):
            raise ValueError("Redis has lost its images")
        return replace(job, written=written, scored=scored, images=images)

    def add(self, request_id: str, event: Event) -> None:
        history = self._histories[request_id]
        if isinstance(event, Tokens):
            history.digest = extend_digest(history.digest, event.text)
            event = replace(event, digest=history.digest)
        elif isinstance(event, Finished):
            timings = replace(
                event.timings, queue_seconds=history.queue_seconds, failovers=history.failovers
            )
            event = replace(event, timings=timings, digest=history.digest)
        entry = Entry.of(request_id, history.inherited + len(history.entries) + 1, event)
        history.entries.append(entry)
        self.unconfirmed.append(entry)

    def confirm(self, behind: dict[str, int]) -> None:
        """Records a commit. The events that Redis lacks, by `behind`, are unconfirmed again."""
        for entry in self.unconfirmed:
            if entry.outcome and entry.id not in behind:
                del self.attempts[entry.id], self._histories[entry.id]
        self.unconfirmed = []
        for request_id, last_number in behind.items():
            history = self._histories[request_id]
            # A Redis that still has the claim also has the inherited events, which came before.
            self.unconfirmed += history.entries[last_number - history.inherited :]
