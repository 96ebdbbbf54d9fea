"""RQ's names and record formats. This is the only module that imports RQ.

The Lua scripts write these records themselves, because RQ's own methods take several round trips
for what must be one atomic change. RQ's `Job` is not used either, since it would add a tenth to the
time that a request spends outside the model. The tests read every record back through RQ.
"""

import os
import platform
import socket
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
import rq.job
from rq import Queue, Worker
from rq.defaults import RQ_KEY_PREFIX
from rq.executions import WORKER_EXECUTIONS_KEY_TEMPLATE, ExecutionRegistry
from rq.registry import FailedJobRegistry, StartedJobRegistry
from rq.utils import utcformat
from rq.version import VERSION
from rq.worker_registration import REDIS_WORKER_KEYS, WORKERS_BY_QUEUE_KEY

from common.protocol.capabilities import needs_of
from common.protocol.images import with_stand_ins
from common.protocol.messages import EXTENDED_JOB_VERSION, PROTOCOL_VERSION, Job, encode
from common.protocol.prefixes import prefix_hashes

KEYS = {
    "queues": Queue.redis_queues_keys,
    "queue": Queue.redis_queue_namespace_prefix + "%s",
    "job": rq.job.Job.key_for("%s"),
    "leases": StartedJobRegistry.key_template.format("%s"),
    "failed": FailedJobRegistry.key_template.format("%s"),
    "execution": f"{RQ_KEY_PREFIX}:execution:%s",
    "job_executions": ExecutionRegistry.key_template.format("%s"),
    "workers": REDIS_WORKER_KEYS,
    "queue_workers": WORKERS_BY_QUEUE_KEY % "%s",
    "worker": Worker.redis_worker_namespace_prefix + "%s",
    "worker_executions": WORKER_EXECUTIONS_KEY_TEMPLATE.format("%s"),
}

# Paceline's own field in a job's hash, which RQ leaves alone.
PREFIX_HASHES_FIELD = "marks"
# RQ requires a function's name. Nothing imports it: a Paceline worker runs every job the same way.
_FUNCTION = "paceline.generate"
_FAILURE_TTL_SECONDS = 300

# A job's `data`: the function, its instance, its arguments and its keyword arguments.
_CALL = msgspec.json.Decoder(tuple[str, None, tuple[Job], dict[str, None]])


def timestamp() -> str:
    return utcformat(datetime.now(UTC))


class JobRecords(NamedTuple):
    """The hashes of the queued jobs of one prompt. A job's `data` is `head` and its own tail."""

    ids: list[str]
    prompt_tokens: int
    fields: list[str | int]  # all the others, with their values, in one flat list
    head: bytes
    tails: list[bytes]


def job_records(jobs: Sequence[Job], queue: str) -> JobRecords:
    """Writes jobs that differ only in id and sampling. What they share is compressed once."""
    job, now = jobs[0], timestamp()
    shared = msgspec.structs.asdict(job)
    del shared["id"], shared["sampling"]
    # Their data is stored apart, once for all choices, and a claim's script never copies it.
    shared["images"] = [msgspec.structs.replace(image, data=b"") for image in job.images]
    if needs_of(job):
        shared["version"] = EXTENDED_JOB_VERSION
    compressor = zlib.compressobj(1)
    head = compressor.compress(encode([_FUNCTION, None, [shared]]).removesuffix(b"}]]"))
    head += compressor.flush(zlib.Z_SYNC_FLUSH)
    tails = []
    for each in jobs:
        own = compressor if each is jobs[-1] else compressor.copy()
        text = b',"id":%b,"sampling":%b}],{}]' % (encode(each.id), encode(each.sampling))
        tails.append(own.compress(text) + own.flush())
    fields: dict[str, str | int] = {
        "origin": queue,
        # RQ's default description would hold the arguments, and so the prompt.
        "description": f"{len(job.prompt)} prompt tokens",
        "failure_ttl": _FAILURE_TTL_SECONDS,
        "status": rq.job.JobStatus.QUEUED.value,
        "created_at": now,
        "enqueued_at": now,
    }
    if job.cache_scope is not None:
        prompt = with_stand_ins(job.prompt, job.images)
        fields[PREFIX_HASHES_FIELD] = " ".join(prefix_hashes(job.cache_scope, prompt))
    flat = [item for pair in fields.items() for item in pair]
    return JobRecords([each.id for each in jobs], len(job.prompt), flat, head, tails)


def read_job(data: bytes) -> Job:
    """Decodes the `data` field of a job's hash. Raises ValueError for anything but a job."""
    try:
        job = _CALL.decode(zlib.decompress(data))[2][0]
    except (zlib.error, msgspec.DecodeError) as error:
        raise ValueError(f"it is not a Paceline job: {error}") from None
    if job.version not in (PROTOCOL_VERSION, EXTENDED_JOB_VERSION):
        raise ValueError(f"it has protocol version {job.version}, not {PROTOCOL_VERSION}")
    return job


def worker_record(queue: str) -> dict[str, str]:
    """The constant fields of this process's entry in RQ's worker registry."""
    return {
        "birth": timestamp(),
        "queues": queue,
        "pid": str(os.getpid()),
        "hostname": socket.gethostname(),
        "ip_address": "unknown",
        "version": VERSION,
        "python_version": platform.python_version(),
    }
