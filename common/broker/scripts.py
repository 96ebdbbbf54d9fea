"""Paceline's Redis keys, and the Lua scripts' source with those keys filled in."""

import functools
import json
import re
from importlib import resources

import redis

from common.broker import rq_records
from common.protocol.card import QUEUE_PREFIX
from common.protocol.defaults import RETENTION_SECONDS
from common.protocol.messages import PROTOCOL_VERSION, Ending, Failed, Finished, encode

# Some keys are spelt with older words, such as "marks" and "letters", so that releases can mix.
KEYS = {
    "request": "paceline:request:%s",  # hash: a request's state, owner, readers and counts
    "events": "paceline:events:%s",  # stream: its events, with the ids 1-0, 2-0, ...
    "conversation": "paceline:conversation:%s",  # the input of a stored response
    "images": "paceline:images:%s",  # hash: the images of a request's choices, by their hashes
    "report": "paceline:worker:%s",  # hash: a worker's report and metrics; exists while it lives
    "prefix_hashes": "paceline:marks:%s",  # set: hashes of the prefixes that a worker has cached
    "card": "paceline:card:%s",  # a packed model card
    "loading": "paceline:loading",  # sorted set: models that are being loaded, by deadline
    "listings": "paceline:listings",  # hash: "DEADLINE LISTING" by each `up` of several models
    "wanted": "paceline:wanted",  # sorted set: models that requests wait for, by deadline
    "faults": "paceline:faults",  # sorted set: recent `WorkerFault`s, by when each expires
    "refused": "paceline:refused:%s",  # exists after a worker with this setup refused to start
    "declined": "paceline:declined:%s",  # hash: a worker's declined requests, with their lengths
    "turn": "paceline:turn:%s",  # a queue's current turn (see queue.lua), while it has jobs
    "gateways": "paceline:gateways",  # sorted set: gateways with readers, by the end of their lease
    "reading": "paceline:reading:%s",  # set: "REQUEST READER" for each reader of a gateway
    "unread": "paceline:unread",  # sorted set: requests with no reader, by the end of their grace
    "open": "paceline:open:%s",  # set: the open requests of an API key
    "account": "paceline:account:%s",  # hash: an API key's bytes by request (see accounts.lua)
    "account_due": "paceline:account:due:%s",  # sorted set: those requests, by when to measure them
    "usage": "paceline:usage",  # hash: tokens by "prompt KEY" and "completion KEY"
    # Exists while a queue has a worker, and a little longer. Gateways of release 0.1 need it.
    "served": "paceline:served:%s",
    "drafters": "paceline:drafters",  # sorted set: remote drafters, by the end of their lease
    "drafter": "paceline:drafter:%s",  # a drafter's report; exists while it lives
    "absent": "paceline:absent",  # never exists, so a write to it tests Redis and changes nothing
    # Channels
    "drafter_reports": "paceline:drafter-news:%s",  # to all workers of one database
    "to_drafter": "paceline:letters:%s",  # a `WorkerMessage`
    "to_worker": "paceline:answers:%s",  # a `DrafterMessage`
    "to_gateway": "paceline:to-gateway:%s",  # lines of "REQUEST NUMBER EVENT"
    "cancels": "paceline:cancels:%s",  # a request id, for one worker
    "wake": "paceline:wake:%s",  # a model has a new job
}

# An open request expires this long, plus its grace, after a gateway or worker last renewed it.
OPEN_SECONDS = 120
LONGEST_GRACE_SECONDS = 300

CRASHES_WORKERS = Failed("worker_lost", "Every worker that took this request died.")
_LACKING = "No worker of this model has the capabilities that the request needs: %s."
# The final events that a script writes when no worker can.
_ENDINGS: dict[str, Ending] = {
    "abort": Finished("abort"),
    "worker_lost": Failed(
        "worker_lost", "The worker that was writing this reply has gone, and no other took over."
    ),
    "crashes_workers": CRASHES_WORKERS,
    "no_fit_worker": Failed(
        "worker_lost",
        "No worker can go on with this reply: those that are left run another model or adapter "
        "under the same name, or have already failed it.",
    ),
    "no_worker": Failed("no_worker", "No worker is left to serve this model."),
    "replaced": Failed(
        "no_worker",
        "The model was replaced by one with another vocabulary while the request waited. "
        "Send it again.",
    ),
    "no_worker_with": Failed("no_worker", _LACKING),
    "worker_lost_with": Failed("worker_lost", _LACKING),
    "queue_timeout": Failed("queue_timeout", "No slot came free within the longest wait."),
    "request_lost": Failed("request_lost", "The request was removed from Redis."),
    "unread": Failed("request_lost", "The request was cancelled, since nobody was reading it."),
}

# The files of lua/shared, which every script includes. Each uses only those before it.
_SHARED = (
    *("base", "leases", "queue", "events", "failover"),
    *("takers", "readers", "affinity", "accounts"),
)

# At its maxmemory, Redis refuses a script whose first write could take memory, and lets any other
# run to its end. So a first write that changes nothing decides: new requests are refused, while
# open ones can still be written, read and stopped, which is what frees memory.
_FIRST_WRITES = {
    **dict.fromkeys(("check", "reserve", "enqueue"), "call('SET', KEY.absent, '', 'XX')"),
    **dict.fromkeys(
        (
            *("follow", "leave", "cancel", "watch"),
            *("heartbeat", "claim", "commit", "retire", "fault", "drafter_beat"),
            *("list_models", "want"),
        ),
        "call('DEL', KEY.absent)",
    ),
}


def key(kind: str, name: str) -> str:
    return KEYS[kind] % name


def database_of(client: redis.Redis) -> str:
    """The database's number, for channel names: a server's databases share its channels."""
    return str(client.get_connection_kwargs().get("db") or 0)


def source(script: str) -> str:
    constants = {
        "KEY": KEYS,
        "RQ_KEY": rq_records.KEYS,
        "ENDING": {name: encode(ending).decode() for name, ending in _ENDINGS.items()},
        "QUEUE_PREFIX": QUEUE_PREFIX,
        "PREFIX_HASHES_FIELD": rq_records.PREFIX_HASHES_FIELD,
        "PROTOCOL_VERSION": PROTOCOL_VERSION,
        "OPEN_SECONDS": OPEN_SECONDS,
        "LONGEST_OPEN_SECONDS": OPEN_SECONDS + LONGEST_GRACE_SECONDS,
        "RETENTION_SECONDS": RETENTION_SECONDS,
    }
    folder = resources.files(__package__) / "lua"
    parts = [f"local {name} = {_as_lua(value)}" for name, value in constants.items()]
    parts += [(folder / "shared" / f"{part}.lua").read_text() for part in _SHARED]
    parts.append(_FIRST_WRITES.get(script, ""))
    body = (folder / f"{script}.lua").read_text()
    return "\n".join([*parts, "local result = (function()", body, "end)() publish() return result"])


@functools.cache
def data_commands() -> list[str]:
    """Returns the commands on keys and channels that Paceline sends, read from its scripts."""
    folder = resources.files(__package__) / "lua"
    files = [each for each in (*folder.iterdir(), *(folder / "shared").iterdir()) if each.is_file()]
    called = {name for each in files for name in re.findall(r"call\('(\w+)'", each.read_text())}
    return sorted(called - {"PUBSUB", "TIME"} | {"SUBSCRIBE"})


def _as_lua(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {_as_lua(item)}" for name, item in value.items()) + "}"
    return json.dumps(value)
