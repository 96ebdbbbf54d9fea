"""A request's jobs, packed for the one call that queues them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple, Self

import msgspec

from common.broker.rq_records import JobRecords, job_records
from common.protocol.capabilities import queue_for
from common.protocol.card import ModelCard
from common.protocol.messages import Job

Priority = Literal["interactive", "background"]
UNBOUNDED = 2**53  # the largest count that Lua holds exactly


class Bounds(msgspec.Struct, frozen=True):
    """What an API key may have in Redis when it queues a request."""

    ahead: int  # jobs ahead of the new ones
    requests: int = UNBOUNDED  # bytes, of open requests and retained replies
    stored: int = UNBOUNDED  # bytes, of stored responses


class NoRoom(NamedTuple):
    bound: Literal["queue", "requests", "stored"]
    seconds: float  # until there may be room


@dataclass(frozen=True)
class Submission:
    model: str
    queue: str
    families: list[JobRecords]  # one for each prompt
    priority: Priority = "interactive"
    images: dict[str, bytes] = field(default_factory=dict)  # by their hashes
    view: str = ""  # replaces the one in its `RequestOptions`
    conversation: bytes = b""  # the input of a response that is to be stored
    store_seconds: float = 0.0
    least_stride: int = 1  # each job costs at least this many turns in the fair queue

    @classmethod
    def of(cls, jobs: Sequence[Job], card: ModelCard, priority: Priority = "interactive") -> Self:
        """Packs jobs. Its time grows with the prompts, and hardly with their choices."""
        queue = queue_for(next((job for job in jobs if job.images), jobs[0]), card.queue)
        families = groupby(jobs, lambda job: job.family or job.id)
        records = [job_records([*each], queue) for _, each in families]
        # To count an image's tokens, a worker needs only its size.
        images = {it.hash: it.data for job in jobs if not job.counts_only for it in job.images}
        stride = _stride_for(len(jobs)) if jobs[0].input_lengths else 1
        return cls(card.name, queue, records, priority, images, least_stride=stride)

    @property
    def image_bytes(self) -> int:
        return sum(map(len, self.images.values()))

    @property
    def size(self) -> int:
        """The bytes that it adds to Redis."""
        jobs = sum(len(each.head) + len(tail) for each in self.families for tail in each.tails)
        return jobs + self.image_bytes + len(self.view) + len(self.conversation)


def _stride_for(jobs: int) -> int:
    """Returns the turns that each job of an embedding request costs. Each cost has its own lane,
    so a small request does not wait behind the same key's large one."""
    return 1 if jobs == 1 else 2 if jobs <= 4 else 4 if jobs <= 16 else 8
