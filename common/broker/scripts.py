"""Paceline's Redis keys, and the Lua scripts' source with those keys filled in."""

import json
from importlib import resources

import redis

from common.broker import rq_records
from common.protocol.card import QUEUE_PREFIX
from common.protocol.defaults import RETENTION_SECONDS
from common.protocol.messages import PROTOCOL_VERSION, Ending, Failed, Finished, encode

KEYS = {
    "request": "paceline:request:%s",  # hash: a request's state, owner, readers and counts
    "events": "paceline:events:%s",  # stream: its events, with the ids 1-0, 2-0, ...
    "conversation": "paceline:conversation:%s",  # what a stored response was asked
    "report": "paceline:worker:%s",  # hash: a worker's report and metrics; exists while it lives
    "marks": "paceline:marks:%s",  # set: the prefixes that a worker has cached
    "card": "paceline:card:%s",  # a packed model card
    "loading": "paceline:loading",  # sorted set: models that are being loaded, by deadline
    "turn": "paceline:turn:%s",  # the turn of the job that last left a queue; gone when it is empty
    "gateways": "paceline:gateways",  # sorted set: gateways with readers, by the end of their lease
    "reading": "paceline:reading:%s",  # set: "REQUEST READER" for each reader of a gateway
    "unread": "paceline:unread",  # sorted set: requests with no reader, by the end of their grace
    "open": "paceline:open:%s",  # set: the open requests of an API key
    "usage": "paceline:usage",  # hash: tokens by "prompt KEY" and "completion KEY"
    # Exists while a queue has a worker, and a little longer. Gateways of release 0.1 need it.
    "served": "paceline:served:%s",
    "drafters": "paceline:drafters",  # sorted set: remote drafters, by the end of their lease
    "drafter": "paceline:drafter:%s",  # a drafter's report; exists while it lives
    # Channels
    "drafter_news": "paceline:drafter-news:%s",  # drafters' reports, for a database's workers
    "letters": "paceline:letters:%s",  # to one drafter
    "answers": "paceline:answers:%s",  # to one worker
    "to_gateway": "paceline:to-gateway:%s",  # lines of "REQUEST NUMBER EVENT"
    "cancels": "paceline:cancels:%s",  # a request id, for one worker
    "wake": "paceline:wake:%s",  # a queue has a new job
}

# An open request expires this long, plus its grace, after a gateway or worker last looked after it.
OPEN_SECONDS = 120
LONGEST_GRACE_SECONDS = 300
# A silent gateway loses its readers after this long, and their requests after twice that at least.
GATEWAY_LEASE_SECONDS = 5.0
_SERVED_SECONDS = 20
_USAGE_SECONDS = 30 * 24 * 3600

_LACKING = "No worker of this model has the capabilities that the request needs: %s."
# The endings that Redis writes when no worker can.
_ENDINGS: dict[str, Ending] = {
    "abort": Finished("abort"),
    "worker_lost": Failed(
        "worker_lost", "The worker that was writing this reply has gone, and no other took over."
    ),
    "deadly": Failed("worker_lost", "Every worker that took this request died."),
    "no_worker": Failed("no_worker", "No worker is left to serve this model."),
    "no_worker_with": Failed("no_worker", _LACKING),
    "worker_lost_with": Failed("worker_lost", _LACKING),
    "queue_timeout": Failed("queue_timeout", "No slot came free within the longest wait."),
    "request_lost": Failed("request_lost", "The request was removed from Redis."),
    "unread": Failed("request_lost", "The request was cancelled, since nobody was reading it."),
}

# What every script may call. Each part uses only those before it.
_SHARED = ("base", "leases", "queue", "events", "failover", "readers", "affinity")


def key(kind: str, name: str) -> str:
    return KEYS[kind] % name


def database_of(client: redis.Redis) -> str:
    """Channels are shared by all databases of a server, which may hold different fleets."""
    return str(client.get_connection_kwargs().get("db") or 0)


def source(script: str) -> str:
    endings = {name: encode(ending).decode() for name, ending in _ENDINGS.items()}
    constants = {
        "KEY": _table(KEYS),
        "RQ_KEY": _table(rq_records.KEYS),
        "ENDING": _table(endings),
        "QUEUE_PREFIX": json.dumps(QUEUE_PREFIX),
        "PROTOCOL_VERSION": PROTOCOL_VERSION,
        "OPEN_SECONDS": OPEN_SECONDS,
        "LONGEST_OPEN_SECONDS": OPEN_SECONDS + LONGEST_GRACE_SECONDS,
        "RETENTION_SECONDS": RETENTION_SECONDS,
        "GATEWAY_LEASE_SECONDS": GATEWAY_LEASE_SECONDS,
        "SERVED_SECONDS": _SERVED_SECONDS,
        "USAGE_SECONDS": _USAGE_SECONDS,
    }
    folder = resources.files(__package__) / "lua"
    return "\n".join(
        [
            *(f"local {name} = {value}" for name, value in constants.items()),
            *((folder / "shared" / f"{part}.lua").read_text() for part in _SHARED),
            "local function run()",
            (folder / f"{script}.lua").read_text(),
            "end",
            "local answer = run()",
            "publish()",
            "return answer",
        ]
    )


def _table(strings: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name} = {json.dumps(text)}" for name, text in strings.items()) + "}"
