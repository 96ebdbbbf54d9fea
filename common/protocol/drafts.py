"""What workers and remote drafters tell each other: token ids, as MessagePack arrays.

Any message may be lost, late or wrong. The bounds here are checked on decoding, and a field may be
added only at the end, with a default.
"""

import zlib
from array import array
from collections.abc import Sequence
from typing import Annotated

import msgspec

from common.protocol.messages import Sampling

DRAFTING_VERSION = 1
BEAT_SECONDS = 1.0
# A drafter that has not been heard from for this long is gone.
LEASE_SECONDS = 3.5
LONGEST_DRAFT = 24  # in tokens; a drafter ignores the rest

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=60)]


class _Compact(msgspec.Struct, frozen=True, array_like=True):
    """A message that is encoded as an array, in the order of its fields."""


class Open(_Compact, frozen=True, tag=0):
    """Hands a request to a drafter. The `handle` is its number among this worker's."""

    handle: _Count
    tokens: Annotated[list[_Count], msgspec.Meta(min_length=1)]
    prompt_length: _Count
    sampling: Sampling
    vocabulary_size: Annotated[int, msgspec.Meta(ge=1)]  # the target's
    scope: str | None  # the job's `cache_scope`


class Progress(_Compact, frozen=True, tag=1):
    """A request has gained `tokens` at position `start`. `draft` may follow them."""

    handle: _Count
    start: _Count
    tokens: list[_Count]
    draft: list[_Count]
    chances: bytes  # each draft token's chance of acceptance, given those before it
    wanted: _Count = 0  # how many draft tokens after `draft` the worker is waiting for


class Close(_Compact, frozen=True, tag=2):
    handle: _Count


Update = Open | Progress | Close


class WorkerMessage(_Compact, frozen=True):
    worker: str
    stamp: float  # the worker's clock
    updates: list[Update]
    # While the target verifies: draft tokens sent within this time are in time for the next step.
    due_ms: _Count = 0


class Run(_Compact, frozen=True):
    """Consecutive draft tokens, which continue the token sequence of this length and digest."""

    handle: _Count
    length: _Count
    digest: int
    tokens: list[_Count]
    confidences: bytes


class DrafterMessage(_Compact, frozen=True, tag=0):
    drafter: str
    # The worker's latest stamp, plus the time since it arrived. Its age is the round trip.
    stamp: float
    runs: list[Run]
    dropped: list[_Count] = []  # handles that the drafter does not know, or has no room for


class DrafterReport(_Compact, frozen=True, tag=1):
    """A drafter's state, which goes to all workers with each heartbeat."""

    version: int
    name: str
    model: str
    serves: list[str]  # the ids of the model cards whose vocabulary it shares
    unused: dict[str, str]  # for each other model in the fleet, why it is not served
    slots: _Count
    requests: _Count
    cells: _Count
    used_cells: _Count
    step_seconds: _Seconds  # of a pass that drafts one token
    token_seconds: _Seconds  # for each further token in that pass's batch
    redis_seconds: _Seconds  # its round trip to Redis
    drafted: Annotated[int, msgspec.Meta(ge=0)] = 0
    busy_seconds: Annotated[float, msgspec.Meta(ge=0)] = 0.0


def digest_of(tokens: Sequence[int], before: int = 0) -> int:
    """The checksum of a token sequence, given that of the tokens before these."""
    return zlib.crc32(array("i", tokens), before)


def pack_chances(chances: Sequence[float]) -> bytes:
    return bytes(min(int(256 * chance), 255) for chance in chances)


def unpack_chances(packed: bytes) -> list[float]:
    """Decodes probabilities of one byte each. None comes out as exactly 0 or 1."""
    return [(byte + 0.5) / 256 for byte in packed]


pack = msgspec.msgpack.Encoder().encode
_from_workers = msgspec.msgpack.Decoder(WorkerMessage)
_FromDrafter = DrafterMessage | DrafterReport
_from_drafters = msgspec.msgpack.Decoder[_FromDrafter](_FromDrafter)


def read_from_worker(data: bytes) -> WorkerMessage | None:
    try:
        return _from_workers.decode(data)
    except (ValueError, RecursionError):
        return None


def read_from_drafter(data: bytes) -> DrafterMessage | DrafterReport | None:
    """Decodes a drafter's message. Returns None if it is garbled, or of another version."""
    try:
        message = _from_drafters.decode(data)
    except (ValueError, RecursionError):
        return None
    is_foreign = isinstance(message, DrafterReport) and message.version != DRAFTING_VERSION
    return None if is_foreign else message
