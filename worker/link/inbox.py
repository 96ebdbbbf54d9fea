"""Carries jobs and cancels from the link's threads to the decode loop."""

import threading
from collections.abc import Callable, Collection
from typing import NamedTuple

from common.protocol.messages import Job


class Messages(NamedTuple):
    jobs: list[Job]
    cancels: set[str]


class Inbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages = Messages([], set())
        self._cancels_since_claim = set[str]()
        self.is_closed = False
        self.is_idle = False  # the decode loop is idle

    def cancel(self, request_ids: Collection[str]) -> None:
        with self._changed:
            self._messages.cancels.update(request_ids)
            self._cancels_since_claim.update(request_ids)
            self._changed.notify()

    def fill(self, claim: Callable[[], list[Job]]) -> None:
        """Adds the jobs that `claim` fetches. A cancel can overtake its job, since the two come
        over different connections. It is then delivered again, with the job."""
        with self._changed:
            self._cancels_since_claim.clear()
        if jobs := claim():
            with self._changed:
                self._messages.cancels.update(self._cancels_since_claim & {job.id for job in jobs})
                self._messages.jobs.extend(jobs)
                self._changed.notify()

    def take(self, *, wait: bool) -> Messages:
        with self._changed:
            if wait:
                self.is_idle = True
                self._changed.wait_for(lambda: any(self._messages) or self.is_closed)
                self.is_idle = False
            messages, self._messages = self._messages, Messages([], set())
            return messages

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify()
