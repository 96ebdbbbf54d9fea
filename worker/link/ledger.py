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
class _Account:
    queue_seconds: float
    inherited: int  # events of earlier attempts
    digest: int = 0
    entries: list[Entry] = field(default_factory=list)


class Ledger:
    def __init__(self) -> None:
        self.attempts: dict[str, int] = {}  # by request id
        self.unconfirmed: list[Entry] = []
        self._accounts: dict[str, _Account] = {}

    def open(self, request_id: str, claimed: ClaimedJob) -> Job:
        """Raises ValueError for a bad job, which is held all the same until its ending is in."""
        self.attempts[request_id] = claimed.attempt
        account = self._accounts[request_id] = _Account(claimed.queue_seconds, len(claimed.events))
        written = []
        for event in map(decode_event, claimed.events):
            if isinstance(event, Tokens):
                written += event.ids
                account.digest = extend_digest(account.digest, event.text)
        return replace(read_job(claimed.data), written=written)

    def add(self, request_id: str, event: Event) -> None:
        account = self._accounts[request_id]
        if isinstance(event, Tokens):
            account.digest = extend_digest(account.digest, event.text)
            event = replace(event, digest=account.digest)
        elif isinstance(event, Finished):
            timings = replace(event.timings, queue_seconds=account.queue_seconds)
            event = replace(event, timings=timings, digest=account.digest)
        entry = Entry.of(request_id, account.inherited + len(account.entries) + 1, event)
        account.entries.append(entry)
        self.unconfirmed.append(entry)

    def confirm(self, behind: dict[str, int]) -> None:
        """Redis has taken the unconfirmed entries, except that some requests end at these."""
        for entry in self.unconfirmed:
            if entry.outcome and entry.id not in behind:
                del self.attempts[entry.id], self._accounts[entry.id]
        self.unconfirmed = []
        for request_id, last_number in behind.items():
            account = self._accounts[request_id]
            # Redis writes in order, so with the claim it has all events before it.
            self.unconfirmed += account.entries[last_number - account.inherited :]
