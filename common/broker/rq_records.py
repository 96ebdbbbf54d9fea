"""RQ's names and record formats. This is the only module that imports RQ.

The Lua scripts write these records themselves, because RQ's own methods take several round trips
for what must be one atomic change. The tests read every record back through RQ.
"""

import os
import platform
import socket
from datetime import UTC, datetime

import msgspec
import redis
import rq.job
from rq import Queue, Worker
from rq.defaults import RQ_KEY_PREFIX
from rq.executions import WORKER_EXECUTIONS_KEY_TEMPLATE, ExecutionRegistry
from rq.registry import FailedJobRegistry, StartedJobRegistry
from rq.serializers import JSONSerializer
from rq.utils import utcformat
from rq.version import VERSION
from rq.worker_registration import REDIS_WORKER_KEYS, WORKERS_BY_QUEUE_KEY

from common.messages import PROTOCOL_VERSION, Job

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

# RQ wants a function's name. Nothing imports it: a Paceline worker runs every job the same way.
_FUNCTION = "paceline.generate"
_FAILURE_TTL_SECONDS = 300

# RQ's `Job` wants a client even to format a record. This one never connects.
_OFFLINE = redis.Redis()


def timestamp() -> str:
    return utcformat(datetime.now(UTC))


def job_record(job: Job, queue: str) -> list[str | bytes | int]:
    """The fields and values of a queued job's hash, in one flat list."""
    record = rq.job.Job.create(
        _FUNCTION,
        args=[msgspec.to_builtins(job)],
        id=job.id,
        origin=queue,
        # RQ's default description would hold the arguments, and so the prompt.
        description=f"{len(job.prompt)} prompt tokens",
        failure_ttl=_FAILURE_TTL_SECONDS,
        connection=_OFFLINE,
        serializer=JSONSerializer,
    )
    fields = record.to_dict() | {"status": rq.job.JobStatus.QUEUED.value}
    fields["enqueued_at"] = fields["created_at"]
    return [item for pair in fields.items() for item in pair]


def read_job(data: bytes) -> Job:
    """Decodes the `data` field of a job's hash. Raises ValueError for anything but a job."""
    record = rq.job.Job(connection=_OFFLINE, serializer=JSONSerializer)
    try:
        record.restore({b"data": data})
        job = msgspec.convert(record.args[0], Job, str_keys=True)
    except (rq.exceptions.DeserializationError, IndexError, msgspec.ValidationError) as error:
        raise ValueError(f"it is not a Paceline job: {error}") from None
    if job.version != PROTOCOL_VERSION:
        raise ValueError(f"it has protocol version {job.version}, not {PROTOCOL_VERSION}")
    return job


def worker_record(queue: str) -> dict[str, str]:
    """The fields of this process's entry in the worker registry that never change."""
    return {
        "birth": timestamp(),
        "queues": queue,
        "pid": str(os.getpid()),
        "hostname": socket.gethostname(),
        "ip_address": "unknown",
        "version": VERSION,
        "python_version": platform.python_version(),
    }
