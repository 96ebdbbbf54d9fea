"""Carries jobs and cancels from the link's threads to the decode loop."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from common.protocol.messages import Job


class Mail(NamedTuple):
    jobs: list[Job]
    cancels: set[str]


class Inbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._mail = Mail([], set())
        self._cancels_during_claim: set[str] | None = None
        self.is_closed = False
        self.is_awaited = False  # the decode loop is idle

    def cancel(self, request_ids: Iterable[str]) -> None:
        with self._changed:
            for request_id in request_ids:
                self._mail.cancels.add(request_id)
                if self._cancels_during_claim is not None:
                    self._cancels_during_claim.add(request_id)
                self._changed.notify()

    def fill(self, claim: Callable[[], list[Job]]) -> None:
        """Adds the jobs that `claim` fetches. A cancel can overtake the answer to a claim, since
        the two come over different connections. It is then handed over again, with its job."""
        with self._changed:
            self._cancels_during_claim = cancels = set[str]()
        jobs: list[Job] = []
        try:
            jobs = claim()
        finally:
            with self._changed:
                self._cancels_during_claim = None
                self._mail.cancels.update(job.id for job in jobs if job.id in cancels)
                self._mail.jobs.extend(jobs)
                if jobs:
                    self._changed.notify()

    def take(self, *, wait: bool) -> Mail:
        with self._changed:
            if wait:
                self.is_awaited = True
                self._changed.wait_for(lambda: any(self._mail) or self.is_closed)
                self.is_awaited = False
            mail, self._mail = self._mail, Mail([], set())
            return mail

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify()
