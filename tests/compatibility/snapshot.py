"""Copies a Redis database to JSON and back. Redis's own dumps do not load into older servers."""

import base64
import re
import time

_UNIX_TIME = re.compile(r"[12]\d{9}(\.\d+)?")
_BINARY = "base64:"


def as_text(data):
    try:
        return data.decode()
    except UnicodeDecodeError:
        return _BINARY + base64.b64encode(data).decode()


def as_bytes(text):
    return base64.b64decode(text[len(_BINARY) :]) if text.startswith(_BINARY) else text.encode()


def take(redis):
    """Returns `[type, value]` by key."""

    def fields(pairs):
        return {name.decode(): as_text(value) for name, value in sorted(pairs.items())}

    readers = {
        "string": lambda key: as_text(redis.get(key)),
        "hash": lambda key: fields(redis.hgetall(key)),
        "list": lambda key: list(map(as_text, redis.lrange(key, 0, -1))),
        "set": lambda key: sorted(map(as_text, redis.smembers(key))),
        "zset": lambda key: {as_text(m): s for m, s in redis.zrange(key, 0, -1, withscores=True)},
        "stream": lambda key: {id.decode(): fields(entry) for id, entry in redis.xrange(key)},
    }
    kinds = {key.decode(): redis.type(key).decode() for key in sorted(redis.keys())}
    return {key: [kind, readers[kind](key)] for key, kind in kinds.items()}


def restore(redis, keys, taken_at, *, extra_lease=0):
    """Writes the keys as if the snapshot had been taken just now. None of them expires, and the
    deadlines in sorted sets move `extra_lease` seconds further."""
    elapsed = time.time() - taken_at

    def fields(pairs):
        return {
            name: float(text) + elapsed if _UNIX_TIME.fullmatch(text) else as_bytes(text)
            for name, text in pairs.items()
        }

    for key, (kind, value) in keys.items():
        match kind:
            case "string":
                redis.set(key, as_bytes(value))
            case "hash":
                redis.hset(key, mapping=fields(value))
            case "list":
                redis.rpush(key, *value)
            case "set":
                redis.sadd(key, *value)
            case "zset":
                redis.zadd(key, {name: end + elapsed + extra_lease for name, end in value.items()})
            case "stream":
                for entry_id, entry in value.items():
                    redis.xadd(key, fields(entry), entry_id)


def of_kind(keys, prefix):
    """Returns the values of the keys that start with `prefix`, by the rest of their names."""
    return {k.removeprefix(prefix): v for k, (_, v) in keys.items() if k.startswith(prefix)}
