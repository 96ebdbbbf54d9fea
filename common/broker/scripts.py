"""Paceline's Redis keys, and the Lua scripts' source with those keys filled in."""

import json
from importlib import resources

from common.broker import rq_records
from common.card import QUEUE_PREFIX
from common.messages import PROTOCOL_VERSION, Ending, Failed, Finished, encode

KEYS = {
    "request": "paceline:request:%s",  # hash: a request's state, owner and counts
    "events": "paceline:events:%s",  # stream: its events, with the ids 1-0, 2-0, ...
    "report": "paceline:worker:%s",  # hash: a worker's report and metrics; exists while it lives
    "served": "paceline:served:%s",  # exists while a queue has a worker, and a little longer
    "card": "paceline:card:%s",  # a packed model card
    # Channels
    "to_gateway": "paceline:to-gateway:%s",  # "REQUEST NUMBER EVENT"
    "cancels": "paceline:cancels:%s",  # a request id, for one worker
    "wake": "paceline:wake:%s",  # a queue has a new job
}

# An open request expires this long after its gateway or worker last looked after it.
OPEN_SECONDS = 60
# An ended request can be looked up for this long, and its id stays taken.
RETENTION_SECONDS = 300

# The endings that Redis writes when no worker can.
_ENDINGS: dict[str, Ending] = {
    "abort": Finished("abort"),
    "worker_lost": Failed("worker_lost", "The worker that was writing this reply has gone."),
    "no_worker": Failed("no_worker", "No worker is left to serve this model."),
    "request_lost": Failed("request_lost", "The request was removed from Redis."),
}


def key(kind: str, name: str) -> str:
    return KEYS[kind] % name


def source(script: str) -> str:
    endings = {name: encode(ending).decode() for name, ending in _ENDINGS.items()}
    constants = {
        "KEY": _table(KEYS),
        "RQ_KEY": _table(rq_records.KEYS),
        "ENDING": _table(endings),
        "QUEUE_PREFIX": json.dumps(QUEUE_PREFIX),
        "PROTOCOL_VERSION": PROTOCOL_VERSION,
        "OPEN_SECONDS": OPEN_SECONDS,
        "RETENTION_SECONDS": RETENTION_SECONDS,
    }
    folder = resources.files(__package__) / "lua"
    return "\n".join(
        [
            *(f"local {name} = {value}" for name, value in constants.items()),
            (folder / "prelude.lua").read_text(),
            (folder / f"{script}.lua").read_text(),
        ]
    )


def _table(strings: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name} = {json.dumps(text)}" for name, text in strings.items()) + "}"
